import json

import pytest

from extractor.readers import json_stream
from tests.readers.support import calls, only_problem, read_all, read_one, typed

CALL = {"role": "assistant", "tool_calls": [{"id": "k", "function": {"name": "track", "arguments": "{}"}}]}
PROMPT = json.dumps([{"role": "user", "content": "A"}])


def span(attributes, **more):
    context = {"trace_id": "0x1", "span_id": "0x2"}
    return {
        "name": "chat",
        "context": context,
        "start_time": "2021-03-25T14:30:00Z",
        "attributes": attributes,
        **more,
    }


def log_record(name, body):
    values = [{"key": key, "value": {"stringValue": value}} for key, value in body.items()]
    attributes = [{"key": "event.name", "value": {"stringValue": name}}]
    return {
        "traceId": "1",
        "spanId": "2",
        "attributes": attributes,
        "body": {"kvlistValue": {"values": values}},
    }


INDEXED = {
    "gen_ai.prompt.0.role": "user",
    "gen_ai.prompt.0.content": "A",
    "gen_ai.completion.0.tool_calls.0.name": "track",
    "gen_ai.completion.0.tool_calls.0.arguments": "{}",
}
OPENINFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.input_messages.0.message.role": "user",
    "llm.input_messages.0.message.contents.0.message_content.type": "text",
    "llm.input_messages.0.message.contents.0.message_content.text": "A",
    "llm.output_messages.0.message.role": "assistant",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "track",
}
EVENTS = [
    {"name": "gen_ai.user.message", "attributes": {"content": '[{"text": "A"}]'}},
    {
        "name": "gen_ai.choice",
        "attributes": {"gen_ai.event.content": json.dumps({"index": 0, "message": CALL})},
    },
]
LOGS = [
    log_record("gen_ai.user.message", {"content": "A"}),
    log_record("gen_ai.choice", {"message": json.dumps(CALL)}),
]
JAEGER = {
    "traceID": "1",
    "spanID": "2",
    "operationName": "chat",
    "tags": [{"key": k, "value": v} for k, v in INDEXED.items()],
}


@pytest.mark.parametrize(
    "export",
    [
        span(INDEXED),
        span(OPENINFERENCE),
        span({"gen_ai.system": "x"}, events=EVENTS),
        span(
            {
                "events": json.dumps(
                    [
                        {"event.name": "gen_ai.user.message", "content": "A"},
                        {"event.name": "gen_ai.choice", "message": CALL},
                    ]
                )
            }
        ),
        span(
            {
                "ai.prompt.messages": PROMPT,
                "ai.response.toolCalls": '[{"toolName": "track"}]',
            }
        ),
        span(
            {},
            events=[
                {"name": "gen_ai.content.prompt", "attributes": {"gen_ai.prompt": PROMPT}},
                EVENTS[1],
            ],
        ),
        {"resourceLogs": [{"scopeLogs": [{"logRecords": LOGS}]}]},
        {"data": [{"traceID": "1", "spans": [JAEGER]}]},
    ],
    ids=[
        "indexed",
        "openinference",
        "span events",
        "logfire",
        "vercel",
        "prompt event",
        "log records",
        "jaeger",
    ],
)
def test_every_generation_of_the_otel_conventions_is_read(save, export):
    conversation = read_one(save(export))
    assert typed(conversation) == ["A"]
    assert calls(conversation) == [("track", {})]


def test_the_spans_of_one_large_otlp_resource_are_streamed(save, monkeypatch):
    monkeypatch.setattr(json_stream, "_WHOLE_OBJECT_CHARACTERS", 1000)
    spans = [
        span({**INDEXED, "padding": "x" * 9000}, context={"trace_id": n, "span_id": n}) for n in range(1, 99)
    ]
    export = {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {"name": "s"}, "spans": spans}]}]}
    text = json.dumps(export).replace('"trace_id": 50', '"trace_id": oops')
    conversations, (problem,) = read_all(save(text))
    assert len(conversations) == 97
    assert problem.cause.startswith("item 50:")


def test_traces_without_content_say_how_to_record_it(save):
    problem = only_problem(save([span({"gen_ai.operation.name": "chat"})]))
    assert "content capture" in problem.cause
    assert not problem.is_warning
