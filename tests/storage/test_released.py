"""What a release stored must open, whole, in every later one. Never rewrite a folder in `fixtures/dbs`.

A release that changes the format adds its own: `python -m tests.storage.test_released`.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from extractor import ConversationTracker, EpisodeManager, ModelError, StorageError
from extractor.records.conversation import conversation_key
from extractor.storage import migrations
from extractor.storage.dependents import EXPORTED
from extractor.testing import ScriptedModel
from tests.released_on_postgres import copy_to_postgres
from tests.samples import PARCEL, PASSWORD, REFUSED, ROOT, chat, tool_use, written

FOLDER = ROOT / "fixtures/dbs"
RELEASED = sorted(path.name for path in FOLDER.glob("*"))
CONTRADICTION = {
    "applies_when": "A parcel is lost",
    "do": "Refund it",
    "contradictions": [{"older": [1], "newer": [2]}],
}
REFUND = [
    *chat("Please refund order 4417. I am ada@example.com."),
    *tool_use("refund", "Error: the order is locked", order="4417"),
    *tool_use("unlock_and_refund", {"refunded": True}, call_id="second", order="4417"),
    {"role": "assistant", "content": "I have refunded it."},
]


def write_release(folder):
    """Write a db and its export, with one of every kind of record in every state."""
    march = datetime(2026, 3, 2, 9, 30, tzinfo=UTC)
    lesson = {"applies_when": "A parcel is late", "do": "Send a replacement", "avoid": "Refusing to look"}
    with EpisodeManager(
        ScriptedModel(written(takeaway="Resend a parcel that is lost.")), db=folder
    ) as memory:
        for number in range(3):
            memory.extract(PARCEL, conversation_id=f"parcel-{number}", ended_at=march + timedelta(number))
    refused = written(outcome="failure", result="It was not looked up.", avoid="Trace the parcel.")
    with EpisodeManager(ScriptedModel(refused), db=folder) as memory:
        memory.extract(REFUSED, conversation_id="refused", ended_at=march)
    with EpisodeManager(ScriptedModel(lesson), db=folder) as memory:
        memory.lessons.verify(memory.lessons.consolidate().written[0].id)
    with EpisodeManager(ScriptedModel(written(result="It cost 999.")), db=folder) as memory:
        memory.extract(PARCEL, conversation_id="flagged")
    with EpisodeManager(ScriptedModel(ModelError("The model is down.")), db=folder) as memory:
        memory.extract(PASSWORD, conversation_id="failed")
    with EpisodeManager("verbatim", db=folder) as memory:
        about = {"scope": "café.example", "user": "u1", "metadata": {"tags": ["vip"], "tier": 2}}
        (refund,) = memory.extract(REFUND, conversation_id="refund", **about).episodes
        memory.update(refund.id, {"result": "Refunded in full."}, approved=True)
        memory.feedback(refund.id, True, conversation_id="later")
        memory.update(memory.extract(PASSWORD, conversation_id="retired").episodes[0].id, state="retired")
        memory.set_outcome("retired", "partial", reason="The ticket was reopened.")
        memory.extract(chat("Hello", "Hello!"), conversation_id="skipped")
        memory.extract(PASSWORD, conversation_id="forgotten")
        memory.forget(conversation_id="forgotten")
        for turns in (PASSWORD[:2], PASSWORD[2:]):
            memory.submit(turns, conversation_id="pending", append=True)
        memory.lessons.add("An order is locked", do="Unlock it first", source="the handbook")
        for tone in ("formal", "brief"):
            memory.preferences.add("u1", subject="tone", context="always", value=tone)
        with memory.task("Fix the login page", task_id="task") as task:
            task.mistake(task.step("Deploy", outcome="2 tests fail"), "It was untested", lesson="Test first")
            task.subtask("Run the tests").finish("All pass")
            task.finish("Fixed")
    _write_what_a_live_memory_adds(folder, march)
    with EpisodeManager("verbatim", db=folder) as memory:
        memory.export_to(folder / "export.jsonl")
    for path in [*folder.glob("*.lock"), *folder.glob("*.pulse"), folder / ".gitignore"]:
        path.unlink()
    for path in folder.glob("*.sqlite"):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("VACUUM")


def _write_what_a_live_memory_adds(folder, march):
    """In a scope of its own, which leaves recall in the others as earlier releases had it."""
    live = {"scope": "live"}
    rules = [written(takeaway=f"{rule} a parcel that is lost.") for rule in ("Resend", "Resend", "Refund")]
    with EpisodeManager(ScriptedModel(*rules), db=folder) as memory:
        for number in range(4):
            about = {"user": f"u{number}", "ended_at": march + timedelta(number), **live}
            memory.extract(PARCEL, conversation_id=f"rule-{number}", **about)
        memory.extract(PASSWORD, conversation_id="old", ended_at=march - timedelta(400), **live)
        memory.components.eraser.prune(None, march - timedelta(365))
        memory.extract(PASSWORD, conversation_id="rule-0", same_id="keep_both", **live)
        memory.set_outcome("rule-0~2", "failure", **live)
    with EpisodeManager(ScriptedModel(CONTRADICTION), db=folder) as memory:
        memory.lessons.consolidate(**live)
        assert memory.lessons.contradictions(**live)
    with EpisodeManager("verbatim", db=folder) as memory:
        memory.delete(memory.extract(REFUSED, conversation_id="deleted", **live).episodes[0].id)
        memory.extract(REFUND, conversation_id="renamed", **live)
        memory.retire(matching="unlock_and_refund", reason="The tool is gone.", **live)
        memory.lessons.add(
            "Any refund", do="Say that it takes five days", source="policy", pinned=True, **live
        )
        with ConversationTracker(memory, holdout=0.5, worker=False, timeout=60) as tracker:
            history = []
            for user in ("ann", "bo", "cy"):
                whose = {"conversation_id": "room", "user": user, **live}
                history += chat(f"My parcel is late. Write to {user}@example.com.")
                tracker.before_model(history, **whose)
                history.append({"role": "assistant", "content": "I have sent another."})
                tracker.after_turn(history, **whose)
        memory.forget(user="cy")


def exported_records(path):
    _header, *lines = path.read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines if not line.startswith('{"type":"end"')]


def holds(now, then):
    """Later releases may add fields, but every value that was there must still be."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], then[key]) for key in then)
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def assert_whole(memory, released, tmp_path):
    memory.export_to(tmp_path / "now.jsonl")
    now = exported_records(tmp_path / "now.jsonl")
    then = exported_records(released / "export.jsonl")
    assert len(now) == len(then)
    assert [line for line in then if not any(holds(other, line) for other in now)] == []

    found = memory.recall("My parcel has not arrived", user="u1")
    assert found.episodes[0].conversation_id.startswith("parcel-")
    assert [warning.conversation_id for warning in found.warnings] == ["refused"]
    assert [lesson.basis for lesson in found.lessons] == ["succeeded in 3 of 4 similar cases"]
    assert [preference.value for preference in found.preferences] == ["brief"]
    refund = memory.recall("refund my order", scope="café.example", user="u1", tags=["vip"])
    assert "unlock_and_refund(order=4417)" in refund.as_prompt()
    assert "[EMAIL_1]" in refund.as_prompt()
    assert memory.count(scope=None, state="active") - memory.count(scope="live", state="active") == 7
    assert len(memory.store.search(("episodes",), limit=50)) == memory.count(scope=None, state="active")

    assert memory.extract(PASSWORD, conversation_id="forgotten").status == "skipped"
    assert memory.extract(PASSWORD, conversation_id="retired").status == "unchanged"
    assert memory.retry() == 1
    memory.drain()
    assert {memory.conversation(name).status for name in ("failed", "pending")} == {"stored"}


