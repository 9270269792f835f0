"""Calls that an agent wrote as text."""

import pytest

from tests.readers.support import ANSWER, ASK, calls, read_one, results, roles, turns, typed

TRACKED = [("track", {"parcel": "7"})]


@pytest.mark.parametrize(
    ("written", "returned"),
    [
        ('Action: track\nAction Input: {"parcel": "7"}', "Observation: late"),
        ('Action:\n```json\n{"action": "track", "action_input": {"parcel": "7"}}\n```', "Observation: late"),
        ('Action:\n{"name": "track", "arguments": {"parcel": "7"}}', "API output: late"),
        (
            '<tool_call>{"name": "track", "arguments": {"parcel": "7"}}</tool_call>',
            "<tool_response>late</tool_response>",
        ),
        (
            "<function=track>\n<parameter=parcel>7</parameter>\n</function>",
            "EXECUTION RESULT of [track]:\nlate",
        ),
    ],
)
def test_a_written_call_counts_when_its_result_follows(save, written, returned):
    step = {"role": "assistant", "content": f"Let me look.\n{written}"}
    conversation = read_one(save([ASK, step, {"role": "user", "content": returned}, ANSWER]))
    assert turns(conversation)[1:3] == [("assistant", "Let me look."), ("tool", "late")]
    assert calls(conversation) == TRACKED
    assert calls(read_one(save([ASK, step, {"role": "user", "content": "Do that."}, ANSWER]))) == []


def test_a_persons_own_observation_stays_theirs(save):
    said = [ASK, ANSWER, {"role": "user", "content": "Observation: it is not."}]
    assert roles(read_one(save(said))) == ["user", "assistant", "user"]


TRACE = "Thought: Look it up.\nAction: track[7]\nObservation: late\nThought: Now I know.\nFinal Answer: Late."


@pytest.mark.parametrize(
    "content", [[ASK, {"role": "assistant", "content": TRACE}], f"Question: Where is it?\n{TRACE}"]
)
def test_a_whole_react_trace_is_split_into_its_steps(save, content):
    conversation = read_one(save(content))
    assert typed(conversation) == ["Where is it?"]
    assert (calls(conversation), results(conversation)) == ([("track", {"input": "7"})], [("late", False)])
    assert turns(conversation)[-1][1].endswith("Late.")


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ('{"analysis": "Build first.", "commands": [{"keystrokes": "make"}]}', {"keystrokes": "make"}),
        ("Build first.\n```bash\nmake\n```", {"command": "make"}),
    ],
)
def test_an_atif_step_that_wrote_its_command_has_a_call_and_a_result(save, message, arguments):
    step = {"source": "agent", "message": message, "observation": {"results": [{"content": "no rule"}]}}
    conversation = read_one(save({"schema_version": "ATIF-v1.6", "steps": [step]}))
    assert turns(conversation) == [("assistant", "Build first."), ("tool", "no rule")]
    assert calls(conversation)[0][1] == arguments


@pytest.mark.parametrize(
    "call",
    [
        "<track>\n<parcel>7</parcel>\n</track>",
        [{"type": "tool_use", "name": "track", "input": {"parcel": "7"}}],
    ],
)
def test_clines_results_are_the_tools_and_its_feedback_is_the_users(save, call):
    def user(*texts):
        texts = (*texts, "<environment_details>\nOpen tabs\n</environment_details>")
        return {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}

    done = {
        "role": "assistant",
        "content": "<attempt_completion>\n<result>\nLate.\n</result>\n</attempt_completion>",
    }
    history = [
        user("<task>\nWhere is it?\n</task>"),
        {"role": "assistant", "content": call},
        user("[track for '7'] Result:", "<task>late</task>"),
        done,
        user("[attempt_completion] Result:", "The user gave feedback.\n<feedback>\nRefund it\n</feedback>"),
        ANSWER,
    ]
    conversation = read_one(save(history))
    assert typed(conversation) == ["Where is it?", "Refund it"]
    assert (calls(conversation), results(conversation)) == (TRACKED, [("<task>late</task>", False)])
    assert ("assistant", "Late.") in turns(conversation)


def test_cursors_plain_transcript_has_its_calls(save):
    text = (
        "user:\n<user_query>\nWhere is it?\n</user_query>\n\nassistant:\n[Tool call] track\n  parcel: 7\n\n"
    )
    conversation = read_one(save(text + "[Tool result] track\n\nassistant:\nLate.\n"))
    assert (typed(conversation), calls(conversation)) == (["Where is it?"], TRACKED)
