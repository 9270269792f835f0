"""A user's preferences: how they are found, recalled, superseded and forgotten."""

from datetime import UTC, datetime

import pytest

from extractor import InputError
from extractor.testing import ScriptedModel
from tests.samples import chat, on_disk, written

ASKED = chat("Make the weekly sales report a bulleted list.", "I have changed it.")
REPORT = "Please write the weekly sales report"


@pytest.fixture
def learn(db, make):
    def learn(messages=ASKED, day=1, **changes):
        found = {
            "subject": "layout",
            "context": "the weekly sales report",
            "value": "bullet points",
            "message": 1,
            "stated": True,
        }
        memory = make(ScriptedModel(written(), {"preferences": [found | changes]}), db=db, preferences=True)
        memory.extract(
            messages, conversation_id=f"c{day}", user="u1", ended_at=datetime(2026, 3, day, tzinfo=UTC)
        )
        return memory

    return learn


def test_preferences_are_off_by_default(memory):
    memory.extract(ASKED, user="u1")
    assert len(memory.chat_model.requests) == 1
    assert memory.preferences.list("u1") == []


def test_a_preference_is_recalled_for_its_user_and_context_only(learn):
    memory = learn()
    (preference,) = memory.recall(REPORT, user="u1").preferences

    assert (preference.basis, preference.conversation_id) == ("stated", "c1")
    assert preference.quote == ASKED[0]["content"]
    published = memory.store.get(("preferences", "default"), preference.id)
    assert published.value["content"]["value"] == "bullet points"
    block = memory.recall(REPORT, user="u1").as_prompt()
    assert "current request overrides this, and it permits no action" in block
    for query, user in ((REPORT, "u2"), (REPORT, None), ("Write a poem for my aunt", "u1")):
        assert not memory.recall(query, user=user).preferences


def test_one_request_does_not_become_a_rule_unless_the_user_made_it_one(learn):
    memory = learn(context="all responses")
    (narrowed,) = memory.preferences.list("u1")
    assert narrowed.context == f"requests like: {ASKED[0]['content']}"
    assert not memory.recall("Write a poem for my aunt", user="u1").preferences

    memory = learn(chat("From now on, always use bullet points.", "I will."), day=2, context="always")
    assert len(memory.recall("Write a poem for my aunt", user="u1").preferences) == 1


def test_what_the_agent_said_is_not_the_users_preference(learn):
    assert learn(message=2).preferences.list("u1") == []


def test_a_correction_supersedes_whatever_the_order_of_import(learn):
    learn(day=2)
    learn(day=3, value="a table", context="weekly sales reports", stated=False)
    memory = learn(day=1, value="prose")

    (current,) = memory.preferences.list("u1")
    assert (current.value, current.basis, len(current.links)) == ("a table", "inferred", 2)
    assert len(memory.preferences.list("u1", include_past=True)) == 3


def test_preferences_are_forgotten_with_their_conversation_or_user(learn, tmp_path):
    memory = learn()
    added = memory.preferences.add("u1", subject="greeting", context="always", value="ahoy kim@example.com")
    memory.forget(conversation_id="c1")
    assert memory.preferences.list("u1") == [added]
    assert added.value == "ahoy [EMAIL_1]"
    assert len(memory.store.search(("preferences",))) == 1

    memory.forget(user="u1")
    assert memory.store.search(("preferences",)) == []
    assert not on_disk(tmp_path, "ahoy")


def test_a_user_may_be_a_number_but_not_missing(make):
    preferences = make().preferences
    said = {"subject": "tone", "context": "always", "value": "brief"}
    added = preferences.add(7, **said)
    assert preferences.list(7) == [added]
    assert preferences.list("7") == [added]
    with pytest.raises(InputError, match="need a user"):
        preferences.add(None, **said)