@pytest.mark.parametrize("version", RELEASED)
def test_a_released_folder_opens_whole(version, make, tmp_path):
    shutil.copytree(FOLDER / version, tmp_path / "db")
    assert_whole(make("verbatim"), FOLDER / version, tmp_path)


@pytest.mark.parametrize("version", RELEASED)
def test_a_released_export_imports_whole(version, db, make, tmp_path):
    memory = make("verbatim", db=db)
    assert memory.import_from(FOLDER / version / "export.jsonl").problems == []
    assert_whole(memory, FOLDER / version, tmp_path)


@pytest.mark.parametrize("version", RELEASED)
def test_a_released_postgres_db_opens_whole(version, postgres_url, make, tmp_path):
    copy_to_postgres(shutil.copytree(FOLDER / version, tmp_path / "copy"), postgres_url)
    assert_whole(make("verbatim", db=postgres_url), FOLDER / version, tmp_path)


def test_the_first_releases_db_says_what_reprocess_would_improve(make, tmp_path):
    shutil.copytree(FOLDER / "0003", tmp_path / "db")
    memory = make("verbatim")
    assert memory.status().improvable == 7  # Its eight stored conversations, less the task.

    memory.reprocess(scope=None)
    assert memory.status().improvable == 0


def test_the_next_releases_db_has_every_kind_of_record_and_opens_whole(make, tmp_path):
    write_release(tmp_path / "released")
    kinds = {line["type"] for line in exported_records(tmp_path / "released/export.jsonl")}
    assert kinds == {"conversation", "task", "lesson", "preference", *EXPORTED}

    shutil.copytree(tmp_path / "released", tmp_path / "db")
    assert_whole(make("verbatim"), tmp_path / "released", tmp_path)


