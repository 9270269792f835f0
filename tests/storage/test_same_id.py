"""Two sources may give one id to unrelated conversations. Neither is lost unless somebody says so."""

from datetime import timedelta

import pytest

from extractor import InputError
from extractor.arguments import to_transcript
from tests.samples import PARCEL, PASSWORD, chat, tool_use, write_lines

POLICY = tool_use("read_policy", "Refunds take five days, and parcels are resent at once. " * 40)
LAMP = [
    *chat("Hello", "Hello, how can I help you today?", "My lamp flickers at night."),
    *POLICY,
    *chat("Thanks!"),
]
KETTLE = [
    *chat("Hello", "Hello, how can I help you today?", "Cancel the order for a kettle."),
    *POLICY,
    *chat("Thanks!"),
]


def export(messages, **about):
    return [{"id": 1, "messages": messages, **about}]


def opening(memory, name="1"):
    return [message.content for message in memory.transcript(name).messages][:3]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (PARCEL, PASSWORD),
        (LAMP, KETTLE),
        (LAMP, LAMP[:2]),
        (
            chat("Contact form: my order 4417 is late.", "The courier lost it, so I have sent another."),
            chat("Contact form: my order 9082 is late.", "It waits at the depot until Friday at noon."),
        ),
        (
            chat("荷物がまだ届きません。", "再送しました。"),
            chat("パスワードを忘れました。", "再設定しました。"),
        ),
    ],
    ids=["other words", "one greeting and policy", "only its greeting", "one form", "Japanese"],
)
def test_an_unrelated_conversation_is_refused_and_nothing_is_lost(make, first, second):
    memory = make()
    memory.extract_many(export(first))
    before = opening(memory), memory.list()
    reports = []

    assert memory.extract_many(export(second), dry_run=True).failed == 1
    assert memory.extract_many(export(second), on_report=lambda report, _: reports.append(report)).failed == 1
    assert "keep_both" in reports[0].reason
    assert (opening(memory), memory.list()) == before


@pytest.mark.parametrize(
    "version",
    [
        LAMP + chat("And my kettle leaks, which is a much longer story than that of the lamp.", "Sent."),
        [*LAMP[:2], *chat("My desk lamp flickers at night."), *LAMP[3:]],
        [LAMP[0], {"role": "assistant", "content": "Good morning."}, *LAMP[2:]],
    ],
    ids=["grown", "question edited", "answer regenerated"],
)
def test_a_version_of_the_same_conversation_replaces_it(make, version):
    memory = make()
    memory.extract_many(export(LAMP))
    found = memory.components.acceptor.would_replace(to_transcript(version, {"conversation_id": "1"}))

    assert not found.is_unrelated
    assert memory.extract_many(export(version)).stored == 1
    assert opening(memory) == [message["content"] for message in version[:3]]


def test_what_is_left_of_a_pruned_conversation_still_tells(make):
    memory = make()
    memory.extract_many(export(PARCEL))
    memory.prune(keep_transcripts=timedelta())

    assert memory.extract_many(export(PASSWORD)).failed == 1
    assert memory.extract_many(export(PARCEL + chat("One more thing.", "Done."))).stored == 1


@pytest.mark.parametrize("users", [(None, None), ("ann", "bo")])
def test_both_can_be_kept_and_a_second_run_finds_each(memory, users):
    first, second = export(PARCEL, user=users[0]), export(PASSWORD, user=users[1])
    memory.extract_many(first)
    ask = memory.components.acceptor.would_replace
    incoming = to_transcript(PASSWORD, {"conversation_id": "1", "user": users[1]})
    assert ask(incoming).is_unrelated

    assert memory.extract_many(second, same_id="keep_both").stored == 1

    assert {(e.conversation_id, e.user) for e in memory.list()} == {("1", users[0]), ("1~2", users[1])}
    assert memory.extract_many(second + first).unchanged == 2
    assert ask(incoming) is None


def test_one_that_replaces_on_request_takes_over_nothing(make, caplog):
    memory = make()
    memory.extract_many(export(PARCEL))
    memory.set_outcome("1", "failure")

    assert memory.extract_many(export(PASSWORD), same_id="replace").stored == 1
    assert memory.conversation("1").outcome is None
    assert "unrelated" not in caplog.text


def test_a_single_call_that_names_an_id_replaces_and_says_so(make, caplog):
    memory = make()
    memory.submit(PARCEL, conversation_id="1")
    with pytest.raises(InputError, match="unrelated"):
        memory.submit(PASSWORD, conversation_id="1", same_id="refuse")
    with pytest.raises(InputError, match="same_id must be one of"):
        memory.submit(PASSWORD, conversation_id="1", same_id="both")

    memory.submit(PASSWORD, conversation_id="1")
    assert "has replaced an unrelated one" in caplog.text


@pytest.mark.parametrize("command", [("extract", "--model", "verbatim"), ("submit",)], ids=lambda c: c[0])
def test_the_commands_refuse_by_default(episodes, tmp_path, command):
    episodes(*command, write_lines(tmp_path / "march.jsonl", export(PARCEL)))
    april = write_lines(tmp_path / "april.jsonl", export(PASSWORD))

    refused = episodes(*command, april)
    assert refused.code == 1
    assert "--same-id keep_both" in refused.err
    assert episodes(*command, april, "--same-id", "keep_both").code == 0


def test_a_bots_fixed_replies_do_not_make_two_conversations_one(make):
    def call(request):
        welcome = "Welcome. I am the shop's assistant, and can help you with orders, returns and your bills."
        return chat("", welcome, request, "I have opened a case, and a colleague will write to you today.")[
            1:
        ]

    memory = make("verbatim")
    memory.extract_many(export(call("The kettle leaks.")))
    assert memory.extract_many(export(call("Stop the newsletter."))).failed == 1


def test_a_run_in_which_only_the_agent_speaks_may_grow(make):
    run = [
        {"role": "assistant", "content": text} for text in ("I will rotate the keys.", "They are rotated.")
    ]
    memory = make("verbatim")
    memory.extract_many(export(run[:1]))
    assert memory.extract_many(export(run)).failed == 0
    assert len(memory.transcript("1").messages) == 2
