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
from extractor.records.conversation import part_id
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


@pytest.mark.parametrize("is_same_process", [True, False])
@pytest.mark.parametrize(
    ("last", "new"),
    [
        ("+44 20 7946 0958", "Also cancel order 5512."),
        ("+44 20 7946 0958", "+44 20 7946 0111"),
        ("Write to kim@example.com", "Write to lee@example.com"),
        ("Dana Whitfield", "Cancel my order"),
    ],
)
def test_a_new_message_is_not_taken_for_the_value_behind_a_placeholder(make, last, new, is_same_process):
    memory = make()
    append(memory, [*exchange(1), {"role": "user", "content": last}])
    before = said(memory)
    append(memory if is_same_process else make(), chat(new, "Done."))
    assert len(said(memory)) == len(before) + 2


def run_of_tests(result, call_id, ids):
    call, answer = tool_use("bash", result, call_id=call_id, command="pytest")
    if call_id is None:
        call = {"role": "assistant", "tool_calls": [{"name": "bash", "args": {"command": "pytest"}}]}
        answer = {"role": "tool", "content": result}
    request, reply = chat("Run the tests.", "I ran them.")
    return [message | {"id": next(ids, None)} for message in (request, call, answer, reply)]


@pytest.mark.parametrize("window", [0, 4, 100])
@pytest.mark.parametrize("message_ids", ["none", "new"])
@pytest.mark.parametrize("call_ids", ["none", "the same", "new"])
def test_a_request_that_is_repeated_with_a_new_result_is_kept(make, message_ids, call_ids, window):
    memory = make()
    ids = (f"m{n}" for n in itertools.count()) if message_ids == "new" else iter(())
    history = []
    for number in range(4):
        call_id = {"none": None, "the same": "call_0", "new": f"call_{number}"}[call_ids]
        turn = run_of_tests(f"{number} failed", call_id, ids)
        append(memory, (history[-window:] if window else []) + turn)
        history += turn
    assert said(memory) == [message.get("content") or "" for message in history]


def run_of(*results, reply="I ran them."):
    call = {"role": "assistant", "tool_calls": [{"name": "bash", "args": {"command": "pytest"}}]}
    steps = [message for result in results for message in (call, {"role": "tool", "content": result})]
    request, answer = chat("Run the tests.", reply)
    return [request, *steps, answer]


@pytest.mark.parametrize(
    "turns",
    [
        [run_of("1 failed"), PARCEL[:2], run_of("5 passed", reply="They pass.")],
        [PARCEL[:2], run_of("ok"), PASSWORD[:2], run_of("ok", "2 failed", reply="Two fail.")],
        [PARCEL[:2], run_of("ok"), PASSWORD[:2], run_of("ok")],
        [run_of(*"abcdefghi"), run_of(*"jklmnopqrs")],
        [run_of("ok"), run_of()],
    ],
    ids=["as the first began", "as a later one began", "as an old one went", "as the last ended", "no calls"],
)
def test_a_new_turn_that_is_partly_like_an_earlier_one_is_kept_whole_without_ids(make, turns):
    memory = make()
    for turn in turns:
        append(memory, turn)
    assert said(memory) == [message.get("content", "") for turn in turns for message in turn]


def test_the_same_words_under_new_ids_are_new_and_under_the_same_ids_are_not(make):
    memory = make()
    for first in (1, 3, 3):
        append(memory, [m | {"id": f"m{n}"} for n, m in enumerate(chat("Go on.", "Done."), first)])
    assert said(memory) == ["Go on.", "Done."] * 2


def test_a_client_that_numbers_each_request_from_one_loses_nothing(make):
    memory = make()
    for number in (1, 2, 2):
        append(
            memory, [m | {"id": str(n)} for n, m in enumerate(chat(f"Question {number}", f"Answer {number}"))]
        )
    assert said(memory) == ["Question 1", "Answer 1", "Question 2", "Answer 2"]


