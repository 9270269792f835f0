"""Trouble with the provider is visible at once, and a worker gets over it without a restart."""

from datetime import timedelta

import pytest

from extractor import SetupError
from extractor.jobs import worker as worker_module
from extractor.llm import model
from extractor.llm.meter import Meter
from extractor.records import utc_now
from extractor.testing import ScriptedModel
from tests.provider import MODEL, refusal
from tests.samples import PARCEL, PASSWORD, records, wait_for, written

REFUSED_KEY = refusal(401, "invalid_api_key")
DAILY = refusal(429, "rate_limit_exceeded", "tokens per day (TPD). Please try again in 1h.")


@pytest.mark.parametrize(
    "refused",
    [refusal(503), refusal(429, "rate_limit_exceeded", "Please try again in 4m."), refusal(400)],
    ids=["503", "429", "400"],
)
def test_the_cause_and_the_next_try_show_at_once_and_retry_tries_now(db, make, groq, refused):
    groq.script = lambda *_: refused
    memory = make(MODEL, db=db)
    watcher = make(db=db)
    memory.submit(PARCEL, conversation_id="c1")
    with memory.worker():
        wait_for(lambda: watcher.status().delayed)
        status = watcher.status()
        (row,) = status.delayed
        assert f"HTTP {refused[0]}" in row.reason
        assert row.due_at >= status.trouble.next_try_at
        assert status.trouble.cause == row.reason

        groq.script = None
        watcher.retry(conversation_id="c1")
        wait_for(watcher.count)
    assert watcher.status().trouble is None


@pytest.mark.parametrize(("refused", "kind"), [(REFUSED_KEY, "halted"), (DAILY, "daily_limit")])
def test_retry_in_another_process_ends_a_halt_or_a_pause(db, make, groq, refused, kind, is_waiting):
    groq.script = lambda *_: refused
    memory = make(MODEL, db=db)
    watcher = make(db=db)
    memory.submit(PARCEL)
    memory.submit(PASSWORD)
    with memory.worker() as worker:
        assert is_waiting.wait(120)
        status = watcher.status()
        assert status.trouble.kind == kind
        assert status.trouble.next_try_at > utc_now()
        wait_for(lambda: watcher.status().workers)

        groq.script = None
        watcher.retry()
        wait_for(lambda: watcher.count() == 2)
        assert worker.halted_by is None
    assert watcher.status().paused_until is None


def test_a_halted_worker_tries_again_by_itself_more_and_more_slowly(make, groq, monkeypatch):
    monkeypatch.setattr(worker_module, "FIRST_HALT", timedelta(seconds=0.1))
    monkeypatch.setattr(model, "STOPPING_SECONDS", 0)
    # The worker's clock stands still, so each next try shows the length of its wait and nothing else.
    now = utc_now()
    monkeypatch.setattr(worker_module, "utc_now", lambda: now)
    waits = []
    note_halt = worker_module.note_halt

    def noting(catalog, name, error, next_try_at):
        waits.append((next_try_at - now).total_seconds())
        note_halt(catalog, name, error, next_try_at)

    monkeypatch.setattr(worker_module, "note_halt", noting)
    groq.script = lambda number, _: refusal(400, "blocked_api_access") if number < 3 else None
    memory = make(MODEL)
    memory.submit(PARCEL)
    with memory.worker():
        wait_for(memory.count)
    assert groq.statuses == [400, 400, 400, 200]
    assert waits == [0.1, 0.2, 0.4]


def test_a_worker_with_a_good_key_takes_over_from_a_halted_one(db, make, groq):
    groq.script = lambda *_: REFUSED_KEY
    locked_out = make(MODEL, db=db)
    locked_out.submit(PARCEL)
    halted = locked_out.worker().start()
    assert halted.wait(60)

    assert make(db=db).drain().stored == 1
    with pytest.raises(SetupError, match="refused the API key"):
        halted.stop()


def test_a_daily_limit_is_forgotten_once_a_call_works(make, groq):
    groq.script = lambda number, _: None if number else DAILY
    memory = make(MODEL)
    memory.extract(PARCEL)
    assert memory.status().paused_until

    memory.extract(PASSWORD)
    assert memory.status().paused_until is None


def test_retry_leaves_alone_a_conversation_that_waits_to_go_quiet(make):
    memory = make()
    memory.submit(PARCEL, conversation_id="live", after=timedelta(hours=1))
    assert memory.retry() == 0
    assert memory.conversation("live").due_at > utc_now()


def test_a_wait_in_the_foreground_does_not_invite_a_worker(make, groq, monkeypatch):
    seen = []
    monkeypatch.setattr(Meter, "sleep", lambda *_: seen.append(memory.status()))
    groq.script = lambda number, _: None if number else refusal(503)
    memory = make(MODEL)
    memory.submit(PASSWORD, after=timedelta(hours=1))
    memory.extract(PARCEL)
    assert memory.status().trouble is None

    (status,) = seen
    assert "HTTP 503" in status.trouble.cause
    assert status.delayed[0].due_at > status.trouble.next_try_at + timedelta(minutes=1)


def test_status_sees_a_running_extract(db, make):
    watcher = make(db=db)
    seen = []

    def look(_):
        seen.append(watcher.status())
        return written()

    make(ScriptedModel(look), db=db).extract_many(records(1))
    assert seen[0].extracting
    assert seen[0].workers == 1
    assert watcher.status().workers == 0
