"""Traces in which no single model call holds the whole conversation."""

import json

from tests.readers.support import ANSWER, ASK, calls, only_problem, read_one, results, roles, turns


def trace(*observations, answer=None):
    listed = [
        {
            "id": f"o{number}",
            "type": kind,
            "name": name,
            "startTime": 1616682601 + number,
            "endTime": 1616682601.5 + number,
            "input": given,
            "output": produced,
        }
        for number, (kind, name, given, produced) in enumerate(observations)
    ]
    head = {"id": "t", "timestamp": 1616682600, "input": ASK["content"], "output": answer}
    return {"trace": head, "observations": listed}


def use(key, **arguments):
    return {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": key, "name": "track", "input": arguments}],
    }


def test_calls_that_record_no_history_continue_one_another_and_get_their_results(save):
    export = trace(
        ("GENERATION", "turn", ASK, use("a", parcel=1)),
        ("GENERATION", "turn", {"content": "role"}, use("b", parcel=2)),
        ("TOOL", "track", {"input": {"parcel": 2}}, "two"),
        ("TOOL", "track", {"input": {"parcel": 1}}, "one"),
        ("GENERATION", "turn", None, ANSWER),
        ("GENERATION", "turn", {"role": "user", "content": "Thanks"}, "Welcome."),
    )
    assert [text for _, text in turns(read_one(save(export)))] == [
        *(ASK["content"], "", "one", "", "two"),
        *(ANSWER["content"], "Thanks", "Welcome."),
    ]


def test_a_question_or_an_answer_that_only_the_trace_has_is_kept(save):
    exchange = [("user", ASK["content"]), ("assistant", "Soon.")]
    assert turns(read_one(save(trace(("GENERATION", "chat", [ASK], None), answer="Soon.")))) == exchange
    assert turns(read_one(save(trace(("GENERATION", "chat", None, "Soon."))))) == exchange
    assert turns(read_one(save(trace(("GENERATION", "chat", [ASK], "Soon."), answer="Soon!")))) == exchange


def test_calls_written_as_json_text_are_calls_with_every_result(save):
    def as_text(role, key):
        return {
            "role": role,
            "content": json.dumps([{"id": key, "function": {"name": key, "arguments": "{}"}}]),
        }

    history = [ASK, as_text("tool", "a"), {"role": "tool", "content": "A"}]
    history += [as_text("tool", "b"), {"role": "tool", "content": "B"}]
    export = trace(
        ("GENERATION", "chat", [ASK], [as_text("assistant", "a"), as_text("assistant", "b")]),
        ("GENERATION", "chat", history, [ANSWER]),
    )
    conversation = read_one(save(export))
    assert calls(conversation) == [("a", {}), ("b", {})]
    assert [(m.name, m.content) for m in conversation.messages if m.role == "tool"] == [
        ("a", "A"),
        ("b", "B"),
    ]


def test_a_tool_span_is_a_call_where_no_model_output_names_one(save):
    tool = ("TOOL", "track", {"parcel": 7}, "late")
    for export in (trace(tool, answer="Soon."), trace(tool, ("GENERATION", "chat", [ASK], "Soon."))):
        conversation = read_one(save(export))
        assert roles(conversation) == ["user", "assistant", "tool", "assistant"]
        assert calls(conversation) == [("track", {"parcel": 7})]


def test_an_otel_tool_span_keeps_its_arguments_and_failure_but_not_the_tools_inside_it(save):
    def span(number, parent, attributes, **more):
        ids = {"trace_id": "t", "span_id": number, "parent_span_id": parent}
        return {**ids, "name": "x", "start_time": 1616682600 + number, "attributes": attributes, **more}

    tool = {"openinference.span.kind": "TOOL", "tool.name": "track", "input.value": '{"parcel": 7}'}
    spans = [
        span(
            1, None, {"openinference.span.kind": "AGENT", "input.value": "Where?", "output.value": "Sorry."}
        ),
        span(2, 1, tool, status={"code": "ERROR", "message": "Timeout"}),
        span(3, 2, {**tool, "tool.name": "inner"}),
    ]
    conversation = read_one(save(spans))
    assert calls(conversation) == [("track", {"parcel": 7})]
    assert results(conversation) == [("Timeout", True)]
    assert turns(conversation)[-1] == ("assistant", "Sorry.")


def test_an_agent_that_runs_inside_a_tool_did_not_call_that_tool(save):
    export = trace(("TOOL", "ask_agent", {}, "Soon."), ("GENERATION", "chat", [ASK], "Soon."))
    export["observations"][1]["parentObservationId"] = "o0"
    assert roles(read_one(save(export))) == ["user", "assistant"]


def test_a_tool_span_under_another_name_is_no_second_call_and_a_surplus_one_is_warned_of(save):
    steps = [("GENERATION", "chat", [ASK], use("a")), ("TOOL", "run tool", {}, "late")]
    assert len(calls(read_one(save(trace(*steps))))) == 1
    assert "matches no call" in only_problem(save(trace(*steps, ("TOOL", "refund", {}, "paid")))).cause