@pytest.mark.parametrize("is_one_turn", [False, True])
def test_cleared_results_add_nothing_and_cost_a_few_comparisons_each(make, monkeypatch, is_one_turn):
    memory = make()
    history = chat("Mend it.")
    for number in range(300):
        history += exchange(number)[1:3] if is_one_turn else exchange(number)
    append(memory, history)
    compared = []
    compare = MessageMatcher.has_same_words
    monkeypatch.setattr(MessageMatcher, "has_same_words", lambda *a: compared.append(1) or compare(*a))

    cleared = [m | {"content": "[cleared]"} if m["role"] == "tool" else m for m in history]
    append(memory, cleared)
    append(memory, cleared + chat("Thanks.", "Bye."))

    assert len(said(memory)) == len(history) + 2
    assert len(compared) < 50 * len(history)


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


def test_a_masked_value_stays_masked_when_another_process_appends_only_the_new_turn(db, make, tmp_path):
    make(db=db).extract(chat("My password is Tr0ub4dor&3x.", "Noted.") + exchange(1), conversation_id="c1")
    memory = make(db=db)
    append(memory, chat("Tell Dana that Tr0ub4dor&3x failed, at k1@example.com.", "Done."))

    assert said(memory)[-2] == "Tell [NAME_1] that [KEY_1] failed, at [EMAIL_1]."
    memory.export_to(tmp_path / "export.jsonl")
    with memory.components.catalog.read() as transaction:
        (saved,) = transaction.transcripts.fingerprints(memory.conversation("c1").key).values()
    assert "dana" not in str(saved).lower()
    assert not any(mark in (tmp_path / "export.jsonl").read_text() for mark in saved["spellings"])

    memory.drain()
    memory.prune(keep_transcripts=timedelta())
    with memory.components.catalog.read() as transaction:
        assert transaction.transcripts.fingerprints(memory.conversation("c1").key) == {}


def test_under_another_key_the_fingerprints_say_nothing_and_a_resent_history_serves(
    make, monkeypatch, caplog
):
    append(make(), exchange(1))
    monkeypatch.setenv("EPISODES_MASK_KEY", "another machine's")
    memory = make()
    append(memory, exchange(1) + chat("Thanks from Dana.", "Bye."))

    assert "EPISODES_MASK_KEY" in caplog.text
    assert said(memory)[4:] == ["Thanks from [NAME_1].", "Bye."]

    monkeypatch.setenv("EPISODES_MASK_KEY", "test")
    append(make(), chat("Dana again, at k1@example.com.", "Hello."))
    assert said(memory)[-2] == "[NAME_1] again, at [EMAIL_1]."


def test_by_default_the_key_is_a_private_file_outside_the_db(make, monkeypatch, tmp_path):
    monkeypatch.delenv("EPISODES_MASK_KEY", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    append(make(), exchange(1))
    append(make(), chat("Thanks from Dana.", "Bye."))

    assert said(make())[-2] == "Thanks from [NAME_1]."
    (key,) = (tmp_path / "cache/episode-extractor").iterdir()
    assert key.stat().st_mode & 0o777 == 0o600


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


def test_a_visitor_who_signs_in_owns_at_once_what_they_said_and_were_shown(memory):
    memory.extract(PASSWORD, user="bo")
    memory.extract(chat("I am Odile Marsh, and my parcel is late.", "I have sent one."), conversation_id="c1")
    memory.extract(
        chat("Trace Odile's parcel.", "I have traced it."), conversation_id=part_id("c1", "tracer")
    )
    memory.recall("I forgot my password", conversation_id="c1")

    append(memory, chat("It is me again."), user="ann", after=600)

    assert sorted(episode.user for episode in memory.list()) == ["ann", "ann", "bo"]
    assert "Odile" not in memory.recall("My parcel is late", user="bo").as_prompt()
    with memory.components.catalog.database.read() as connection:
        assert set(connection.exec_driver_sql('SELECT "user" FROM episode_uses').scalars()) == {"ann"}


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


@pytest.mark.parametrize("has_call", [True, False], ids=["a-call", "only-text"])
def test_a_turn_that_is_repeated_with_new_ids_is_kept_when_another_follows(make, has_call):
    def turn(name, text):
        asked, reply = chat(text, "Done.")
        messages = [asked, *(tool_use("run", "1 failed", name) if has_call else []), reply]
        return [message | {"id": f"{name}{at}"} for at, message in enumerate(messages)]

    memory = make()
    append(memory, [*turn("a", "Build it."), *turn("b", "Try again.")])
    append(memory, [*turn("c", "Try again."), *turn("d", "Now fix it.")])
    assert said(memory).count("Try again.") == 2
