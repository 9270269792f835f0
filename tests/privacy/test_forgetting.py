from datetime import UTC, datetime, timedelta

import pytest

from extractor import ConversationTracker, InputError
from extractor.pipeline.commit.eraser import selection
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, chat, on_disk, records, written


def test_forgetting_leaves_no_bytes_even_in_a_busy_db(make, tmp_path):
    memory = make("verbatim")
    secrets = [
        {"id": f"s{n}", "user": "u2", "messages": chat(f"My xylophone {n} broke.", "I have sent one.")}
        for n in range(30)
    ]
    memory.extract_many(record for pair in zip(records(30), secrets, strict=True) for record in pair)
    assert memory.recall("my xylophone broke")
    assert on_disk(tmp_path, "xylophone")

    assert memory.forget(user="u2").episodes == 30
    assert not on_disk(tmp_path, "xylophon")
    assert memory.count() == 30


@pytest.mark.parametrize(
    ("what", "left"),
    [
        ({"conversation_id": "c1"}, {"a/c1", "default/c2"}),
        ({"conversation_id": "c1", "scope": "a"}, {"default/c1", "default/c2"}),
        ({"user": "u1"}, {"default/c2"}),
        ({"user": "u1", "scope": "a"}, {"default/c1", "default/c2"}),
        ({"scope": "default"}, {"a/c1"}),
    ],
)
def test_what_is_forgotten_stays_out_of_the_next_import(memory, what, left):
    logs = [
        {"id": name, "scope": scope, "user": user, "messages": PARCEL}
        for scope, name, user in [("default", "c1", "u1"), ("a", "c1", "u1"), ("default", "c2", "u2")]
    ]
    memory.extract_many(logs)
    memory.forget(**what)

    assert memory.extract_many(logs).skipped == 3 - len(left)
    assert {f"{e.scope}/{e.conversation_id}" for e in memory.list(scope=None)} == left
    assert len(memory.store.search(("episodes",))) == len(left)
    assert memory.extract_many(logs, restore_forgotten=True).stored == 3 - len(left)


def test_a_forgotten_user_can_come_back_but_their_older_logs_cannot(make):
    memory = make()
    memory.forget(user="u1")
    assert memory.extract(PARCEL, user="u1", ended_at=datetime(2021, 1, 1, tzinfo=UTC)).status == "skipped"
    assert memory.extract(PASSWORD, user="u1").status == "stored"


def test_forgetting_needs_to_be_told_what(make):
    with pytest.raises(InputError, match="what to forget"):
        make().forget()


def test_forgetting_during_extraction_wins(db, make, tmp_path):
    def forget_meanwhile(_):
        memory.forget(user="u1")
        return written()

    memory = make(ScriptedModel(forget_meanwhile), db=db)
    assert memory.extract(PARCEL, user="u1").status == "skipped"
    assert memory.count() == 0
    assert not on_disk(tmp_path, "parcel")


def test_retention_drops_old_transcripts_and_then_old_episodes(memory):
    for name, age in (("old", 400), ("middle", 100), ("new", 1)):
        memory.extract(PARCEL, conversation_id=name, ended_at=datetime.now(UTC) - timedelta(age))

    removed = memory.prune(keep_transcripts=timedelta(30), keep_episodes=timedelta(365))
    assert (removed.conversations, removed.transcripts, removed.episodes) == (1, 2, 1)
    assert memory.transcript("middle") is None
    assert memory.transcript("new").messages
    assert memory.reprocess(force=True).stored == 1
    assert memory.count() == 2


@pytest.mark.parametrize(
    "ended_at", [None, datetime(2021, 1, 1, tzinfo=UTC), datetime(2999, 1, 1, tzinfo=UTC)]
)
def test_what_was_pruned_stays_out_but_its_customer_is_recorded_again(memory, tmp_path, ended_at):
    about = {"conversation_id": "c1", "user": "ann"}
    (episode,) = memory.extract(PARCEL, ended_at=ended_at, **about).episodes
    memory.feedback(episode.id, True, conversation_id="never stored")
    memory.export_to(tmp_path / "old.jsonl")
    assert episode.occurred_at <= datetime.now(UTC)
    assert memory.prune(keep_episodes=timedelta()).conversations == 1

    assert "retention" in memory.extract(PARCEL, ended_at=ended_at, **about).reason
    assert memory.import_from(tmp_path / "old.jsonl").added == 0
    assert memory.submit(PASSWORD, append=True, **about).status == "pending"


def test_retention_goes_by_when_a_task_ended_and_not_when_it_began(make):
    memory = make()
    task = memory.task("Migrate the shop")
    cutoff = datetime.now(UTC)
    task.finish("Migrated")

    assert memory.components.eraser.prune(cutoff, cutoff).transcripts == 0
    assert memory.count() == 1


def test_retention_reaches_what_was_shown_in_a_conversation_that_was_never_stored(make, tmp_path):
    memory = make()
    memory.extract(PARCEL)
    memory.recall("My parcel is late", conversation_id="visit-7", user="zelda")
    assert on_disk(tmp_path, "zelda")
    cutoff = datetime.now(UTC)
    memory.extract(PARCEL[:2], conversation_id=memory.list()[0].conversation_id)

    memory.prune(keep_episodes=datetime.now(UTC) - cutoff + timedelta(seconds=60))
    assert on_disk(tmp_path, "zelda")
    memory.components.eraser.prune(None, cutoff)
    assert memory.count() == 1
    assert not on_disk(tmp_path, "zelda")


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("is_bo_there_first", [False, True])
def test_forgetting_one_user_of_a_thread_silences_no_other(
    make, tmp_path, caplog, has_ids, is_bo_there_first
):
    memory = make()
    history = []

    def turn(user, text):
        for message in chat(text, "Noted."):
            history.append(message | {"id": f"m{len(history)}"} if has_ids else message)
        with ConversationTracker(memory, worker=False, timeout=60) as tracker:
            tracker.after_turn(history, conversation_id="room", user=user)

    turn("ann", "My accordion is late.")
    if is_bo_there_first:
        turn("bo", "Good morning.")
    memory.forget(user="ann")
    turn("ann", "Where is my accordion?")
    assert "conversation room was not recorded. It was forgotten" in caplog.text
    turn("bo", "My trombone is dented.")
    turn("bo", "And my tuba.")

    assert on_disk(tmp_path, "trombone")
    assert on_disk(tmp_path, "tuba")
    assert not on_disk(tmp_path, "accordion")


def test_a_preview_names_the_lessons_that_forget_then_erases(db, make):
    writer = make(ScriptedModel(written(takeaway="Resend a parcel that is lost.")), db=db)
    for number in range(4):
        writer.extract(PARCEL, conversation_id=f"c{number}", user=f"u{number}")
    text = {"applies_when": "A parcel is late", "do": "Send a replacement", "avoid": "Refusing to look"}
    memory = make(ScriptedModel(text), db=db)
    lesson = memory.lessons.verify(memory.lessons.consolidate().written[0].id)
    preview = memory.components.eraser.preview

    assert preview(selection(conversation_id="c0")).lessons == []
    memory.forget(conversation_id="c0")
    [kept] = memory.lessons.list()
    found = preview(selection(user="u1"))

    assert (found.conversations, found.episodes) == (1, 1)
    assert [each.id for each in found.lessons] == [lesson.id]
    assert preview(selection(scope="default")).lessons == found.lessons
    assert (memory.count(), memory.lessons.list()) == (3, [kept])
    memory.forget(user="u1")
    assert memory.lessons.list() == []
