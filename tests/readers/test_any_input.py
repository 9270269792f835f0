"""No input produces a traceback, and whatever is read can be stored."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from extractor.errors import InputError
from extractor.readers.accounting import UNEXPECTED_SHAPE
from extractor.readers.conversation import decode_conversation
from extractor.readers.messages import decode_messages
from tests.readers.support import SAMPLE_NAMES, SAMPLES, read_all, workbook, zipped

quickly = settings(
    max_examples=int(os.environ.get("TEST_EXAMPLES", 30)), suppress_health_check=list(HealthCheck)
)

WORDS = st.sampled_from(
    "role content type text user assistant tool tool_calls function name arguments id messages parts data "
    "tool_use tool_result reasoning function_call constructor kwargs from value at input output".split()
)
TEXTS = (
    WORDS
    | st.text(st.characters(), max_size=8)
    | st.sampled_from(["\0", "\ud800", "{", "[]", "01/02/03", "1e99"])
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
PACKED = {
    "zip": zipped({name: (SAMPLES / name).read_bytes() for name in ("native.jsonl", "table.csv")}),
    "xlsx": workbook([["chat_id", "speaker", "text"], [1, "customer", "Hi"]]),
}


def assert_accounted_for(path):
    conversations, problems = read_all(path)
    assert conversations or problems
    assert not [problem for problem in problems if UNEXPECTED_SHAPE in problem.cause]
    for conversation in conversations:
        assert "\\u0000" not in conversation.model_dump_json().replace("\\\\", "")
        assert conversation.identity


def slots(value):
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(member, dict | list):
            yield from slots(member)


@pytest.mark.parametrize("name", [name for name in SAMPLE_NAMES if ".json" in name])
@quickly
@given(data=st.data())
def test_any_value_in_any_field_of_a_sample(save, name, data):
    text = (SAMPLES / name).read_text("utf-8")
    records = [json.loads(line) for line in text.splitlines()] if name.endswith("l") else [json.loads(text)]
    for _ in range(data.draw(st.integers(1, 3))):
        places = list(slots(records))
        holder, key = places[data.draw(st.integers(0, len(places) - 1))]
        holder[key] = data.draw(VALUES)
    assert_accounted_for(save("\n".join(map(json.dumps, records))))


@pytest.mark.parametrize("name", [*SAMPLE_NAMES, *PACKED])
@quickly
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=4)), min_size=1, max_size=3
    )
)
def test_any_damage_to_the_bytes_of_a_sample(save, name, edits):
    content = bytearray(PACKED.get(name) or (SAMPLES / name).read_bytes())
    for where, size, replacement in edits:
        start = int(where * len(content))
        content[start : start + size] = replacement
    assert_accounted_for(save(bytes(content)))


@quickly
@given(st.binary(max_size=200) | st.text('{}[]",:;\n\t 01/ab`', max_size=80).map(str.encode))
def test_any_bytes(save, content):
    assert_accounted_for(save(content))


@quickly
@given(st.lists(st.lists(TEXTS | st.integers().map(str), min_size=7, max_size=7), max_size=5))
def test_any_cells_under_a_header(save, rows):
    text = "\n".join(["id,parent_id,date,time,turn,speaker,text", *map(",".join, rows)])
    assert_accounted_for(save(text.encode(errors="surrogatepass")))


@settings(quickly, max_examples=quickly.max_examples * 5)
@given(
    st.lists(
        VALUES | st.dictionaries(WORDS, VALUES, max_size=4).map(lambda more: {"role": "assistant", **more}),
        max_size=3,
    )
)
def test_any_messages_decode_to_a_fixed_point_or_raise_an_input_error(items):
    try:
        messages = decode_messages(items)
    except InputError as error:
        assert str(error).startswith("message ")
    else:
        again = decode_conversation({"messages": [json.loads(m.model_dump_json()) for m in messages]})
        assert again.messages == messages
