import copy
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from groq.types.chat import ChatCompletionMessage
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    messages_to_dict,
)

import extractor.readers
from extractor.errors import InputError
from extractor.readers.conversation import decode_conversation
from extractor.readers.messages import decode_messages
from extractor.records import Message, ToolCall
from tests.readers.support import ANSWER, ASK

TRACK = ToolCall(name="track", arguments={"parcel": 7}, id="k1")
LANGCHAIN = [
    SystemMessage("Be kind.", id="m0"),
    HumanMessage("Where is it?", id="m1"),
    AIMessage(
        [{"type": "tool_use", "id": "k1", "name": "track", "input": {"parcel": 7}}],
        tool_calls=[{"name": "track", "args": {"parcel": 7}, "id": "k1"}],
        additional_kwargs={"reasoning_content": "Look it up."},
        id="m2",
    ),
    ToolMessage("No such parcel", tool_call_id="k1", status="error", id="m3"),
    RemoveMessage(id="old"),
    AIMessageChunk("I cannot find it.", id="m4"),
    ChatMessage("Oh.", role="Customer", id="m5"),
]


@pytest.mark.parametrize(
    "serialise",
    [list, messages_to_dict, dumpd, lambda messages: [message.model_dump() for message in messages]],
    ids=["objects", "messages_to_dict", "dumpd", "model_dump"],
)
def test_langchain_messages_decode_alike_in_every_form(serialise):
    assert decode_messages(serialise(LANGCHAIN)) == [
        Message(role="system", content="Be kind.", id="m0"),
        Message(role="user", content="Where is it?", id="m1"),
        Message(role="assistant", tool_calls=[TRACK], reasoning="Look it up.", id="m2"),
        Message(
            role="tool", content="No such parcel", tool_call_id="k1", name="track", is_error=True, id="m3"
        ),
        Message(role="assistant", content="I cannot find it.", id="m4"),
        Message(role="user", content="Oh.", id="m5"),
    ]


def test_a_langchain_summary_is_not_something_the_user_typed():
    summary = HumanMessage("So far: a parcel.", additional_kwargs={"lc_source": "summarization"})
    assert decode_messages([summary])[0].role == "system"


def test_an_sdk_message_keeps_its_calls_and_reasoning():
    call = {"id": "k1", "type": "function", "function": {"name": "track", "arguments": '{"parcel": 7}'}}
    reply = ChatCompletionMessage(role="assistant", reasoning="Look it up.", tool_calls=[call])
    assert decode_messages([reply]) == [
        Message(role="assistant", tool_calls=[TRACK], reasoning="Look it up.")
    ]


def test_any_object_with_a_type_and_content_is_a_message():
    class Said:
        __slots__ = ()
        type = "human"
        content = "Hello"

    assert decode_messages([Said()]) == [Message(role="user", content="Hello")]


def test_our_own_messages_pass_through():
    message = Message(role="user", content="Hello")
    assert decode_messages(iter([message]))[0] is message


@pytest.mark.parametrize(
    ("label", "role"),
    [
        ("CUSTOMER", "user"),
        ("Human", "user"),
        (" agent ", "assistant"),
        ("AI", "assistant"),
        ("developer", "system"),
    ],
)
def test_usual_role_words_are_understood_in_any_case(label, role):
    decoded = decode_messages(
        [(label, "Hi"), {"role": label, "content": "Hi"}, {"Role": label, "Content": "Hi"}]
    )
    assert decoded == [Message(role=role, content="Hi")] * 3


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (
            {"role": "assistant", "content": [{"type": "tool_use", "name": "track", "input": {"parcel": 7}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "late"}]},
        ),
        (
            {"role": "assistant", "function_call": {"name": "track", "arguments": '{"parcel": 7}'}},
            {"role": "function", "content": "late"},
        ),
        (
            {"role": "model", "parts": [{"functionCall": {"name": "track", "args": {"parcel": 7}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "track", "response": "late"}}]},
        ),
        (
            {"role": "assistant", "content": [{"toolUse": {"name": "track", "input": {"parcel": 7}}}]},
            {"role": "user", "content": [{"toolResult": {"content": [{"text": "late"}]}}]},
        ),
        (
            {
                "role": "assistant",
                "content": [{"type": "tool-call", "toolName": "track", "input": {"parcel": 7}}],
            },
            {
                "role": "tool",
                "content": [{"type": "tool-result", "output": {"type": "text", "value": "late"}}],
            },
        ),
        (
            {
                "from": "gpt",
                "value": '<tool_call>\n{"name": "track", "arguments": {"parcel": 7}}\n</tool_call>',
            },
            {"from": "tool", "value": "late"},
        ),
        (
            {
                "kind": "response",
                "parts": [{"part_kind": "tool-call", "tool_name": "track", "args": {"parcel": 7}}],
            },
            {"kind": "request", "parts": [{"part_kind": "tool-return", "content": "late"}]},
        ),
    ],
    ids=["anthropic", "openai functions", "gemini", "bedrock", "vercel", "hermes", "pydantic ai"],
)
def test_a_call_and_its_result_decode_alike_from_every_api(call, result):
    assert decode_messages([call, result]) == [
        Message(role="assistant", tool_calls=[ToolCall(name="track", arguments={"parcel": 7})]),
        Message(role="tool", content="late", name="track"),
    ]


