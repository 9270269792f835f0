"""The real Groq SDK against a loopback Batch API."""

import json
import os
from datetime import timedelta

import pytest

from extractor import InputError, SetupError
from extractor.jobs import batch_client, batches
from extractor.llm.meter import price
from tests.llm.batch_server import EXPIRED, BatchProvider
from tests.provider import MODEL, answer, refusal
from tests.samples import PARCEL, PASSWORD, chat, on_disk, records, start, wait_for, write_lines

LONG = chat(*["My parcel is late. " * 60, "I have sent another."] * 150)


class Crash(BaseException):
    """Stands for a kill: no `except Exception` sees it."""


@pytest.fixture
def provider(serve, monkeypatch):
    monkeypatch.setattr(batches, "FIRST_POLL_SECONDS", 0.01)
    monkeypatch.setattr(batches, "LONGEST_POLL_SECONDS", 0.01)
    monkeypatch.setattr(batch_client, "SETTLING", timedelta())
    return serve(MODEL, BatchProvider)


def send_and_leave(memory, provider, conversations, **options):
    provider.is_open = False
    summary = memory.extract_many(conversations, batch=True, wait=False, **options)
    provider.is_open = True
    return summary


def test_a_backlog_goes_in_parts_at_half_price_and_leaves_nothing_behind(db, make, provider, monkeypatch):
    monkeypatch.setattr(batches, "PART_REQUESTS", 3)
    memory = make(MODEL, db=db)
    done = memory.extract_many(records(7), batch=True)

    assert (done.conversations, done.stored, done.calls) == (7, 7, 7)
    assert done.cost == pytest.approx(price(MODEL, done.input_tokens, done.output_tokens) / 2)
    assert memory.status().cost == pytest.approx(done.cost)
    assert len(provider.batches) == 3
    assert not provider.requests
    assert not provider.files
    assert memory.list(conversation_id="c5")[0].situation == "Parcel 5 is late."
    assert memory.extract_many(records(7), batch=True).unchanged == 7


def test_a_batch_asks_what_a_direct_call_asks(make, provider, tmp_path):
    make(MODEL).extract_many(records(1), batch=True)
    make(MODEL, db=tmp_path / "other").extract_many(records(1))
    for field in ("model", "messages", "response_format", "temperature", "reasoning_effort"):
        assert provider.lines[0][field] == provider.requests[0][field]


def test_every_conversation_of_a_run_is_accounted_for(make, provider):
    logs = [
        *[{"id": "twice", "messages": PARCEL}] * 2,
        {"id": "changed", "messages": PASSWORD[:2]},
        {"id": "changed", "messages": PASSWORD},
        {"id": "hello", "messages": chat("Hello", "Hi!")},
        {"messages": [{"role": "wizard"}, 7]},
    ]
    done = make(MODEL).extract_many(logs, batch=True)
    assert (done.conversations, done.stored, done.unchanged, done.skipped, done.failed) == (6, 2, 1, 2, 1)
    assert provider.billed == 2


@pytest.mark.parametrize("collector", ["same command", "collect", "worker", "drain", "idle worker"])
def test_what_was_left_with_the_provider_is_collected_later(make, provider, collector):
    assert send_and_leave(make(MODEL), provider, records(3)).pending == 3
    memory = make(MODEL, tpm=2_000)
    status = memory.status()
    assert status.in_batches == 3
    assert status.batches[0].requests == 3
    assert not status.delayed

    if collector == "worker":
        with memory.worker():
            wait_for(lambda: memory.count() == 3)
    elif collector == "idle worker":
        memory.worker().collect_batches()
        assert memory.count() == 3
    else:
        again = {
            "same command": lambda: memory.extract_many(records(3), batch=True),
            "collect": memory.collect,
            "drain": memory.drain,
        }
        assert again[collector]().stored == 3
    assert len(provider.lines) == 3
    assert not provider.requests
    assert not provider.files
    assert not memory.status().batches


