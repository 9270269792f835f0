"""The messages of agent SDKs, trajectories, voice calls and message trees."""

import json

import pytest

from extractor.readers.messages import decode_messages
from tests.readers.support import (
    ANSWER,
    ASK,
    SAMPLES,
    calls,
    read_all,
    read_one,
    results,
    roles,
    turns,
    typed,
)

USED = {"toolCallId": "k", "input": {"order": 12}}
OLD_USED = {
    "toolCallId": "k",
    "toolName": "refund",
    "args": {"order": 12},
    "state": "result",
    "result": "paid",
}


def sample(name):
    return json.loads((SAMPLES / name).read_text("utf-8"))


@pytest.mark.parametrize(
    ("fields", "result"),
    [
        ({"parts": [{"type": "tool-refund", **USED, "output": "paid"}]}, ("paid", False)),
        (
            {"parts": [{"type": "dynamic-tool", "toolName": "refund", **USED, "output": "paid"}]},
            ("paid", False),
        ),
        (
            {"parts": [{"type": "tool-refund", **USED, "state": "output-error", "errorText": "No"}]},
            ("No", True),
        ),
        ({"parts": [{"type": "tool-refund", **USED, "state": "output-denied"}]}, ("output-denied", True)),
        (
            {"content": "Done", "parts": [{"type": "tool-invocation", "toolInvocation": OLD_USED}, "Done"]},
            ("paid", False),
        ),
        ({"content": "Done", "toolInvocations": [OLD_USED]}, ("paid", False)),
    ],
)
def test_a_tool_part_of_the_vercel_ai_sdk_is_a_call_and_its_result(save, fields, result):
    conversation = read_one(save([ASK, {"role": "assistant", **fields}]))
    assert calls(conversation) == [("refund", {"order": 12})]
    assert results(conversation) == [result]


@pytest.mark.parametrize(
    "failure",
    [
        {
            "role": "tool",
            "content": [{"type": "tool-result", "output": {"type": "error-text", "value": "No"}}],
        },
        {"role": "tool", "content": [{"type": "tool-error", "toolName": "refund", "error": "No"}]},
        {"type": "function_call_output", "output": "An error occurred while running the tool. Error: No"},
        {"role": "tool", "content": "An error occurred while running the tool. Error: No"},
        {"role": "tool_call_result", "successful": False, "content": "No"},
    ],
)
def test_a_failure_is_marked_however_its_sdk_writes_it(failure):
    (result,) = decode_messages([failure])
    assert result.is_error
    assert result.content.endswith("No")


def test_a_call_listed_twice_counts_once_but_a_retry_with_the_same_id_counts_again(save):
    call = {"role": "assistant", "tool_calls": [{"id": "call_0", "name": "track"}]}
    result = {"role": "tool", "tool_call_id": "call_0", "content": "late"}
    assert roles(read_one(save([ASK, call, call, result]))) == ["user", "assistant", "tool"]
    assert len(calls(read_one(save([ASK, call, result, call, result])))) == 2


def tree(*rows):
    return [{"id": key, "parentId": parent, "role": role, "content": key} for key, parent, role in rows]


EDITED = tree(("a", None, "user"), ("b", "a", "ai"), ("c", "b", "user"), ("d", "b", "user"), ("e", "d", "ai"))
RETRIED = tree(("a", None, "user"), *((key, "a", "ai") for key in "bcdefg"))
NESTED = {**ASK, "content": "a", "children": [{**ANSWER, "content": "b"}, {**ANSWER, "content": "c"}]}


@pytest.mark.parametrize(
    ("record", "kept"),
    [
        ({"messages": EDITED}, "abde"),
        ({"messages": EDITED, "currentId": "c"}, "abc"),
        (tree(("a", None, "user"), ("b", "a", "ai"), ("c", None, "user"), ("d", "c", "ai")), "cd"),
        ({"messagesTree": [NESTED]}, "ac"),
        (
            tree(
                ("a", None, "ai"), ("b", "a", "tool"), ("c", "a", "tool"), ("d", "c", "ai"), ("e", "c", "ai")
            ),
            "abce",
        ),
        (tree(("a", None, "user"), ("b", "a", "ai"), ("c", "a", "user"), ("d", "a", "ai")), "abcd"),
        (tree(("a", None, "user"), ("b", None, "ai"), ("c", None, "user")), "abc"),
        ([*RETRIED[:3], *tree(("x", "a", "user")), *RETRIED[3:]], "ag"),
        ([*RETRIED, *tree(("x", "lost", "ai"))], "ag"),
    ],
    ids=[
        "edit",
        "stated leaf",
        "edited opening",
        "nested",
        "parallel results",
        "forum thread",
        "no links",
        "a stray reply",
        "a lost link",
    ],
)
def test_only_the_last_branch_of_a_tree_is_read(save, record, kept):
    path = save(record if isinstance(record, dict) else {"messages": record})
    assert "".join(text for _, text in turns(read_all(path)[0][0])) == kept


@pytest.mark.parametrize(("agent", "kept"), [("assistant", "ac"), ("agent", "abc")])
def test_two_replies_in_a_table_are_a_retry_only_if_a_model_gave_them(save, agent, kept):
    rows = tree(("a", None, "user"), ("b", "a", agent), ("c", "a", agent))
    assert "".join(text for _, text in turns(read_one(save(rows)))) == kept


