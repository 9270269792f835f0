"""Spending has a ceiling: the db's daily budget, and a run's cost cap."""

import io
import json
import os
import sys
from contextlib import closing
from datetime import timedelta

import httpx
import pytest
from huggingface_hub.constants import HF_HOME
from langchain.agents import create_agent

from extractor import EpisodeMiddleware, InputError, PausedError, SetupError
from extractor.jobs import budget
from extractor.records import utc_now
from extractor.testing import ScriptedModel
from tests.provider import MODEL, refusal
from tests.samples import PARCEL, PASSWORD, records, start, wait_for, write_lines

FEW_CALLS = 0.004
"""Dollars. One call sets about half of it aside, and costs about a tenth."""


def test_the_commands_keep_to_the_budget_and_go_on_when_it_is_raised(db, episodes, groq, tmp_path):
    def run(*arguments):
        return episodes(*arguments, "--db", db)

    assert "none" in run("budget").out
    assert run("budget", FEW_CALLS, "--json").json == {"daily_budget": FEW_CALLS, "spent_today": 0}
    done = run("extract", write_lines(tmp_path / "logs.jsonl", records(12)))
    assert done.code == 1
    assert "daily budget" in done.err

    paid = len(groq.requests)
    for command in (["worker", "--drain"], ["check"], ["reprocess", "--force"], ["consolidate"]):
        done = run(*command)
        assert done.code == 1
        assert "daily budget" in " ".join((done.out + done.err).split())
    status = run("status", "--json").json
    assert 0 < paid == len(groq.requests) == status["stored"] < 12
    assert 0 < status["spent_today"] == pytest.approx(status["cost"])
    assert status["cost"] <= FEW_CALLS
    assert status["trouble"]["kind"] == "budget"
    assert "Daily budget" in run("status").out

    run("budget", "none")
    assert run("worker", "--until-idle", "--json").json["stored"] == 12 - paid


def test_processes_that_spend_at_once_stay_within_one_budget(db, make, groq, tmp_path):
    groq.latency = 0.2
    groq.output_tokens = 1_900
    memory = make(MODEL, db=db)
    memory.daily_budget = 0.012
    logs = write_lines(tmp_path / "logs.jsonl", records(10))
    with start("extract", logs, "--db", db, "--scope", "other", env=os.environ) as process:
        wait_for(lambda: groq.requests)
        memory.extract_many(records(10))
        process.communicate()

    status = memory.status()
    assert 0.008 < status.cost <= 0.012
    assert (status.stored, status.pending) == (len(groq.requests), 20 - len(groq.requests))


def test_a_worker_waits_at_the_ceiling_until_another_process_raises_it(db, make, groq):
    memory = make(MODEL, db=db)
    operator = make(db=db)
    operator.daily_budget = 0
    memory.submit(PARCEL)
    with memory.worker() as worker:
        wait_for(lambda: operator.status().paused_until)
        assert operator.status().paused_until.date() == utc_now().date() + timedelta(days=1)
        assert (worker.halted_by, groq.requests) == (None, [])

        operator.daily_budget = 1
        wait_for(memory.count)
    assert operator.status().trouble is None


