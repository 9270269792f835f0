"""Real processes, really killed."""

import json
import signal
import subprocess
import sys

import pytest

from extractor.jobs.attempt import MAX_CRASHES
from tests.crasher import STEPS
from tests.provider import MODEL
from tests.recall.cases import WordCounts
from tests.samples import PARCEL, PASSWORD, ROOT, records, start, wait_for, write_lines


@pytest.fixture(autouse=True)
def notice_dead_workers_soon(monkeypatch):
    monkeypatch.setattr("extractor.jobs.postgres_queue.STALLED_SECONDS", 3)


def crash(db, step):
    done = subprocess.run(
        [sys.executable, "-m", "tests.crasher", str(db), step], cwd=ROOT, capture_output=True
    )
    assert done.returncode == -signal.SIGKILL, done.stderr.decode()


@pytest.mark.parametrize("step", STEPS)
def test_the_next_run_converges_after_a_kill_at_any_step(db, make, step):
    crash(db, step)
    memory = make("verbatim", db=db, embeddings=WordCounts(32))
    if step == "while accepting":  # It never returned, so the caller knows to send it again.
        assert memory.status().pending == 0
        memory.submit(PARCEL, conversation_id="c1")
    memory.drain()

    status = memory.status()
    assert (status.stored, status.pending, status.episodes, status.unpublished) == (1, 0, 1, 0)
    assert len(memory.store.search(("episodes",))) == 1
    assert len(memory.recall("my parcel is late", k=5).episodes) == 1


def test_a_conversation_that_keeps_killing_the_worker_ends_as_failed(make, tmp_path):
    for _ in range(MAX_CRASHES):
        crash(tmp_path / "db", "during the model call")
    memory = make("verbatim", embeddings=WordCounts(32))
    memory.submit(PASSWORD)

    done = memory.drain()
    assert (done.stored, done.failed) == (1, 1)
    assert "died" in memory.conversation("c1").reason


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_bulk_run_resumes_where_it_was_stopped(make, groq, tmp_path, how):
    groq.latency = 0.2
    log = write_lines(tmp_path / "log.jsonl", records(30))
    options = ["--db", tmp_path / "db", "--model", MODEL, "--concurrency", 2, "--json"]
    with start(
        "extract", log, *options, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_for(lambda: len(groq.requests) >= 6)
        process.send_signal(how)
        out, err = process.communicate()
    if how == signal.SIGINT:
        assert process.returncode == 1
        assert json.loads(out)["stored"] >= 4
        assert "Traceback" not in err

    groq.latency = 0
    done = make(MODEL).extract_many(records(30))
    assert done.unchanged >= 3
    assert done.stored + done.unchanged == 30
    assert len(groq.requests) <= (30 if how == signal.SIGINT else 32)


def test_sigterm_finishes_or_returns_the_jobs_in_hand(db, make, groq):
    groq.latency = 0.5
    memory = make(MODEL, db=db)
    for record in records(12):
        memory.submit(record["messages"], conversation_id=record["id"])
    with start("worker", "--db", db, "--concurrency", 2) as worker:
        wait_for(lambda: len(groq.requests) >= 3)
        worker.terminate()
        _, err = worker.communicate()

    status = memory.status()
    assert worker.returncode == 0, err
    assert status.stored == len(groq.requests)
    assert status.stored + status.pending == 12
    assert status.workers == 0
    assert not any(memory.conversation(record["id"]).crashes for record in records(12))


def test_a_manager_made_before_a_fork_serves_parent_and_children(db, make):
    script = f"""
import os, sys
from extractor import EpisodeManager
memory = EpisodeManager("verbatim", db={db!r})
memory.extract({PARCEL!r})
for name in "ab":
    if not os.fork():
        memory.extract({PASSWORD!r}, conversation_id=name)
        sys.exit(not memory.recall("my parcel is late"))
assert [os.wait()[1] for _ in "ab"] == [0, 0]
assert memory.recall("I forgot my password")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert make(db=db).count() == 3


def test_several_processes_can_submit_to_one_new_folder(make, tmp_path):
    logs = [write_lines(tmp_path / f"{n}.jsonl", records(20)) for n in range(3)]
    running = [start("submit", log, "--db", tmp_path / "db", "--scope", log.stem) for log in logs]
    errors = [process.communicate()[1] for process in running]
    assert [process.returncode for process in running] == [0, 0, 0], errors
    assert make().status().pending == 60
