"""Whatever holds text or a call is read, is known bookkeeping, or gets a warning with its place."""

import json

import pytest

from extractor.readers import ReadProblem, read
from extractor.readers.accounting import NO_AGENT_TURN
from tests.readers.support import (
    ANSWER,
    ASK,
    SAMPLES,
    chat,
    lines,
    only_problem,
    read_all,
    read_one,
    roles,
    turns,
)


def test_a_message_of_an_unknown_role_is_kept_as_a_note_and_named_by_its_place(save):
    path = save(lines(chat(1), {"messages": [ASK, {"role": "secret", "content": "Hm."}, ANSWER]}))
    (_, conversation), (problem,) = read_all(path)
    assert turns(conversation)[1] == ("system", "Hm.")
    assert str(problem).startswith(f"{path}:2: warning: message 2: its role is unknown")
    assert "secret" not in problem.cause


@pytest.mark.parametrize("label", ["info", "error", "service"])
def test_a_notice_is_a_system_message_without_a_warning(save, label):
    assert roles(read_one(save([ASK, {"type": label, "text": "Joined."}, ANSWER]))) == [
        "user",
        "system",
        "assistant",
    ]


@pytest.mark.parametrize("notice", ["Transferred.", {"text": "Transferred."}])
def test_text_without_any_role_is_kept_as_a_note(save, notice):
    (conversation,), (problem,) = read_all(save({"messages": [ASK, notice, ANSWER]}))
    assert turns(conversation)[1] == ("system", "Transferred.")
    assert problem.is_warning


def test_speakers_with_only_names_are_guessed_with_a_warning(save):
    said = [("Inés", "Hi"), ("Lamp Shop", "Hello"), ("Ine\u0301s", "Bye")]
    path = save({"messages": [{"type": "message", "from": name, "text": text} for name, text in said]})
    (conversation,), (problem,) = read_all(path)
    assert roles(conversation) == ["user", "assistant", "user"]
    assert "--agent" in problem.cause
    assert roles(read_one(path, agents=["Inés"])) == ["assistant", "user", "assistant"]


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({**ANSWER, "toolRuns": [{"name": "track", "arguments": {"parcel": 7}}]}, "field toolRuns"),
        ({"role": "assistant", "payload": {"text": "On its way."}}, "field payload"),
        (
            {"role": "assistant", "content": [{"type": "card", "data": {"text": "Hi"}}]},
            "field content.data.text",
        ),
        ({**ANSWER, "aside": "Ask the depot to call her."}, "field aside"),
        (
            {**ANSWER, "tool_calls": [{"name": "track", "returned": {"note": "Held at the border"}}]},
            "tool_calls.returned",
        ),
        ({**ANSWER, "steps": [{"action": "track", "result": {"late": "yes"}}]}, "field steps.result"),
        ({**ANSWER, "actions": [{"tool": "refund", "params": {"order": 7}}]}, "field actions.params"),
        ({**ANSWER, "tools": [{"name": "refund", "args": {}}]}, "field tools.args"),
        ({**ANSWER, "toolName": "refund", "toolInput": {"order": 7}}, "field tool_input"),
        ({**ANSWER, "rpc": {"method": "refund", "params": [7]}}, "field rpc.params"),
        ({**ANSWER, "metadata": {"ran": [{"name": "refund", "arguments": "{}"}]}}, "field metadata.ran"),
    ],
)
def test_text_or_a_call_in_an_unknown_part_of_a_message_is_warned_of(save, message, named):
    problem = only_problem(save({"messages": [ASK, message]}))
    assert problem.is_warning
    assert problem.cause.startswith("message 2: ")
    assert named in problem.cause