def test_forgetting_every_scope_empties_every_table_but_those_that_name_nobody(make, tmp_path):
    shutil.copytree(FOLDER / RELEASED[-1], tmp_path / "db")
    memory = make("verbatim")
    for scope in ("default", "café.example", "live"):
        memory.forget(scope=scope)

    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite")) as db:
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'episode%'")
        left = {name for (name,) in tables.fetchall() if db.execute(f"SELECT 1 FROM {name}").fetchone()}
    kept = ("format", "settings", "tombstones", "usage", "index_removals")
    assert left <= {f"episode_{name}" for name in kept}
    assert memory.store.list_namespaces() == []


def test_a_date_in_the_future_that_a_release_stored_does_not_escape_retention(make, tmp_path):
    shutil.copytree(FOLDER / "0008", tmp_path / "db")
    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite")) as db, db:
        dates = ("2999-01-01 00:00:00.000000", "2020-01-01 00:00:00.000000")
        db.execute("UPDATE episode_conversations SET occurred_at = ?, submitted_at = ?", dates)
    memory = make("verbatim")

    memory.prune(keep_episodes=timedelta(days=365))
    assert memory.count(scope=None) == 0


def test_an_upgrade_that_meets_an_outage_is_finished_at_the_next_use(make, tmp_path, monkeypatch):
    def refuse():
        raise StorageError("The disk is full.")

    shutil.copytree(FOLDER / "0008", tmp_path / "db")
    memory = make("verbatim")
    with monkeypatch.context() as outage:
        outage.setattr(memory.components.catalog.database, "write", refuse)
        with pytest.raises(StorageError):
            memory.count()

    assert {episode.shared is None for episode in memory.list(scope=None) if episode.user} == {False}


def test_a_released_part_of_a_thread_is_still_found_with_its_thread(make, tmp_path):
    shutil.copytree(FOLDER / "0008", tmp_path / "db")
    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite")) as db, db:
        db.execute("UPDATE episode_conversations SET conversation_id = 'é~part-1' WHERE status = 'failed'")

    with make("verbatim").components.catalog.read() as transaction:
        thread = transaction.conversations.of_thread(conversation_key("default", "é"))
    assert [part.id for part in thread] == ["é~part-1"]


def test_what_a_release_left_in_a_batch_is_held_until_it_is_asked_for(db, make, tmp_path):
    folder = shutil.copytree(FOLDER / "0008", tmp_path / "db")
    with closing(sqlite3.connect(folder / "catalog.sqlite")) as old, old:
        old.execute(
            "INSERT INTO episode_enrolments (key, content_hash, recipe, enrolled_at, rounds, is_cancelled, "
            "exchanges) SELECT key, content_hash, 'earlier', submitted_at, 1, 0, '[]' "
            "FROM episode_conversations WHERE conversation_id = 'pending'"
        )
    if "://" in db:
        copy_to_postgres(folder, db)
    memory = make("verbatim", db=db)

    memory.drain()
    assert (memory.status().capped, memory.status().in_batches) == (1, 0)
    memory.retry(capped=True)
    memory.drain()
    assert memory.conversation("pending").status == "stored"


def test_the_current_format_has_its_db():
    assert migrations.revisions()[-1] in RELEASED


if __name__ == "__main__":
    target = FOLDER / migrations.revisions()[-1]
    target.mkdir(parents=True)
    write_release(target)