def test_text_after_a_tool_result_is_still_the_users():
    blocks = [
        {"type": "tool_result", "content": "no", "is_error": True},
        {"type": "text", "text": "Try again"},
    ]
    result, said = decode_messages([{"role": "user", "content": blocks}])
    assert result.role == "tool"
    assert result.is_error
    assert said.role == "user"
    assert said.content == "Try again"


def test_parallel_response_items_are_one_turn_with_its_reasoning():
    (turn,) = decode_messages(
        [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Both."}]},
            {"type": "function_call", "call_id": "a", "name": "track", "arguments": "{}"},
            {"type": "web_search_call", "id": "b", "action": {"query": "strike"}},
        ]
    )
    assert turn.reasoning == "Both."
    assert [(call.name, call.arguments) for call in turn.tool_calls] == [
        ("track", {}),
        ("web_search", {"query": "strike"}),
    ]


def test_think_tags_become_reasoning():
    (message,) = decode_messages([("assistant", "<think>Hmm.</think>\nYes.")])
    assert message.reasoning == "Hmm."
    assert message.content == "Yes."


def test_unparsable_arguments_are_kept_under_one_key():
    reply = AIMessage(
        "", invalid_tool_calls=[{"name": "track", "args": '{"parcel": ', "id": "k", "error": "x"}]
    )
    assert decode_messages([reply])[0].tool_calls[0].arguments == {"input": '{"parcel": '}


def test_attachments_become_placeholders():
    blocks = [
        {"type": "text", "text": "See"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 9000}},
        {"type": "file", "file": {"filename": "bill.pdf", "file_data": "A" * 9000}},
    ]
    assert decode_messages([("user", blocks)])[0].content == "See\n[image]\n[file: bill.pdf]"


def test_structured_tool_output_stays_data():
    rows = [{"type": "file", "name": "a.txt"}, {"text": "x", "score": 1}]
    assert (
        decode_messages([("tool", rows)])[0].content
        == '[{"type":"file","name":"a.txt"},{"text":"x","score":1}]'
    )


def test_the_input_is_left_as_it_was():
    items = [
        *messages_to_dict(LANGCHAIN),
        {"role": "assistant", "content": [{"type": "text", "text": "<think>a</think>"}]},
    ]
    before = copy.deepcopy(items)
    decode_messages(items)
    assert items == before


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"role": "secret", "content": "secret"}, "unknown role"),
        ({"content": "secret"}, "no role"),
        ("secret", "not str"),
        ({"role": "user", "contnet": "secret"}, "no content"),
        ({"role": "assistant", "tool_calls": "secret"}, "tool_calls must be a list"),
        ({"role": "user", "content": "a", "timestamp": "secret"}, "time could not be read"),
    ],
)
def test_an_unusable_message_is_named_but_never_quoted(item, cause):
    with pytest.raises(InputError, match=f"message 2: .*{cause}") as caught:
        decode_messages([ASK, item])
    assert "secret" not in str(caught.value)


def test_arguments_that_contain_themselves_are_refused():
    arguments = {}
    arguments["again"] = arguments
    with pytest.raises(InputError, match=r"message 1: .*deeper than 64"):
        decode_messages([{"role": "assistant", "tool_calls": [{"name": "f", "args": arguments}]}])


@pytest.mark.parametrize("items", ["Hello", ASK, None])
def test_messages_must_be_a_list(items):
    with pytest.raises(InputError, match="must be a list"):
        decode_messages(items)


def test_a_native_record_takes_numbers_as_names_and_ends_with_its_last_message():
    conversation = decode_conversation(
        {"id": 12, "user": 7, "outcome": "Resolved", "messages": [{**ASK, "timestamp": 1616682600}, ANSWER]}
    )
    assert conversation.id == "12"
    assert conversation.user == "7"
    assert conversation.outcome == "success"
    assert conversation.ended_at == datetime(2021, 3, 25, 14, 30, tzinfo=UTC)
    assert decode_conversation({"messages": [ASK]}).id is None


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("scope", ["a"]),
        ("outcome", "great"),
        ("metadata", "x"),
        ("ended_at", "soon"),
        ("id", "x" * 600),
        ("messages", None),
    ],
)
def test_a_bad_field_of_a_native_record_is_named(field, value):
    with pytest.raises(InputError, match=field):
        decode_conversation({"messages": [ASK], field: value})


def test_the_public_names_are_pinned():
    assert sorted(extractor.readers.__all__) == ["ReadOptions", "ReadProblem", "read", "register_reader"]


def test_importing_the_readers_loads_no_heavy_library():
    heavy = {"openpyxl", "dateutil", "langgraph", "langchain_core", "charset_normalizer", "psycopg"}
    code = "import sys, extractor.readers, extractor.readers.reading; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert heavy.isdisjoint(loaded.split())