def test_settings_and_counts_beside_a_message_are_not_warned_of(save):
    tools = [{"type": "function", "function": {"name": "track", "parameters": {"type": "object"}}}]
    answer = {**ANSWER, "tools": tools, "usage": {"output": 3}, "tool_call_count": 0}
    assert roles(read_one(save({"messages": [ASK, answer]}))) == ["user", "assistant"]


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("log", ["claude_code", "qwen_code", "codex", "gemini_cli", "copilot_cli"])
def test_an_unknown_line_of_a_log_is_warned_of_only_if_it_holds_text(save, log, position):
    records = list(map(json.loads, (SAMPLES / f"{log}.jsonl").read_text("utf-8").splitlines()))
    index = position % len(records)
    records[index:index] = [{"type": "whisper", "data": {"text": "secret"}}, {"type": "tick", "count": 3}]
    path = save(lines(*records))
    (conversation,), (problem,) = read_all(path)
    assert conversation == read_one(SAMPLES / f"{log}.jsonl")
    assert problem.place == f"{path}:{index + 1}"
    assert problem.cause == "a log entry of the unknown kind whisper holds text or a call, and was left out"


def test_a_message_by_an_unknown_author_in_an_export_is_kept_as_a_note(save):
    export = json.loads((SAMPLES / "chatgpt.json").read_text("utf-8"))
    export[0]["mapping"]["thank"]["message"]["author"]["role"] = "critic"
    (conversation,), (problem,) = read_all(save(export))
    assert ("system", "Thanks, that helps.") in turns(conversation)
    assert problem.is_warning


def test_conversations_without_an_agent_turn_share_one_warning_with_their_places(save):
    path = save(lines(chat(0), *({"messages": [ASK]} for _ in range(9))))
    items = list(read([path]))
    (problem,) = [item for item in items if isinstance(item, ReadProblem)]
    assert len(items) == 11
    assert str(problem) == (
        f"{path}:2: warning: {NO_AGENT_TURN} (also at {path}:3; {path}:4; {path}:5; and 5 more)"
    )


@pytest.mark.parametrize("text", ["Customer: Hi\nCustomer: Anyone?\n", "chat_id,role,text\n1,customer,Hi\n"])
def test_the_missing_agent_is_noticed_in_every_kind_of_file(save, text):
    assert NO_AGENT_TURN in list(read([save(text)]))[-1].cause


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("native.jsonl", [0]),
        ("claude_code.jsonl", [-1]),
        ("gemini_cli.jsonl", [-1]),
        ("openclaw.jsonl", [-1, "message"]),
        ("atif.json", ["steps", 0]),
        ("atif.json", []),
        ("adk.json", ["events", 0]),
        ("adk.json", []),
        ("vapi.json", ["message"]),
        ("opencode.json", ["messages", 0, "info"]),
        ("intercom.json", []),
        ("chatgpt.json", [0]),
        ("claude_ai.json", [0]),
        ("claude_ai.json", [0, "chat_messages", 0]),
        ("chatgpt.json", [0, "mapping", "thank", "message"]),
    ],
)
def test_a_field_that_no_reader_has_heard_of_is_warned_of_in_any_format(save, name, path):
    text = (SAMPLES / name).read_text("utf-8")
    holder = value = list(map(json.loads, text.splitlines())) if name.endswith("l") else json.loads(text)
    for key in path:
        holder = holder[key]
    holder["aside"] = "Ask the depot to call her."
    assert "the field " in (cause := only_problem(save(value)).cause)
    assert "aside holds text" in cause


@pytest.mark.parametrize(
    "record",
    [
        {"msgs": [ASK, ANSWER], "aside": "Ask the depot to call her."},
        {"conversations": [chat(1)], "aside": "Ask the depot to call her."},
        {"conversation": [{"human": "Hi", "assistant": "Hello", "aside": "Ask the depot to call her."}]},
    ],
)
def test_text_around_the_messages_is_warned_of_however_they_are_wrapped(save, record):
    assert "aside holds text" in only_problem(save(record)).cause


def test_a_column_of_text_that_is_not_read_is_warned_of(save):
    table = "chat_id,role,text,shop,aside\n1,user,Hi,North,\n1,agent,Hello,North,Ask the depot to call her\n"
    assert "the field aside holds text" in only_problem(save(table)).cause


def test_results_without_any_call_are_a_sign_of_a_misread(save):
    said = [ASK, {"role": "assistant", "content": "RUN track 7"}, {"role": "tool", "content": "late"}]
    assert "results but no calls" in only_problem(save(said)).cause
