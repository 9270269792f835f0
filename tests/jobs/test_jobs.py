"""Background jobs, bulk runs and reprocessing."""

import asyncio
import re
import shutil
import signal
import threading
from datetime import timedelta

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import text

from extractor import InputError, PausedError, SetupError, StorageError, telemetry
from extractor.jobs import attempt, worker
from extractor.records import utc_now
from extractor.storage import tables
from extractor.testing import ScriptedModel
from tests.provider import MODEL, refusal
from tests.samples import PARCEL, PASSWORD, REFUSED, chat, records, wait_for, write_lines, written


def test_submit_loads_no_model_and_drain_finishes_everything(db, make):
    submitter = make(MODEL, db=db)
    assert submitter.submit(PARCEL, conversation_id="c1", after=timedelta(hours=1)).status == "pending"
    status = submitter.status()
    assert (status.pending, status.workers) == (1, 0)
    assert status.oldest_pending <= utc_now()

    memory = make(db=db)
    assert memory.drain(due_only=True).conversations == 0
    assert memory.drain().stored == 1
    assert memory.recall("my parcel is late").episodes
    assert submitter.submit(PARCEL, conversation_id="c1").status == "unchanged"


def test_a_worker_takes_what_is_due_and_waits_for_the_rest_to_go_quiet(memory):
    with memory.worker():
        memory.submit(PARCEL[:2], conversation_id="live", after=timedelta(hours=1))
        first = memory.conversation("live").due_at
        memory.submit(PARCEL, conversation_id="live", after=timedelta(hours=1))
        memory.submit(PASSWORD, conversation_id="done")
        wait_for(lambda: memory.count() == 1)
        assert memory.status().workers == 1
        assert memory.conversation("live").due_at > first
        memory.drain()
    assert memory.list(conversation_id="live")[0].last_message == 3
    assert len(memory.chat_model.requests) == 2


def test_the_newest_version_wins_over_one_that_is_mid_call(db, make):
    def replace_meanwhile(_):
        memory.submit(PASSWORD, conversation_id="c1")
        return written(observation="The old version.")

    memory = make(ScriptedModel(replace_meanwhile, written(observation="The new version.")), db=db)
    memory.submit(PARCEL, conversation_id="c1")
    with memory.worker():
        wait_for(lambda: memory.status().stored)
    assert [episode.situation for episode in memory.list()] == ["The new version."]


def test_a_worker_leaves_an_async_hosts_loop_and_signals_alone(memory):
    before = signal.getsignal(signal.SIGTERM)

    async def host():
        async with memory.worker():
            await memory.asubmit(PARCEL)
            await memory.adrain()
            return signal.getsignal(signal.SIGTERM)

    assert asyncio.run(host()) is before
    assert signal.getsignal(signal.SIGTERM) is before
    assert memory.count() == 1


def test_two_workers_do_each_job_once(db, make):
    managers = [make(db=db), make(db=db)]
    with managers[0].worker(), managers[1].worker():
        for at, record in enumerate(records(24)):
            managers[at % 2].submit(record["messages"], conversation_id=record["id"])
        wait_for(lambda: managers[0].status().stored == 24)
    assert sum(len(memory.chat_model.requests) for memory in managers) == 24
    assert managers[0].count() == 24


def test_a_conversation_that_keeps_failing_blocks_nothing_and_can_be_retried(db, make):
    broken = True

    def choke(request):
        return RuntimeError("password") if broken and "password" in request[-1].text else written()

    memory = make(ScriptedModel(choke), db=db)
    memory.submit(PASSWORD, conversation_id="bad")
    memory.submit(PARCEL)

    with memory.worker():
        wait_for(lambda: memory.count() == 1 and memory.conversation("bad").attempts)
    waiting = memory.conversation("bad")
    assert waiting.status == "pending"
    assert waiting.due_at > waiting.submitted_at + attempt.FIRST_RETRY / 3

    assert memory.drain().failed == 1
    (failure,) = memory.status().failures
    assert failure.attempts == attempt.MAX_ATTEMPTS
    assert "RuntimeError" in failure.reason
    assert "password" not in failure.reason

    broken = False
    assert memory.retry() == 1
    assert memory.drain().stored == 1


