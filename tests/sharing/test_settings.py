"""The db's way of sharing, and the counts of how many users have each word."""

import shutil

import pytest
from extractor.sharing.crowd import EVERYONE
from sqlalchemy import event, func, select

from extractor import InputError
from extractor.sharing import Sharer
from extractor.storage.term_owners import TermOwnerRows, term_owners
from tests.samples import ROOT
from tests.sharing.support import episode

CHAT = [("user", "My camera shakes."), ("assistant", "Please restart the gimbal.")]


def remember(memory, *users, scope="default"):
    records = [{"id": f"c{n}-{user}", "user": user, "messages": CHAT} for n, user in enumerate(users)]
    memory.extract_many([record | {"scope": scope, "outcome": "success"} for record in records])


def reply_seen(memory, viewer="stranger"):
    """The assistant's reply to u1 as the viewer sees it, or None if the episode is withheld."""
    (copy,) = memory.components.sharer.show(viewer, memory.list(user="u1")[:1]).episodes
    return copy and copy.steps[0].text


def counted_rows(memory):
    with memory.components.catalog.database.read() as connection:
        return connection.scalar(select(func.count()).select_from(term_owners))


def test_a_word_is_shared_while_three_users_of_the_scope_have_it(db, make):
    memory = make("verbatim", db=db)
    remember(memory, "u1", "u1", "u1", "u2")
    remember(memory, "u4", scope="other")
    assert reply_seen(memory) == "Please restart the [detail]."

    remember(memory, "u3")
    assert reply_seen(memory) == "Please restart the gimbal."

    make("verbatim", db=db).forget(user="u3")
    assert reply_seen(memory) == "Please restart the [detail]."

    assert counted_rows(memory) > 0
    for user in ("u1", "u2", "u4"):
        memory.forget(user=user)
    assert counted_rows(memory) == 0


def test_many_users_are_estimated_and_a_busy_user_counts_once(memory):
    many = [(episode(id=f"e{n}", user=f"u{n}"), [EVERYONE]) for n in range(2000)]
    busy = [(episode(id=f"b{n}", user="u1"), ["gimbal"]) for n in range(100)]
    with memory.components.catalog.write() as transaction:
        transaction.rows(TermOwnerRows).add([*many, *busy])
        users = transaction.rows(TermOwnerRows).users("default", [EVERYONE, "gimbal", "okapi"])
    assert 1000 < users.pop(EVERYONE) < 4000
    assert users == {"gimbal": 1}


def test_the_setting_holds_for_every_manager_and_never_for_the_owner(db, make):
    memory = make("verbatim", db=db)
    remember(memory, "u1")
    assert memory.sharing == "depersonalised"
    for way in ("strict", "none"):
        make(db=db).sharing = way
        assert reply_seen(memory) is None
        assert reply_seen(memory, viewer="u1") == "Please restart the gimbal."
    with pytest.raises(InputError, match="depersonalised, strict, none"):
        memory.sharing = "all"


def test_a_db_of_the_first_release_is_strict_until_it_is_switched(make, tmp_path):
    shutil.copytree(ROOT / "fixtures/dbs/0003", tmp_path / "old")
    memory = make(db=tmp_path / "old")
    assert memory.sharing == "strict"
    assert counted_rows(memory) == 0

    memory.sharing = "depersonalised"
    assert counted_rows(memory) > 0


def test_the_setting_and_the_counts_follow_an_export(make, tmp_path):
    memory = make("verbatim")
    remember(memory, "u1", "u2", "u3")
    memory.sharing = "none"
    memory.export_to(tmp_path / "all.jsonl")
    moved = make("verbatim", db=tmp_path / "moved")
    moved.import_from(tmp_path / "all.jsonl")
    assert moved.sharing == "none"

    moved.sharing = "depersonalised"
    assert reply_seen(moved) == "Please restart the gimbal."


@pytest.mark.parametrize(
    ("way", "from_a_task", "consolidated"),
    [
        ("depersonalised", "Ask [name] first", "Call [name] back"),
        ("strict", None, "Call Odile back"),
        ("none", None, None),
    ],
)
def test_lessons_follow_the_setting(make, way, from_a_task, consolidated):
    memory = make("verbatim")
    remember(memory, "u1")
    with memory.task("Rotate the keys", user="u1") as task:
        own = task.mistake(task.step("Deleted the old key"), "Too early", lesson="Ask Odile first")
    added = memory.lessons.add("A camera shakes", do="Call Odile back", source="Handbook")
    drawn = added.model_copy(
        update={"id": "l2", "origin": "consolidated", "supporting": [memory.list(user="u1")[0].id]}
    )
    memory.sharing = way

    seen = memory.components.sharer.show("stranger", lessons=[own, drawn, added]).lessons
    assert [lesson and lesson.do for lesson in seen] == [from_a_task, consolidated, "Call Odile back"]
    assert memory.components.sharer.show("u1", lessons=[own, drawn]).lessons == [own, drawn]


def test_any_number_of_episodes_takes_one_statement(make):
    memory = make("verbatim")
    remember(memory, "u1", "u2", "u3", "u4")
    episodes = memory.list()
    catalog = memory.components.catalog
    statements = []
    with catalog.database.read() as connection:
        event.listen(connection.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    Sharer(catalog).show("stranger", episodes, sharing="depersonalised")
    assert len(statements) == 1
