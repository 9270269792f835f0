"""The db's way of sharing, and the counts of how many users have each word."""

import json
import shutil

import pytest
from sqlalchemy import event, func, select

from extractor import InputError
from extractor.storage.term_owners import TermOwnerRows, term_owners
from extractor.testing import ScriptedModel
from tests.samples import ROOT, chat, tool_use, written
from tests.sharing.support import remembered, replies, seen

CHAT = chat("My gimbal shakes, says Ansel.", "Please restart the gimbal and tell Ansel that it is level.")
COMMON = "Please restart the gimbal and tell [name] that it is level."
RARE = COMMON.replace("gimbal", "[detail]")


def remember(memory, *users, scope="default"):
    records = [{"id": f"c{n}-{user}", "user": user, "messages": CHAT} for n, user in enumerate(users)]
    memory.extract_many([record | {"scope": scope, "outcome": "success"} for record in records])


def counted_rows(memory):
    with memory.components.catalog.database.read() as connection:
        return connection.scalar(select(func.count()).select_from(term_owners))


def test_a_word_but_not_a_name_is_shared_while_three_users_of_the_scope_have_it(db, make):
    memory = make("verbatim", db=db)
    remember(memory, "u1", "u1", "u1", "u2")
    remember(memory, "u4", scope="other")
    assert replies(seen(memory)) == [RARE]

    remember(memory, "u3")
    assert replies(seen(memory)) == [COMMON]

    make("verbatim", db=db).forget(user="u3")
    assert replies(seen(memory)) == [RARE]

    assert counted_rows(memory) > 0
    for user in ("u1", "u2", "u4"):
        memory.forget(user=user)
    assert counted_rows(memory) == 0


def test_a_large_scope_needs_more_users_for_a_word(make):
    memory = make("verbatim")
    remember(memory, "u1", "u2", "u3")
    (episode,) = memory.list(user="u1")
    others = [(episode.model_copy(update={"id": f"e{n}", "user": f"o{n}"}), [""]) for n in range(2000)]
    with memory.components.catalog.write() as transaction:
        transaction.rows(TermOwnerRows).add(others)
        assert 1000 < transaction.rows(TermOwnerRows).users("default", [""])[""] < 4000
    assert replies(seen(memory)) == [RARE]


def test_the_setting_holds_for_every_manager_and_never_for_the_owner(db, make):
    memory = make("verbatim", db=db)
    remember(memory, "u1")
    assert memory.sharing == "depersonalised"
    for way in ("strict", "none"):
        make(db=db).sharing = way
        assert seen(memory) is None
        assert seen(memory, viewer="u1") == memory.list()[0]
    memory.sharing = "whole"
    assert seen(memory) == memory.list()[0]
    with pytest.raises(InputError, match="depersonalised, strict, none, whole"):
        memory.sharing = "all"


def test_strict_is_the_same_copy_without_quoted_text(make):
    messages = [
        CHAT[0],
        *tool_use("level", "Error: it is locked", axis="roll"),
        *tool_use("unlock", "ok"),
        CHAT[1],
    ]
    answer = {"takeaway": "Unlock the gimbal before levelling it for Ansel.", "personal": ["Ansel"]}
    memory = remembered(make, messages, answer)
    memory.sharing = "strict"
    copy = seen(memory)
    assert copy.takeaway == "Unlock the gimbal before levelling it for [name]."
    assert [(step.tool, step.arguments, step.error) for step in copy.steps] == [
        ("level", {"axis": "…"}, "…"),
        ("unlock", {}, None),
    ]


def test_strict_shows_the_prose_of_other_models_only_once_a_person_has_approved_it(make):
    model = ScriptedModel(written(observation="A widower's gimbal shook."))
    (episode,) = make(model).extract(CHAT, user="u1").episodes
    by_an_old_prompt = episode.model_copy(update={"shared": None, "user_turns": []})
    memory = make()
    memory.sharing = "strict"
    show = memory.components.sharer.show
    assert show("u2", [by_an_old_prompt], said=["A widower's gimbal shook."]).episodes == [None]
    approved = by_an_old_prompt.model_copy(update={"approved": True})
    assert "shook" in show("u2", [approved], said=["A widower's gimbal shook."]).episodes[0].situation


@pytest.mark.parametrize(("release", "way"), [("0003", "strict"), ("0008", "depersonalised")])
def test_a_released_db_gets_its_copies_without_a_model(make, tmp_path, release, way):
    shutil.copytree(ROOT / "fixtures/dbs" / release, tmp_path / "old")
    memory = make(db=tmp_path / "old")
    assert memory.sharing == way
    owned = [episode for episode in memory.list(scope=None) if episode.user]
    assert owned
    assert all(episode.shared.texts for episode in owned)
    held = [episode for episode in memory.list(scope=None) if episode.state != "active"]
    assert held
    assert all(episode.hold for episode in held)
    assert counted_rows(memory) > 0
    assert memory.chat_model.requests == []


def test_the_setting_the_masks_and_the_counts_follow_an_export(make, tmp_path):
    memory = remembered(make, CHAT, {"result": "It is level for the vicar now.", "personal": ["vicar"]})
    remember(make("verbatim"), "u2", "u3")
    memory.sharing = "none"
    memory.export_to(tmp_path / "all.jsonl")
    moved = make("verbatim", db=tmp_path / "moved")
    moved.import_from(tmp_path / "all.jsonl")
    assert moved.sharing == "none"

    moved.sharing = "depersonalised"
    assert seen(moved).content["result"] == "It is level for the [detail] now."
    assert replies(seen(moved)) == [COMMON]


def test_an_episode_whose_origins_are_unknown_shows_only_what_the_viewer_has_said(make):
    memory = make("verbatim")
    fields = {
        "observation": "A widow lost her card.",
        "thoughts": "-",
        "action": "I froze the card.",
        "result": "-",
    }
    memory.add_episode(fields, user="u1")
    copy = seen(memory, said=["I lost my card"])
    assert copy.situation == "A [detail] lost her card."
    assert "widow" not in json.dumps(copy.content)


@pytest.mark.parametrize(
    ("way", "from_a_task", "consolidated"),
    [
        ("depersonalised", "Always ask [name] first", "Use form MX-14"),
        ("strict", None, "Use form MX-14"),
        ("none", None, None),
        ("whole", "Always ask Odile first", "Use form MX-14"),
    ],
)
def test_lessons_follow_the_setting(make, way, from_a_task, consolidated):
    memory = make("verbatim")
    remember(memory, "u1")
    with memory.task("Rotate the keys", user="u1") as task:
        own = task.mistake(
            task.step("Deleted it", outcome="Odile called"), "No", lesson="Always ask Odile first"
        )
    added = memory.lessons.add("A camera shakes", do="Use form MX-14", source="Handbook")
    drawn = added.model_copy(
        update={"id": "l2", "origin": "consolidated", "supporting": [memory.list(user="u1")[0].id]}
    )
    memory.sharing = way

    shown = memory.components.sharer.show("stranger", lessons=[own, drawn, added]).lessons
    assert [lesson and lesson.do for lesson in shown] == [from_a_task, consolidated, "Use form MX-14"]
    assert memory.components.sharer.show("u1", lessons=[own, drawn]).lessons == [own, drawn]


def test_any_number_of_episodes_takes_one_statement(make):
    memory = make("verbatim")
    remember(memory, "u1", "u2", "u3", "u4")
    episodes = memory.list()
    catalog = memory.components.catalog
    statements = []
    with catalog.database.read() as connection:
        event.listen(connection.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    memory.components.sharer.show("stranger", episodes, sharing="depersonalised")
    assert len(statements) == 1
