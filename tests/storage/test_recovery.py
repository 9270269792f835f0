"""Forks, frozen processes, interrupted erasures, and stores and servers that misbehave."""

import http.client
import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langgraph.store.memory import InMemoryStore

from extractor import SetupError, StorageError
from extractor.pipeline.commit import eraser
from extractor.storage import database, postgres, sqlite
from extractor.storage.folder import FolderDatabase
from tests.recall.cases import WordCounts
from tests.samples import PARCEL, PASSWORD, ROOT, chat, on_disk, records

FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def quick(make):
    """Like `make`, but the managers load neither a language model nor an embedding model."""
    return lambda **options: make("verbatim", embeddings=WordCounts(32), **options)


@pytest.fixture
def in_child():
    started = []

    def start(function):
        started.append(FORK.Process(target=function, daemon=True))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def wait_until_frozen(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


def test_a_child_keeps_what_it_accepts_after_its_parent_has_closed(db, quick, in_child):
    memory = quick(db=db)
    memory.extract(PASSWORD)
    store = memory.store
    has_written = FORK.Event()
    has_closed = FORK.Event()

    def child():
        memory.extract(PARCEL, conversation_id="first")
        has_written.set()
        has_closed.wait(60)
        memory.extract_many(records(5))
        assert len(store.search(("episodes",), limit=99)) == 7

    with memory.worker():
        process = in_child(child)
        assert has_written.wait(60)
    memory.close()
    has_closed.set()
    process.join(60)

    assert process.exitcode == 0
    assert quick(db=db).count() == 7
    assert len(store.search(("episodes",), limit=99)) == 7


def test_a_child_forked_in_the_middle_of_a_long_transaction_refuses_the_folder(quick, in_child, monkeypatch):
    monkeypatch.setattr(sqlite, "FORK_WAIT_SECONDS", 0.05)
    memory = quick()

    def child():
        with pytest.raises(StorageError, match="forked in the middle"):
            memory.submit(PARCEL)

    with memory.components.catalog.write():
        process = in_child(child)
        process.join(60)
    assert process.exitcode == 0


_APPLICATION = """
import sys
from extractor import EpisodeManager
from tests.samples import PARCEL
from tests.recall.cases import WordCounts

memory = EpisodeManager("verbatim", db={db!r}, embeddings=WordCounts(32))
memory.extract(PARCEL, conversation_id="at-import")

def application(request, respond):
    status = memory.submit(PARCEL, conversation_id=request["PATH_INFO"]).status
    respond("200 OK", [])
    return [f"{{status}} {{len(memory.recall('My parcel is late').episodes)}}".encode()]
"""


def test_gunicorn_with_preload_keeps_every_conversation(db, quick, tmp_path):
    (tmp_path / "shop.py").write_text(_APPLICATION.format(db=db))
    answers = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=2", "--max-requests=4", f"--bind=fd://{listener.fileno()}"]
        command = [sys.executable, "-m", "gunicorn", *options, f"--pythonpath={ROOT}", "shop:application"]
        environment = os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]) as server:
            try:
                for number in range(12):
                    with closing(http.client.HTTPConnection(*listener.getsockname(), timeout=120)) as client:
                        client.request("POST", f"/{number}")
                        answers.append(client.getresponse().read())
            finally:
                server.terminate()

    assert answers == [b"pending 1"] * 12
    assert quick(db=db).status().pending == 12


def test_a_frozen_publisher_loses_its_lock_and_brings_nothing_back_when_it_wakes(
    db, quick, in_child, monkeypatch
):
    monkeypatch.setattr(database, "LEASE_SECONDS", 1.0)
    memory = quick(db=db)
    memory.extract(PASSWORD, conversation_id="before")

    def child():
        store = memory.store

        def freeze_once_before(operations):
            del store.batch
            freeze()
            return store.batch(operations)

        store.batch = freeze_once_before
        memory.extract(PARCEL, conversation_id="frozen")

    process = in_child(child)
    wait_until_frozen(process)
    memory.extract(chat("My lamp broke.", "I have sent one."), conversation_id="meanwhile")
    assert memory.forget(conversation_id="frozen").episodes == 1
    os.kill(process.pid, signal.SIGCONT)
    process.join(60)

    assert process.exitcode == 0
    published = {item.value["conversation_id"] for item in memory.store.search(("episodes",))}
    assert published == {"before", "meanwhile"}


def test_a_frozen_transaction_does_not_hold_up_forget_on_postgres(postgres_url, quick, in_child, monkeypatch):
    memory = quick(db=postgres_url)
    memory.extract(PARCEL, conversation_id="c1")

    def child():
        monkeypatch.setattr(postgres, "IDLE_TRANSACTION_SECONDS", 2)
        key = memory.conversation("c1").key
        with memory.components.catalog.write() as transaction:
            transaction.conversations.lock(key)
            freeze()

    wait_until_frozen(in_child(child))
    assert memory.forget(conversation_id="c1").episodes == 1


def test_another_worker_takes_over_from_a_frozen_one_in_a_folder(quick, in_child, monkeypatch):
    monkeypatch.setattr(database, "LEASE_SECONDS", 1.0)
    memory = quick()

    def child():
        with memory.components.catalog.database.lock("worker"):
            freeze()

    wait_until_frozen(in_child(child))
    memory.submit(PARCEL)
    assert memory.drain().stored == 1