def test_nothing_pays_directly_for_what_is_in_a_batch(make, provider):
    memory = make(MODEL)
    send_and_leave(memory, provider, records(2))
    provider.is_open = False

    assert memory.extract_many(records(2)).pending == 2
    memory.submit(records(1)[0]["messages"], conversation_id="c0")
    assert memory.retry() == 0
    assert memory.drain().conversations == 0
    with memory.worker():
        wait_for(lambda: memory.conversation("c0").reason)
    assert not provider.requests


@pytest.mark.parametrize("step", ["upload", "create", "results", "delete"])
@pytest.mark.parametrize("is_done", [False, True], ids=["before", "after"])
def test_a_crash_at_any_step_pays_for_nothing_twice(make, provider, monkeypatch, step, is_done):
    real = getattr(batch_client.BatchApi, step)

    def crash(*arguments):
        if is_done:
            returned = real(*arguments)
            if step == "results":  # It is a generator, which fetches nothing until it is read.
                list(returned)
        raise Crash

    provider.batches |= {f"other_{n}": {"id": f"other_{n}", "status": "completed"} for n in range(3)}
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(batch_client.BatchApi, step, crash)
        make(MODEL).extract_many(records(3), batch=True)

    memory = make(MODEL)
    assert memory.extract_many(records(3), batch=True).stored == 3
    assert len(provider.lines) == 3
    assert memory.status().calls == 3
    assert not provider.files


def test_kill_9_between_making_a_batch_and_noting_it(make, provider, tmp_path):
    def kill_on_creation(method, path):
        if (method, path) == ("POST", ["batches"]):
            process.kill()

    provider.after = kill_on_creation
    logs = write_lines(tmp_path / "logs.jsonl", records(3))
    process = start("extract", logs, "--db", tmp_path / "db", "--batch", env=os.environ)
    process.communicate()
    memory = make(MODEL)
    assert memory.status().batches[0].provider_id is None

    assert memory.collect().stored == 3
    assert len(provider.lines) == 3
    assert not provider.files


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_outage_at_every_step_is_ridden_out(make, provider, when):
    met = set()

    def fail_once(method, path):
        step = (method, path[0], len(path))
        if step not in met:
            met.add(step)
            return refusal(503)
        return None

    setattr(provider, when, fail_once)
    assert make(MODEL).extract_many(records(2), batch=True).stored == 2
    assert len(provider.lines) == 2
    assert not provider.files


def test_expired_failed_and_unusable_requests_go_in_another_round(make, provider):
    first_round = [EXPIRED, refusal(500), "No JSON today.", refusal(400, "json_validate_failed")]
    provider.line_script = lambda number, _: first_round[number] if number < 4 else None
    assert make(MODEL).extract_many(records(5), batch=True).stored == 5
    assert len(provider.lines) == 9
    assert max(line["max_completion_tokens"] for line in provider.lines) == 4_000
    assert not provider.requests


def test_a_form_that_batches_refuse_is_stepped_down_from(make, provider):
    provider.line_script = lambda _, request: refusal(400) if "response_format" in request else None
    assert make(MODEL).extract_many(records(2), batch=True).stored == 2
    assert ["tools" in line for line in provider.lines] == [False, False, True, True]


def test_strict_decoding_that_fails_with_more_room_too_gives_way_to_a_tool(make, provider):
    refused = refusal(400, "json_validate_failed")
    provider.line_script = lambda _, request: refused if "response_format" in request else None
    assert make(MODEL).extract_many(records(1), batch=True).stored == 1
    assert ["tools" in line for line in provider.lines] == [False, False, True]


def test_a_batch_that_keeps_failing_is_finished_directly(make, provider, caplog):
    def fail(method, path):
        for batch in provider.batches.values():
            batch.update(status="failed", errors=[{"code": "invalid_file", "message": "Parcel 0"}])

    provider.before = fail
    assert make(MODEL).extract_many(records(1), batch=True).stored == 1
    assert len(provider.requests) == 1
    assert len(provider.batches) == batches.MAX_ROUNDS
    assert "(invalid_file)" in caplog.text
    assert not provider.files


