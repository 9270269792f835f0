from datetime import UTC, datetime, timedelta

import pytest

from extractor import InputError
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