def test_the_middleware_a_hook_and_the_server_record_and_wait_at_the_ceiling(
    db, make, episodes, groq, monkeypatch, tmp_path
):
    memory = make(MODEL, db=db, schema=None)
    episodes("budget", 0, "--db", db)

    def wait_until_held_up(pending):
        wait_for(lambda: len(memory.status().delayed) == pending)
        assert "daily budget" in " ".join(episodes("status", "--db", db).out.split())

    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    turns = [
        {"type": m["role"], "uuid": str(n), "sessionId": "s", "message": m} for n, m in enumerate(PASSWORD)
    ]
    log = write_lines(tmp_path / "s.jsonl", turns)
    end = {
        "hook_event_name": "SessionEnd",
        "session_id": "s",
        "transcript_path": str(log),
        "cwd": str(tmp_path),
    }
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(end).encode())))
    episodes("hook", "--db", db, "--model", MODEL)
    wait_until_held_up(1)

    with closing(EpisodeMiddleware(memory, after=0, timeout=60)) as middleware:
        agent = create_agent(ScriptedModel("I have sent a replacement."), middleware=[middleware])
        agent.invoke({"messages": PARCEL[:1]}, {"configurable": {"thread_id": "t"}})
        wait_until_held_up(2)

    with start("serve", "--db", db, "--port", 0, "--json", env=os.environ) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            httpx.post(f"{url}/v1/conversations", json={"messages": PARCEL}, timeout=60).raise_for_status()
            wait_until_held_up(3)
            assert not groq.requests

            episodes("budget", 1, "--db", db)
            wait_for(lambda: memory.status().stored == 3)
        finally:
            server.terminate()
            server.communicate()


def test_a_new_day_has_the_whole_budget_again(make, groq, monkeypatch):
    memory = make(MODEL)
    memory.daily_budget = FEW_CALLS
    left = memory.extract_many(records(10)).pending
    with pytest.raises(PausedError, match="daily budget"):
        memory.drain()

    monkeypatch.setattr(budget, "utc_now", lambda: utc_now() + timedelta(days=1))
    assert memory.status().spent_today == 0
    assert memory.drain().stored == left > 0


def test_a_call_of_unknown_cost_counts_in_full_and_a_refused_one_not_at_all(make, groq, no_backoff):
    memory = make(MODEL)
    memory.daily_budget = 1
    groq.script = lambda *_: refusal(503)
    memory.extract(PARCEL)
    assert memory.status().spent_today == 0

    groq.script = lambda *_: refusal(400, "tool_use_failed")
    memory.extract(PASSWORD)
    assert memory.status().spent_today > FEW_CALLS


def test_a_free_model_works_at_the_ceiling_and_one_without_a_price_is_not_called(make):
    free = make("verbatim")
    free.daily_budget = 0
    assert free.extract(PARCEL).status == "stored"

    unpriced = make()
    with pytest.raises(SetupError, match="No price is known"):
        unpriced.extract(PASSWORD)
    assert not unpriced.chat_model.requests


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf"), "5", True])
def test_a_budget_is_dollars_or_none(make, amount):
    with pytest.raises(InputError, match="daily budget must be"):
        make().daily_budget = amount


@pytest.mark.parametrize("amount", [-1, float("nan")])
def test_a_cap_is_dollars(make, groq, amount):
    with pytest.raises(InputError, match="max_cost"):
        make(MODEL).extract_many(records(1), max_cost=amount)


def test_what_a_cap_left_waits_for_a_person(db, episodes, groq, tmp_path):
    def run(*arguments):
        return episodes(*arguments, "--db", db)

    done = run("extract", write_lines(tmp_path / "logs.jsonl", records(12)), "--max-cost", FEW_CALLS)
    assert "retry --capped" in done.err
    paid = len(groq.requests)

    assert run("retry", "--json").json["requeued"] == 0
    assert run("worker", "--drain").code == 0
    assert run("status", "--json").json["capped"] == 12 - paid == 12 - len(groq.requests) > 0

    assert run("retry", "--capped", "--json").json["requeued"] == 12 - paid
    assert run("worker", "--until-idle", "--json").json["stored"] == 12 - paid


def test_a_capped_run_that_stops_for_another_reason_leaves_nothing_to_workers(make, groq):
    groq.script = lambda *_: refusal(401, "invalid_api_key")
    memory = make(MODEL)
    with pytest.raises(SetupError):
        memory.extract_many(records(3), max_cost=1)

    groq.script = None
    assert make(MODEL).drain().conversations == 0
    memory.submit(records(1)[0]["messages"], conversation_id="c0")
    assert make(MODEL).drain().stored == 1