def test_a_long_conversation_takes_a_round_a_window_and_then_goes_direct(make, provider, monkeypatch):
    monkeypatch.setattr(batches, "MAX_ROUNDS", 1)
    memory = make(MODEL)
    assert memory.extract_many([{"id": "long", "messages": LONG}], batch=True).stored == 1
    assert len(provider.lines) == 1
    assert "[2] assistant" in provider.lines[0]["messages"][-1]["content"]
    assert f"[{len(LONG)}] assistant" in provider.sent
    assert "[2] assistant" not in provider.sent
    assert memory.list()[0].last_message == len(LONG)


def test_preferences_are_read_in_a_second_round(make, provider):
    make(MODEL, preferences=True).extract_many([{"user": "u1", "messages": PARCEL}], batch=True)
    names = [line["response_format"]["json_schema"]["name"] for line in provider.lines]
    assert names == ["Episodes", "Preferences"]


def test_what_changed_meanwhile_is_not_overwritten_or_brought_back(db, make, provider):
    memory = make(MODEL, db=db)
    send_and_leave(memory, provider, records(4))
    memory.forget(conversation_id="c0")
    memory.extract(PASSWORD, conversation_id="c1")
    memory.submit(PASSWORD, conversation_id="c2", after=timedelta(hours=1))
    memory.set_outcome("c3", "failure")
    done = memory.collect()

    assert (done.stored, done.calls) == (1, 4)
    assert len(provider.lines) == 4
    assert not memory.list(conversation_id="c0")
    assert "password" in memory.list(conversation_id="c1")[0].situation
    assert memory.conversation("c2").status == "pending"
    assert memory.list(conversation_id="c3")[0].outcome == "failure"


def test_forget_erases_stored_replies_and_a_deserted_batch_is_cancelled(make, provider, tmp_path):
    def marked(_, request):
        reply = answer(request["response_format"]["json_schema"]["schema"], request)
        return json.dumps({"note": "TELLTALE", **json.loads(reply)})

    provider.line_script = marked
    memory = make(MODEL)
    send_and_leave(memory, provider, [{"id": "long", "messages": LONG}])
    memory.collect(wait=False)
    provider.is_open = False
    assert on_disk(tmp_path, "TELLTALE")

    memory.forget(conversation_id="long")
    assert not on_disk(tmp_path, "TELLTALE")
    memory.collect()
    assert provider.batches["batch_1"]["status"] == "cancelled"
    assert not provider.files


def test_cancelling_hands_the_conversations_back(make, provider):
    send_and_leave(make(MODEL, instructions="Other settings."), provider, records(2))
    provider.is_open = False
    memory = make(MODEL)
    assert memory.collect(cancel=True).pending == 2
    assert not provider.files
    assert memory.drain().stored == 2


def test_a_batch_cancelled_at_the_provider_is_not_sent_again(make, provider):
    memory = make(MODEL)
    send_and_leave(memory, provider, records(2))
    provider.batches["batch_0"]["status"] = "cancelled"
    assert memory.collect().pending == 2
    assert len(provider.batches) == 1


def test_another_accounts_key_loses_no_batch(make, provider):
    memory = make(MODEL)
    send_and_leave(memory, provider, records(1))
    provider.before = lambda *_: refusal(404, "not_found")
    with pytest.raises(SetupError, match="Use the key that sent it"):
        memory.collect()

    provider.before = lambda *_: None
    assert memory.collect().stored == 1
    assert len(provider.lines) == 1


def test_reprocess_keeps_the_old_episodes_serving_and_pays_once_even_with_force(make, provider):
    make("verbatim").extract_many(records(2))
    memory = make(MODEL)
    provider.is_open = False
    assert memory.reprocess(batch=True, wait=False, force=True).pending == 2
    assert {episode.model for episode in memory.list()} == {"verbatim"}

    provider.is_open = True
    assert memory.reprocess(batch=True, force=True).stored == 2
    assert len(provider.lines) == 2
    assert {episode.model for episode in memory.list()} == {MODEL}