def test_a_conversation_that_was_in_hand_at_two_crashes_runs_alone(db, make):
    memory = make(db=db)
    for record in records(7):
        memory.submit(record["messages"], conversation_id=record["id"])
    suspect = tables.conversations.c.conversation_id == "c3"
    with memory.components.catalog.database.write() as connection:
        connection.execute(tables.conversations.update().where(suspect).values(crashes=2))
    in_hand = []

    def look(request):
        if "Parcel 3" in request[-1].text:
            # A crash is counted beforehand for each conversation that is being extracted.
            in_hand.extend(record["id"] for record in records(7) if memory.conversation(record["id"]).crashes)
        return written()

    assert make(ScriptedModel(look), db=db).drain().stored == 7
    assert in_hand == ["c3"]


def test_a_damaged_transcript_fails_its_conversation_and_no_other(memory):
    memory.submit(PASSWORD, conversation_id="damaged")
    with memory.components.catalog.database.write() as connection:
        connection.execute(tables.transcripts.update().values(record='{"messages": "I forgot my password"}'))
    memory.submit(PARCEL)

    with memory.worker():
        wait_for(lambda: memory.status().pending == 0)
    (failure,) = memory.status().failures
    assert failure.id == "damaged"
    assert "conversation damaged in scope default is damaged" in failure.reason
    with pytest.raises(InputError, match="conversation damaged in scope default is damaged"):
        memory.transcript("damaged")
    assert len(list(memory.preview(force=True))) == 1
    again = memory.reprocess(force=True)
    assert (again.stored, again.failed) == (1, 1)
    assert memory.count() == 1

    memory.forget(conversation_id="damaged")
    memory.submit(PASSWORD, conversation_id="damaged", restore_forgotten=True)
    assert memory.drain().stored == 1