def test_swe_agents_demonstration_is_left_out_and_its_commands_are_calls(save):
    history = [
        {"role": "user", "content": "An example.", "is_demo": True},
        {"role": "user", "content": "Fix the parser."},
        {"role": "assistant", "content": "First, test.\n```\nmake test\n```", "action": "make test\n"},
        {"role": "user", "content": "2 failed"},
    ]
    steps = [{"action": "make test", "observation": "2 failed", "messages": history}]
    conversation = read_one(save({"trajectory": steps, "history": history}))
    assert turns(conversation) == [
        ("user", "Fix the parser."),
        ("assistant", "First, test."),
        ("tool", "2 failed"),
    ]
    assert calls(conversation) == [("bash", {"command": "make test"})]


@pytest.mark.parametrize(
    "wrap", [list, lambda said: {"trajectory_format": "mini-swe-agent-1", "messages": said}]
)
def test_mini_swe_agents_shell_output_is_a_result_and_its_complaints_are_notes(save, wrap):
    said = [
        {"role": "user", "content": "Fix the parser."},
        {"role": "assistant", "content": "```bash\nmake\n```"},
        {"role": "user", "content": "<returncode>2</returncode>\n<output>no rule</output>"},
        {"role": "assistant", "content": "```bash\nls\n```\n```bash\npwd\n```"},
        {"role": "user", "content": "Give exactly one command."},
        {"role": "assistant", "content": "Listing.", "extra": {"actions": [{"command": "ls"}]}},
        {"role": "user", "content": "a.py", "extra": {"returncode": 0}},
        {"role": "user", "content": "Also the docs.", "extra": {"interrupt_type": "UserNewTask"}},
        {"role": "exit", "content": "diff"},
    ]
    conversation = read_one(save(wrap(said)))
    assert typed(conversation) == ["Fix the parser.", "Also the docs."]
    assert [arguments["command"] for _, arguments in calls(conversation)] == ["make", "ls"]
    assert [is_error for _, is_error in results(conversation)] == [True, False]


def test_a_person_who_answers_a_suggested_command_is_still_the_user(save):
    said = [ASK, {"role": "assistant", "content": "Run:\n```bash\nls\n```"}, ("user", "It says a.py")]
    assert roles(read_one(save({"messages": said}))) == ["user", "assistant", "user"]


def test_an_adk_session_keeps_its_user_and_failures_and_forgets_what_was_rewound(save):
    session = sample("adk.json")
    session["events"][2]["content"]["parts"][0]["functionResponse"]["response"] = {"error": "No such parcel"}
    session["events"] += [
        {"author": "user", "invocationId": "i2", "actions": {"rewindBeforeInvocationId": "i1"}},
        {"author": "shop", "invocationId": "i3", "actions": {"stateDelta": {"text": "kept as state"}}},
    ]
    conversation = read_one(save(session))
    assert conversation.user == "ines"
    assert results(conversation) == [("No such parcel", True)]
    assert len(typed(conversation)) == 1


def test_a_bare_list_of_adk_events_is_a_conversation(save):
    events = [event for event in sample("adk.json")["events"] if not event.get("partial")]
    assert roles(read_one(save(events))) == ["user", "assistant", "tool", "assistant", "user", "assistant"]


def test_a_vapi_call_from_the_api_reads_like_its_webhook(save):
    report = sample("vapi.json")["message"]
    call = {**report["call"], "messages": report["artifact"]["messages"]}
    assert read_one(save([call])) == read_one(SAMPLES / "vapi.json")
    assert read_one(save(call)).user == "ines"


@pytest.mark.parametrize(
    ("inner", "result"),
    [({"result": {"late": True}}, ('{"late":true}', False)), ({"error": "No parcel"}, ("No parcel", True))],
)
def test_a_result_inside_its_call_comes_before_the_reply(inner, result):
    messages = decode_messages([{**ANSWER, "tool_calls": [{"name": "track", **inner}]}])
    assert [(m.role, m.content, m.is_error) for m in messages] == [
        ("assistant", "", False),
        ("tool", *result),
        ("assistant", "On its way.", False),
    ]


def test_a_result_both_inside_and_after_its_call_counts_once(save):
    call = {"role": "assistant", "tool_calls": [{"id": "k", "name": "track", "result": "late"}]}
    said = [ASK, call, {"role": "tool", "tool_call_id": "k", "content": "late"}, ANSWER]
    assert results(read_one(save(said))) == [("late", False)]


@pytest.mark.parametrize(
    "text",
    [
        "Model call limits exceeded: run limit (3/3)",
        "Model call failed after 3 attempts with TimeoutError: no answer",
        "'track' tool call limit reached: run limit exceeded (3/2 calls).",
        "Sorry, need more steps to process this request.",
    ],
)
def test_langchains_notice_of_a_failed_or_capped_run_is_not_the_agents_reply(text):
    notices = decode_messages([{"type": "ai", "content": text}, {"role": "assistant", "content": text}])
    assert [notice.role for notice in notices] == ["system", "system"]
    assert decode_messages([{"role": "user", "content": text}])[0].role == "user"


def test_opencode_keeps_failures_and_forgets_what_was_undone(save):
    export = sample("opencode.json")
    export["info"]["revert"] = {"messageID": "m4"}
    export["messages"][0]["parts"].append({"type": "text", "text": "The file says so.", "synthetic": True})
    export["messages"][1]["parts"][2]["state"] = {"status": "error", "input": {}, "error": "No parcel"}
    conversation = read_one(save(export))
    assert roles(conversation) == ["system", "user", "assistant", "tool", "assistant"]
    assert results(conversation) == [("No parcel", True)]


def test_a_record_without_times_in_its_messages_ends_at_its_date(save):
    assert read_one(save({"date": "25/03/2021", "messages": [ASK, ANSWER]})).ended_at.day == 25
