"""However a client sends its turns, each is stored once, under its own user."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extractor import InputError, Message
from extractor.pipeline.accept.likeness import MessageMatcher, hidden_values
from extractor.pipeline.accept.reconcile import align
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, chat, tool_use, written

POLICY = {"role": "system", "content": "Be brief."}


def said(memory):
    return [message.content for message in memory.transcript("c1").messages]


def append(memory, messages, **about):
    return memory.submit(messages, conversation_id="c1", append=True, **about)


def exchange(number):
    turns = chat(f"Question {number} from k{number}@example.com", f"Answer {number}")
    lookup = tool_use("look_up", {"customer_name": "Dana Whitfield"}, call_id=f"call{number}", page=number)
    return [turns[0], *lookup, turns[1]]


def only_text(messages):
    return [message for message in messages if message["role"] != "tool" and message.get("content")]


CLIENTS = {
    "the new turn": lambda old, new: new,
    "everything": lambda old, new: old + new,
    "the last turns": lambda old, new: old[-4:] + new,
    "a window that begins mid-turn": lambda old, new: old[-3:] + new,
    "a system prompt, then the last turns": lambda old, new: [POLICY, *old[-4:], *new],
    "only the text of earlier turns": lambda old, new: only_text(old) + new,
}


@pytest.mark.parametrize("has_ids", [False, True], ids=["no ids", "fresh ids each time"])
@pytest.mark.parametrize("client", CLIENTS)
def test_each_turn_is_stored_once_whichever_process_takes_it(make, client, has_ids):
    processes = [make(), make()]
    numbers = itertools.count()
    history = []
    for number in range(6):
        sent = CLIENTS[client](history, exchange(number))
        append(processes[number % 2], [m | {"id": f"m{next(numbers)}"} for m in sent] if has_ids else sent)
        history += exchange(number)

    stored = [message for message in processes[0].transcript("c1").messages if message.role != "system"]
    assert [message.role for message in stored] == [message["role"] for message in history]
    assert [m.content for m in stored if m.role == "user"] == [
        f"Question {n} from [EMAIL_{n + 1}]" for n in range(6)
    ]
    assert said(processes[0]).count("Be brief.") <= 1


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12))
def test_any_mix_of_window_lengths_gives_the_whole_history(windows):
    history = []
    stored = []
    for number, window in enumerate(windows):
        new = [Message(role="user", content=f"Question {number}"), Message(role="assistant", content="OK")]
        stored += align(
            stored, history[max(len(history) - window, 0) :] + new, MessageMatcher(True)
        ).new_messages()
        history += new
    assert stored == history


def test_what_a_user_really_says_twice_is_kept(make):
    memory = make()
    for messages in (PARCEL[:2], chat("Yes", "Anything else?"), chat("Yes", "Anything else?")):
        append(memory, messages)
    assert said(memory).count("Yes") == 2


def test_a_regenerated_answer_is_added_once(make):
    memory = make()
    first = chat("My lamp is broken.", "Which one?", "The blue one.", "I will refund it.")
    second = [*first[:3], {"role": "assistant", "content": "I will replace it."}]
    for messages in (first, second, second + chat("Good.", "Done."), first[:3]):
        append(memory, messages)
    assert said(memory)[3:] == ["I will refund it.", "I will replace it.", "Good.", "Done."]


@pytest.mark.parametrize("kind", ["fixed", "another pseudonym each time"])
def test_a_history_is_recognised_behind_the_users_own_redaction(make, kind):
    numbers = itertools.count()
    mask = "<patient>" if kind == "fixed" else lambda _: f"Patient{next(numbers)}"
    memory = make(redact=lambda text: re.sub(r"PAT-\d+", mask, text))
    history = []
    for number in range(4):
        history += chat(f"Question {number} is about PAT-7.", f"Answer {number} is for PAT-7.")
        append(memory, history)
    assert len(said(memory)) == 8


def test_a_name_that_is_labelled_later_is_masked_in_every_turn(make):
    memory = make()
    for messages in (
        chat("I am Dana Whitfield.", "One moment."),
        exchange(1),
        chat("Thanks from Dana.", "Bye."),
    ):
        append(memory, messages)
    assert said(memory)[0] == "I am [NAME_1]."
    assert said(memory)[-2] == "Thanks from [NAME_1]."
    assert "Dana" not in str(said(memory))


def test_a_value_keeps_its_placeholder_in_another_process(make):
    history = chat("I am kim@example.com or lee@example.com.", "Noted.")
    append(make(), history)
    memory = make()
    append(memory, history + chat("Use lee@example.com, not max@example.com.", "Noted again."))
    assert said(memory)[2] == "Use [EMAIL_2], not [EMAIL_3]."


@pytest.mark.parametrize(
    ("stored", "raw", "values"),
    [
        ("Mail [EMAIL_1] today", "Mail kim@example.com today", [("[EMAIL_1]", "kim@example.com")]),
        ('{"phone": "[PHONE_1]"}', '{"phone":5550123456}', [("[PHONE_1]", "5550123456")]),
        ("[EMAIL_1]", "Never mind", None),
        ("Mail [EMAIL_1] today", "Mail kim@example.com tomorrow", None),
    ],
)
def test_a_placeholder_stands_only_for_a_value_of_its_kind(stored, raw, values):
    assert hidden_values(stored, raw) == values


def test_only_new_messages_are_redacted_and_written(make):
    seen = []
    memory = make(redact=lambda text: seen.append(text) or text)
    history = [turn for number in range(200) for turn in chat(f"Question {number}", f"Answer {number}")]
    append(memory, history)
    seen.clear()

    append(memory, history + chat("One more", "Gladly"))

    assert set(seen) == {"One more", "Gladly"}
    with memory.components.catalog.database.read() as connection:
        (written_now,) = connection.exec_driver_sql("SELECT record FROM episode_appendices").scalars()
    assert "One more" in written_now
    assert "Question" not in written_now


def test_redaction_runs_outside_the_transaction_and_a_turn_that_came_meanwhile_is_kept(db, make):
    def redact(text):
        if text == "Slow" and "Quick" not in said(other):
            append(other, chat("Quick", "Quick answer"))
        return text

    other = make(db=db)
    append(other, PARCEL[:2])
    append(make(db=db, redact=redact), chat("Slow", "Slow answer"))
    assert said(other)[2:] == ["Quick", "Quick answer", "Slow", "Slow answer"]


def test_concurrent_appends_lose_nothing(memory):
    turns = [chat(f"Question {number}", f"Answer {number}") for number in range(8)]
    with ThreadPoolExecutor(len(turns)) as pool:
        list(pool.map(lambda messages: append(memory, messages), turns))
    assert sorted(said(memory)) == sorted(turn["content"] for messages in turns for turn in messages)


def test_what_was_appended_is_unchanged_when_it_is_extracted_whole(make):
    memory = make()
    append(memory, PARCEL[:2])
    append(memory, PARCEL[2:])
    memory.drain()
    assert memory.extract(PARCEL, conversation_id="c1").status == "unchanged"


def test_episodes_and_preferences_outlive_their_pruned_turns(db, make):
    brief = {"subject": "tone", "context": "parcels", "value": "brief", "message": 1, "stated": True}
    model = ScriptedModel(
        written(), {"preferences": [brief]}, written(observation="A lost password."), {"preferences": []}
    )
    memory = make(model, db=db, preferences=True)
    (old,) = memory.extract(PARCEL, conversation_id="c1", user="u1").episodes
    memory.prune(keep_transcripts=timedelta())

    append(memory, PASSWORD)
    memory.drain()

    assert memory.get(old.id) == old
    assert memory.count() == 2
    assert [preference.value for preference in memory.preferences.list("u1")] == ["brief"]


def test_pruned_turns_that_are_sent_again_are_not_learnt_twice(make):
    memory = make()
    memory.extract(PARCEL, conversation_id="c1")
    memory.prune(keep_transcripts=timedelta())

    append(memory, [*PARCEL, {"role": "assistant", "content": "You are welcome."}])
    memory.drain()

    assert [episode.last_message for episode in memory.list()] == [4]


@pytest.mark.parametrize("is_append", [True, False])
def test_a_second_user_is_refused_and_the_first_keeps_their_conversation(memory, is_append):
    memory.extract(PARCEL, conversation_id="c1", user="ann")

    with pytest.raises(InputError, match="c1 in scope default belongs to another user"):
        memory.submit(PASSWORD, conversation_id="c1", user="bo", append=is_append)
    memory.submit(PASSWORD, conversation_id="c1", append=is_append)
    memory.drain()

    assert {episode.user for episode in memory.list()} == {"ann"}
    assert memory.forget(user="ann").conversations == 1


def test_a_visitor_who_signs_in_owns_what_they_said_before(make):
    memory = make()
    memory.update(memory.extract(PARCEL, conversation_id="c1").episodes[0].id, approved=True)
    append(memory, chat("It is me again.", "Welcome back."), user="ann")
    memory.drain()
    assert {episode.user for episode in memory.list()} == {"ann"}


def as_the_first_release_stored_it(memory):
    with memory.components.catalog.write() as transaction:
        transaction.conversations.change(memory.conversation("c1").key, redaction_version=1)


def test_better_redaction_is_no_reason_to_extract_again(make):
    messages = chat("Clone git@example.org:shop.git, and mail kim@example.com.", "I have done both.")
    before = make(redact=lambda text: text.replace("git@example.org", "[EMAIL_7]"))
    before.extract(messages, conversation_id="c1")
    as_the_first_release_stored_it(before)

    assert make().extract(messages, conversation_id="c1").status == "unchanged"
    assert make().extract([messages[0], PARCEL[1]], conversation_id="c1").status == "stored"


def test_a_user_whom_the_first_release_overlooked_is_named_without_a_call(make):
    memory = make()
    memory.extract(PARCEL, conversation_id="c1")
    as_the_first_release_stored_it(memory)

    done = memory.extract_many([{"id": "c1", "user_id": "ann", "messages": PARCEL}])

    assert done.unchanged == 1
    assert done.calls == 0
    assert [episode.user for episode in memory.list()] == ["ann"]
    assert memory.forget(user="ann").episodes == 1