def test_the_estimate_and_the_cap_use_the_batch_price(make, provider, tmp_path):
    memory = make(MODEL)
    estimate = memory.extract_many(records(12), dry_run=True, batch=True).cost
    assert estimate == pytest.approx(memory.extract_many(records(12), dry_run=True).cost / 2)

    done = memory.extract_many(records(12), batch=True, max_cost=estimate * 0.6)
    assert 0 < done.cost <= estimate * 0.6
    assert done.stored + done.pending == 12
    assert "cost cap" in done.stopped
    assert memory.status().in_batches == 0

    roomy = make(MODEL, db=tmp_path / "other")
    assert roomy.extract_many(records(12), batch=True, max_cost=estimate * 1.5).stored == 12


def test_no_worker_spends_what_a_capped_batch_might_not(db, make, provider):
    memory = make(MODEL, db=db)
    cap = memory.extract_many(records(12), dry_run=True, batch=True).cost
    send_and_leave(memory, provider, records(12), max_cost=cap)
    memory.collect()
    memory.drain()

    status = memory.status()
    assert 0 < status.cost <= cap
    assert status.capped == status.pending == 12 - status.stored > 0
    assert not provider.requests
    assert memory.extract_many(records(12), batch=True).stored == status.capped


@pytest.mark.parametrize("is_roomy", [True, False])
def test_later_rounds_keep_to_the_cap_of_the_run_that_has_left(make, provider, tmp_path, is_roomy):
    logs = [{"user": "u1", "messages": PARCEL}]
    measuring = make(MODEL, preferences=True, db=tmp_path / "other")
    send_and_leave(measuring, provider, logs)
    first_round = measuring.status().batches[0].most_cost

    memory = make(MODEL, preferences=True)
    send_and_leave(memory, provider, logs, max_cost=first_round * (3 if is_roomy else 1.1))
    assert memory.collect().stored == is_roomy
    memory.drain()
    assert provider.billed == 1 + is_roomy

    assert memory.retry(capped=True) == (not is_roomy)
    memory.collect()
    assert (memory.status().stored, provider.billed, provider.requests) == (1, 2, [])


def test_batches_keep_to_the_daily_budget_and_go_on_when_it_is_raised(db, episodes, provider, tmp_path):
    def run(*arguments):
        return episodes(*arguments, "--db", db, "--json").json

    extract = ["extract", write_lines(tmp_path / "logs.jsonl", records(12)), "--batch"]
    budget = run(*extract, "--dry-run")["cost"] * 0.6
    run("budget", budget)
    done = run(*extract)
    assert "daily budget" in done["stopped"]
    assert "daily budget" in run("collect")["stopped"]

    status = run("status")
    assert 0 < status["cost"] <= budget
    assert (status["trouble"]["kind"], status["in_batches"]) == ("budget", done["pending"])

    run("budget", "none")
    assert run("collect")["stored"] == done["pending"]
    assert (provider.billed, provider.requests) == (12, [])


@pytest.mark.parametrize("step", ["files", "batches"])
def test_an_account_without_batches_is_told_so_and_can_go_direct(make, provider, step):
    provider.before = lambda method, path: refusal(403) if (method, path) == ("POST", [step]) else None
    memory = make(MODEL)
    with pytest.raises(SetupError, match=r"paid account.*leave out --batch"):
        memory.extract_many(records(2), batch=True)
    assert not provider.files
    assert memory.extract_many(records(2)).stored == 2


def test_batch_options_that_cannot_work_are_refused_before_anything_is_stored(make):
    memory = make("verbatim")
    with pytest.raises(SetupError, match="models on Groq"):
        memory.extract_many(records(1), batch=True)
    with pytest.raises(InputError, match="add --batch"):
        memory.extract_many(records(1), wait=False)
    assert memory.status().pending == 0


def test_the_commands_send_show_and_collect(episodes, provider, tmp_path):
    logs = write_lines(tmp_path / "logs.jsonl", records(2))
    provider.is_open = False
    sent = episodes("extract", logs, "--batch", "--no-wait")
    assert sent.code == 0
    assert "episodes collect" in sent.err
    assert "0 of 2" in episodes("status").out

    provider.is_open = True
    assert episodes("collect", "--json").json["stored"] == 2