def test_a_living_holder_keeps_its_lock_and_a_waiter_gives_up_in_time(db, quick, monkeypatch):
    monkeypatch.setattr(database, "LEASE_SECONDS", 5.0)
    holder, waiter = (quick(db=db).components.catalog.database for _ in range(2))
    with holder.lock("publish") as lease:
        with pytest.raises(StorageError, match=r"publish lock .* busy for 6 s"), waiter.lock("publish", 6):
            pass
        assert lease.is_held()


@pytest.mark.parametrize("step", ["_remove", "vacuum"])
def test_a_forget_that_was_killed_is_finished_by_the_next_process(quick, in_child, tmp_path, step):
    def child():
        eraser.PER_TRANSACTION = 2
        memory = quick()
        memory.extract_many([record | {"user": "ann"} for record in records(5)])
        setattr(eraser.Eraser if step == "_remove" else FolderDatabase, step, lambda *_: os._exit(9))
        memory.forget(user="ann")

    process = in_child(child)
    process.join(60)
    assert process.exitcode == 9
    assert on_disk(tmp_path, "I have sent another")

    assert quick().status().stored == 0
    assert not on_disk(tmp_path, "I have sent another")


def test_forget_finishes_while_another_process_writes(quick, in_child, tmp_path):
    memory = quick()
    is_writing = FORK.Event()

    def traffic():
        for number in range(10**6):
            memory.submit(chat(f"{number} " + "word " * 20_000), conversation_id="live")
            is_writing.set()

    in_child(traffic)
    assert is_writing.wait(60)
    for number in range(5):
        memory.submit(chat(f"My accordion {number} is late."), user="ann")
        memory.forget(user="ann")
        assert not on_disk(tmp_path, "accordion")


def test_bytes_that_a_long_read_holds_are_reported_and_removed_later(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "VACUUM_SECONDS", 0)
    memory = quick()
    memory.extract(PARCEL, user="ann")
    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM episode_records").fetchall()
        with pytest.raises(StorageError, match="keeps their bytes"):
            memory.forget(user="ann")
    assert on_disk(tmp_path, "replacement")

    memory.drain()
    assert not on_disk(tmp_path, "replacement")


def test_nothing_is_rewritten_when_nothing_matched(quick, monkeypatch):
    memory = quick()
    memory.extract(PARCEL, user="ann")
    memory.preferences.add("cy", subject="tone", context="always", value="brief")
    rewrites = []
    monkeypatch.setattr(FolderDatabase, "vacuum", lambda _: rewrites.append(1))

    memory.forget(user="bo")
    memory.prune(keep_transcripts=timedelta(days=1), keep_episodes=timedelta(days=1))
    assert rewrites == []

    memory.forget(user="cy")
    assert rewrites == [1]


def test_forgetting_a_whole_scope_is_logged(quick, caplog):
    memory = quick()
    memory.forget(user="ann", scope="shop")
    assert caplog.text == ""
    memory.forget(scope="shop")
    assert "whole scope shop" in caplog.text


def test_a_record_that_the_store_refuses_blocks_no_other(db, quick):
    class Picky(InMemoryStore):
        refuses = "Parcel 1 "

        def batch(self, operations):
            if self.refuses in str(operations):
                raise ValueError("not this one")
            return super().batch(operations)

    store = Picky()
    memory = quick(db=db, store=store)
    assert memory.extract_many(records(4)).stored == 4
    assert len(store.search(("episodes",))) == 3
    assert memory.status().unpublished == 1

    assert memory.extract(PASSWORD).status == "stored"
    assert memory.recall("I forgot my password").episodes
    assert memory.forget(conversation_id="c1").episodes == 1
    assert memory.status().unpublished == 0


def test_two_episodes_with_the_same_words_reach_an_indexed_store(quick):
    store = InMemoryStore(index={"dims": 8, "embed": DeterministicFakeEmbedding(size=8)})
    quick(store=store).extract_many([{"id": name, "messages": PARCEL} for name in "abc"])
    assert len(store.search(("episodes",))) == 3


def test_a_postgres_url_may_have_several_hosts_and_encoded_characters(postgres_url, quick):
    server = urlsplit(postgres_url)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        hosts = f"127.0.0.1:{unused.getsockname()[1]},{server.hostname}:{server.port}"
        login = f"{server.username}:{server.password or 'p%40ss/word'}"
        memory = quick(
            db=f"postgresql+psycopg://{login}@{hosts}{server.path}?options=-c%20statement_timeout%3D60s"
        )
        memory.submit(PARCEL)
        assert memory.drain().stored == 1
    assert memory.components.catalog.location == f"postgresql://{server.username}:***@{hosts}{server.path}"


def test_a_url_that_cannot_be_read_is_a_set_up_error_without_the_password(quick):
    with pytest.raises(SetupError, match="percent-encoded") as raised:
        quick(db="postgresql://shop:secret@127.0.0.1:1/shop?nonsense=1").count()
    assert "secret" not in str(raised.value)


def test_pgvector_may_live_in_a_schema_of_its_own(postgres_url, quick):
    import psycopg

    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE SCHEMA extensions")
        connection.execute("CREATE EXTENSION vector SCHEMA extensions")
    memory = quick(db=postgres_url)
    memory.extract(PARCEL)
    assert memory.recall("My parcel is late").episodes


def test_an_old_sqlite_is_a_set_up_error(quick, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(SetupError, match=r"SQLite 3\.35 or later"):
        quick().count()