def test_an_unexpected_error_around_a_job_stops_the_worker_and_is_raised_to_the_host(memory, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("a bug")

    monkeypatch.setattr(attempt.Attempts, "make", broken)
    memory.submit(PARCEL)
    with pytest.raises(RuntimeError, match="a bug"):
        memory.drain()
    assert memory.status().pending == 1


def test_a_refused_key_halts_the_worker_and_is_raised_to_the_host(db, make, groq):
    groq.script = lambda *_: refusal(401, "invalid_api_key")
    memory = make(MODEL, db=db)
    memory.submit(PARCEL)
    with pytest.raises(SetupError, match="refused the API key"), memory.worker() as running:
        assert running.wait(60)
    assert memory.status().pending == 1


def test_on_a_daily_limit_a_worker_waits_and_drain_says_when_to_come_back(make, groq):
    daily = refusal(429, "rate_limit_exceeded", "requests per day (RPD). Please try again in 1.5s.")
    groq.script = lambda number, _: daily if number < 2 else None
    memory = make(MODEL)
    memory.submit(PARCEL)
    with pytest.raises(PausedError, match="Come back at"):
        memory.drain()
    with memory.worker():
        wait_for(memory.count)
    assert groq.statuses == [429, 429, 200]


def test_a_full_disk_is_a_clear_error_and_loses_nothing(make):
    memory = make()
    memory.submit(PARCEL)
    database = memory.components.catalog.database
    with database.read() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")  # SQLite's own way to be full.
    with pytest.raises(StorageError, match="disk is full"):
        memory.submit(chat("word " * 50_000, "Noted."))
    memory.close()
    assert memory.drain().stored == 1
    assert memory.status().stored == 1


def test_a_worker_outlives_its_database_connections(postgres_url, make, monkeypatch):
    monkeypatch.setattr(worker, "STORAGE_PAUSE_SECONDS", 0.1)
    cut = threading.Event()

    def cut_connections(_):
        if not cut.is_set():
            with memory.components.catalog.database.read() as connection:
                others = "datname = current_database() AND pid <> pg_backend_pid()"
                connection.execute(
                    text(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
                )
            cut.set()
        return written()

    memory = make(ScriptedModel(cut_connections), db=postgres_url)
    memory.submit(PARCEL)
    watcher = make(db=postgres_url)
    with memory.worker():
        assert cut.wait(60)
        watcher.submit(PASSWORD)
        wait_for(lambda: watcher.status().stored == 2)
    assert len(watcher.store.search(("episodes",))) == 2


def test_procrastinates_schema_follows_its_installed_version(postgres_url, make, monkeypatch, tmp_path):
    from procrastinate.schema import SchemaManager

    make(db=postgres_url).submit(PARCEL)
    newer = shutil.copytree(SchemaManager.get_migrations_path(), tmp_path / "migrations")
    (newer / "98.00.00_01_pre_applied_by_the_host.sql").write_text("CREATE TABLE procrastinate_jobs ();")
    (newer / "99.00.00_01_pre_count.sql").write_text(
        "CREATE TABLE IF NOT EXISTS applied (note text); INSERT INTO applied VALUES ('100%');"
    )
    monkeypatch.setattr(SchemaManager, "get_migrations_path", lambda: str(newer))

    make(db=postgres_url).submit(PASSWORD)
    memory = make(db=postgres_url)
    assert memory.drain().stored == 2
    with memory.components.catalog.database.read() as connection:
        assert connection.scalars(text("SELECT note FROM applied")).all() == ["100%"]


def test_an_extraction_is_a_span_in_the_callers_trace_with_ids_and_tokens_and_no_text(make, monkeypatch):
    spans = InMemorySpanExporter()
    tracing = TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(telemetry, "_tracer", tracing.get_tracer("test"))
    memory = make(ScriptedModel(written(), RuntimeError("password")), concurrency=1)
    with tracing.get_tracer("host").start_as_current_span("import") as host:
        done = memory.extract_many([{"id": "a", "messages": PARCEL}, {"id": "b", "messages": PASSWORD}])

    stored, failed, _ = spans.get_finished_spans()
    assert stored.parent.span_id == host.context.span_id
    assert stored.attributes["gen_ai.conversation.id"] == "a"
    assert stored.attributes["gen_ai.usage.input_tokens"] == done.input_tokens > 0
    assert stored.attributes["episodes.record.ids"] == (memory.list()[0].id,)
    assert failed.attributes["error.type"] == "ModelError"
    assert not re.search("parcel|password", stored.to_json() + failed.to_json(), re.I)


def test_a_bulk_run_accounts_for_every_conversation(memory):
    memory.extract(PASSWORD, conversation_id="known")
    logs = [
        {"id": "known", "messages": PASSWORD},
        {"id": "twice", "messages": PARCEL},
        {"id": "twice", "messages": PARCEL},
        {"id": "own", "scope": "acme", "messages": PARCEL},
        {"id": "hello", "messages": chat("Hello", "Hi!")},
        {"id": "empty", "messages": []},
        {"messages": [{"role": "wizard"}, 7]},
    ]
    reports = []
    done = memory.extract_many(logs, on_report=lambda report, _: reports.append(report))
    assert (done.stored, done.unchanged, done.skipped, done.failed) == (2, 2, 2, 1)
    assert done.conversations == 7
    assert done.calls == 2
    assert len(reports) == 7
    assert all(report.reason for report in reports if report.status in ("skipped", "failed"))
    assert memory.count(scope="acme") == 1


def test_a_bulk_run_reads_only_a_little_ahead_and_runs_concurrently(make, monkeypatch):
    monkeypatch.setattr("extractor.llm.pacing.FIRST_REPLY_SECONDS", 600)
    together = threading.Barrier(4, timeout=60)
    read = []

    def meet(_):
        if len(model.requests) > 1:  # The first call goes alone.
            together.wait()
        return written()

    def logs():
        for record in records(21):
            read.append(record)
            yield record

    model = ScriptedModel(meet)
    memory = make(model, concurrency=4)
    ahead = []
    done = memory.extract_many(
        logs(), on_report=lambda _, summary: ahead.append(len(read) - summary.conversations)
    )
    assert done.stored == 21
    assert max(ahead) <= 8


def test_reprocess_takes_only_stale_conversations_and_keeps_what_people_did(db, make):
    old = make(db=db)
    edited, rated, retired = (
        old.extract(PARCEL, conversation_id=name).episodes[0] for name in ("edited", "rated", "retired")
    )
    old.update(edited.id, {"action": "A person wrote this."})
    old.set_outcome("rated", "failure")
    old.update(retired.id, state="retired")
    assert old.reprocess().conversations == 0

    def while_old_ones_serve(_):
        assert old.recall("my parcel is late")
        return written()

    new = make(ScriptedModel(while_old_ones_serve), db=db, instructions="Be brief.")
    (pair,) = new.preview(1, conversation_id="rated")
    assert pair.old[0].situation == rated.situation
    assert pair.new[0].situation == written()["observation"]
    assert pair.new[0].situation != rated.situation
    assert new.get(rated.id).situation == rated.situation

    assert new.reprocess(outcome="failure").stored == 1
    assert new.reprocess().stored == 2
    assert new.reprocess().conversations == 0
    assert new.get(edited.id).content["action"] == "A person wrote this."
    assert (new.get(rated.id).situation, new.get(rated.id).outcome) == (written()["observation"], "failure")
    assert new.get(retired.id).state == "retired"
    assert new.count() == 3
    assert new.reprocess(force=True).stored == 3


def test_the_commands_replace_an_unrelated_conversation_only_when_told_to(episodes, tmp_path):
    first, second = (
        write_lines(tmp_path / name, [{"id": "1", "messages": messages}])
        for name, messages in (("a.jsonl", PARCEL), ("b.jsonl", PASSWORD))
    )
    assert episodes("extract", first, "--model", "verbatim").code == 0
    for command in (["extract", "--model", "verbatim"], ["extract", "--dry-run"], ["submit"]):
        assert episodes(*command, second, "--json").json["failed"] == 1

    assert episodes("submit", second, "--same-id", "keep_both").code == 0
    episodes("extract", second, "--model", "verbatim", "--same-id", "keep_both")
    assert episodes("status", "--json").json["stored"] == 2


def test_reprocess_keeps_to_every_filter(make):
    memory = make()
    memory.extract(PARCEL, conversation_id=1, user=7, metadata={"tags": ["vip"], "tier": 2})
    (other,) = memory.extract(PASSWORD, conversation_id=2).episodes
    memory.update(other.id, state="retired")

    for where in ({"tags": ["vip"]}, {"metadata": {"tier": 2}}, {"state": "active"}, {"user": 7}):
        assert [pair.conversation_id for pair in memory.preview(force=True, **where)] == ["1"]
    assert memory.reprocess(force=True, approved=True).conversations == 0


def test_an_approved_episode_takes_a_new_outcome_and_does_not_hide_later_turns(make):
    memory = make()
    approved = memory.update(memory.extract(PARCEL[:2], conversation_id="c1").episodes[0].id, approved=True)

    (rated,) = memory.extract(PARCEL, conversation_id="c1", outcome="failure").episodes
    assert (rated.id, rated.outcome, rated.approved) == (approved.id, "failure", True)
    grown = memory.extract(PARCEL + PASSWORD, conversation_id="c1").episodes
    assert sorted(episode.last_message for episode in grown) == [2, 6]


def test_reprocess_moves_a_db_to_another_schema(make):
    old = make()
    old.extract(REFUSED)
    make(ScriptedModel(written(category="delivery", sentiment="negative")), schema="support").reprocess()
    assert old.list()[0].content["category"] == "delivery"
    with pytest.raises(SetupError, match="SupportEpisode"):
        old.extract(PARCEL)
