import os
import uuid

import pytest
from hypothesis import settings
from sqlalchemy import make_url

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

POSTGRES = os.environ.get("TEST_POSTGRES_URL")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GROQ_", "LANGSMITH_", "LANGCHAIN_", "EPISODES_", "OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)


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
