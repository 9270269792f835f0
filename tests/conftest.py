import gc
import json
import logging
import os
import signal
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from hypothesis import settings
from sqlalchemy import make_url

from extractor.jobs import worker
from extractor.llm import model
from extractor.llm.meter import Meter
from tests.provider import Provider

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

POSTGRES = os.environ.get("TEST_POSTGRES_URL")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GROQ_", "LANGSMITH_", "LANGCHAIN_", "EPISODES_", "OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("EPISODES_HOOK_IDLE", "0")
    monkeypatch.setenv("EPISODES_MASK_KEY", "test")


@pytest.fixture(autouse=True)
def within_one_day():
    """Budgets and printed dates change at midnight, so no test starts just before it."""
    for offset in (0, time.localtime().tm_gmtoff):
        if (left := -(time.time() + offset) % 86_400) < 60:
            time.sleep(left + 1)


@pytest.fixture
def postgres_url():
    """The URL of a new, empty database."""
    if not POSTGRES:
        if os.environ.get("TEST_REQUIRE_SERVICES"):
            pytest.fail("TEST_POSTGRES_URL is not set")
        pytest.skip("no Postgres server: set TEST_POSTGRES_URL (see CONTRIBUTING.md)")
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(POSTGRES, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield make_url(POSTGRES).set(database=name).render_as_string(hide_password=False)
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["folder", "postgres"])
def db(request, tmp_path):
    """The location of an empty db, once for each backend."""
    return str(tmp_path / "db") if request.param == "folder" else request.getfixturevalue("postgres_url")


@pytest.fixture
def make(tmp_path):
    """Makes managers, by default with a scripted model on one folder, and closes them afterwards."""
    from extractor import EpisodeManager
    from extractor.testing import ScriptedModel

    with ExitStack() as cleanup:

        def make(model=None, **options):
            manager = EpisodeManager(model or ScriptedModel(), **{"db": tmp_path / "db", **options})
            return cleanup.enter_context(manager)

        yield make


@pytest.fixture
def memory(db, make):
    """A manager with a scripted model, once on each backend."""
    return make(db=db)


@pytest.fixture
def groq(monkeypatch):
    """The real Groq SDK talks to this."""
    with Provider() as provider:
        for name, value in provider.environment.items():
            monkeypatch.setenv(name, value)
        yield provider


@pytest.fixture
def episodes(monkeypatch, capfd, tmp_path):
    """Runs the command line in this process, in an empty folder."""
    from extractor.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    logger, on_term = logging.getLogger("extractor"), signal.getsignal(signal.SIGTERM)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["episodes", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capfd.readouterr()
        lines = [json.loads(line) for line in out.splitlines()] if "--json" in arguments else []
        return SimpleNamespace(
            code=exit.value.code, out=out, err=err, lines=lines, json=lines[0] if lines else None
        )

    yield run
    signal.signal(signal.SIGTERM, on_term)
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(Meter, "sleep", lambda meter, seconds: meter.check())
    monkeypatch.setattr(model, "STOPPING_SECONDS", 0.2)


@pytest.fixture
def is_waiting(monkeypatch):
    """Set once a halted or paused worker has put back all its jobs, and shows that it waits."""
    event, note_halt = threading.Event(), worker.note_halt
    monkeypatch.setattr(worker, "note_halt", lambda *given: (note_halt(*given), event.set()))
    return event


def pytest_collection_finish():
    """What the imports made stays for good, and searching it for garbage would slow every test."""
    gc.freeze()
