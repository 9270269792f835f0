import json

import pytest

from extractor.readers import json_stream, read
from tests.readers.support import (
    ANSWER,
    ASK,
    chat,
    lines,
    only_problem,
    read_all,
    read_clean,
    read_one,
    turns,
    typed,
)

EXCHANGE = [("user", "Where is it?"), ("assistant", "On its way.")]


def ids(conversations):
    return [conversation.id for conversation in conversations]


@pytest.mark.parametrize(
    "value",
    [
        [ASK, ANSWER],
        [[ASK, ANSWER]],
        [["user", "Where is it?"], ["ai", "On its way."]],
        {"Messages": [ASK, ANSWER]},
        {"messages": json.dumps([ASK, ANSWER])},
        {"messages": [ASK], "choices": [{"message": ANSWER}, {"message": {**ANSWER, "content": "Other"}}]},
        {"request": {"messages": [ASK]}, "response": {"choices": [{"message": ANSWER}]}},
        {"custom_id": "a", "body": {"messages": [ASK, ANSWER]}},
        {"model": "m", "input": "Where is it?", "output": [{"type": "message", **ANSWER}]},
        {"inputs": {"messages": [ASK]}, "outputs": {"messages": [ASK, ANSWER]}},
        {"messages": [ASK, ANSWER], "output": "On its way.", "trace_id": "t", "span_id": "s", "name": "n"},
        {"status": "ok", "result": {"messages": [ASK, ANSWER]}},
        {"conversation": [{"assistant": "On its way.", "human": "Where is it?"}]},
        {"conversations": [ASK], "chosen": ANSWER, "rejected": {**ANSWER, "content": "Other"}},
        {"trace": {"id": "t"}, "observations": [{"type": "GENERATION", "input": [ASK], "output": ANSWER}]},
        {"thread_id": "t", "values": {"messages": [ASK, ANSWER]}},
        {"object": "list", "data": [{**ANSWER, "created_at": 1616682660}, {**ASK, "created_at": 1616682600}]},
        {
            "turns": [
                {"speaker": "USER", "utterance": "Where is it?"},
                {"speaker": "bot", "utterance": "On its way."},
            ]
        },
        [{"question": "Where is it?", "answer": "On its way."}],
    ],
)
def test_messages_are_found_in_their_usual_wrappings(save, value):
    assert turns(read_one(save(value))) == EXCHANGE


def test_a_list_on_each_line_is_a_conversation_and_a_message_on_each_line_is_a_turn(save):
    assert [turns(c) for c in read_clean(save(lines([ASK, ANSWER], [ASK, ANSWER])))] == [EXCHANGE] * 2
    assert turns(read_one(save(lines(ASK, ANSWER)))) == EXCHANGE


@pytest.mark.parametrize("wrap", [lambda rows: lines(*rows), lambda rows: {"messages": rows}])
def test_messages_that_name_their_conversation_are_grouped_by_it(save, wrap):
    call = {"role": "assistant", "tool_calls": [{"name": "track"}]}
    rows = [{"conversation_id": key, **message} for message in (ASK, call, ANSWER) for key in "ab"]
    conversations = read_clean(save(wrap(rows)))
    assert [(c.id, len(c.messages)) for c in conversations] == [("a", 3), ("b", 3)]


def test_conversations_may_be_keyed_by_their_ids(save):
    assert ids(read_clean(save({"a": [ASK], "b": {"messages": [ASK]}, "c": chat(3)}))) == ["a", "b", "c3"]


def test_the_scope_beside_an_unusual_list_of_messages_is_kept(save):
    conversation = read_one(save({"id": "c", "scope": "acme", "msgs": [ASK]}))
    assert conversation.id == "c"
    assert conversation.scope == "acme"


def test_named_speakers_in_json_are_settled_by_the_agent_option(save):
    path = save(
        {"messages": [{"role": "Ines", "content": "Where is it?"}, {"role": "Sam", "content": "On its way."}]}
    )
    assert "--agent" in only_problem(path).cause
    assert turns(read_one(path, agents=["sam"])) == EXCHANGE


@pytest.mark.parametrize(
    "broken",
    [
        "not json",
        '{"id": "x", "messages": [',
        '{"id": "x", "messages": [{"role": "user", "content": "cut sho',
        "[1, 2",
        "42",
        '{"id": "x"}',
        '{"messages": 3}',
        '{"messages": [{"content": "a"}]}',
        '{"messages": ' + "[" * 5000 + "]" * 5000 + "}",
        '{"messages": [], "n": ' + "9" * 5000 + "}",
    ],
    ids=lambda text: text[:24],
)
@pytest.mark.parametrize("line", [1, 2])
def test_a_broken_line_is_reported_with_its_place_and_the_rest_is_read(save, broken, line):
    records = [json.dumps(chat(number)) for number in range(3)]
    records.insert(line - 1, broken)
    path = save("\n".join(records) + "\n")
    conversations, (problem,) = read_all(path)
    assert ids(conversations) == ["c0", "c1", "c2"]
    assert problem.place == f"{path}:{line}"
    assert not problem.is_warning


@pytest.mark.parametrize("wrap", [lambda chats: chats, lambda chats: {"conversations": chats}])
@pytest.mark.parametrize(("indent", "damage"), [(None, "oops"), (2, "oops"), (2, '"c1'), (2, '{"c1"')])
def test_a_broken_item_of_an_array_costs_only_itself(save, wrap, indent, damage):
    text = json.dumps(wrap([chat(number) for number in range(3)]), indent=indent).replace('"c1"', damage)
    path = save(text)
    conversations, (problem,) = read_all(path)
    assert ids(conversations) == ["c0", "c2"]
    # The item opens on the line above its damaged id, unless the whole file is one line.
    line = text[: text.index(damage + ",")].count("\n") if indent else 1
    assert problem.place == f"{path}:{line}"
    assert problem.cause.startswith("item 2: not valid JSON")


def test_an_unfinished_last_line_is_only_a_warning(save):
    conversations, (problem,) = read_all(save(lines(chat(1), chat(2))[:-20]))
    assert ids(conversations) == ["c1"]
    assert problem.is_warning


@pytest.mark.parametrize("missing", [1, 20])
def test_an_array_that_is_cut_short_is_a_failure(save, missing):
    conversations, (problem,) = read_all(save(json.dumps([chat(1), chat(2)])[:-missing]))
    assert ids(conversations)[0] == "c1"
    assert not problem.is_warning


def test_nul_surrogates_and_nan_can_be_stored(save):
    record = {"messages": [{"role": "user", "content": "a\0b\ud800"}], "metadata": {"score": float("nan")}}
    (conversation,), _ = read_all(save(record))
    assert typed(conversation) == ["a\ufffdb\ufffd"]
    assert json.loads(conversation.model_dump_json())["metadata"] == {"score": "nan"}


@pytest.mark.parametrize(
    "wrap", [json.dumps, lambda chats: json.dumps({"data": chats}), lambda chats: lines(*chats)]
)
def test_a_large_file_yields_before_it_has_been_read(save, monkeypatch, wrap):
    monkeypatch.setattr(json_stream, "_WHOLE_OBJECT_CHARACTERS", 1000)
    padded = [{**chat(number), "padding": "x" * 9000} for number in range(400)]
    progress = []
    items = read([save(wrap(padded))], on_progress=progress.append)
    assert next(items).id == "c0"
    assert progress[-1] < 0.2
    assert ids(items) == [f"c{number}" for number in range(1, 400)]
    assert progress == sorted(progress)
    assert progress[-1] == 1


@pytest.mark.parametrize("wrap", [json.dumps, lambda chats: lines(*chats)])
def test_a_record_over_the_limit_is_refused_and_the_next_is_read(save, wrap):
    huge = {
        "id": "huge",
        "messages": [{"role": "user", "content": "x" * (json_stream.MAX_RECORD_CHARACTERS + 2**20)}],
    }
    conversations, (problem,) = read_all(save(wrap([chat(1), huge, chat(2)])))
    assert ids(conversations) == ["c1", "c2"]
    assert "over the limit of 32 MB" in problem.cause


def test_json_of_an_unknown_shape_gets_one_message_that_names_its_fields(save):
    problem = only_problem(save([{"sku": number, "price": 1} for number in range(50)]))
    assert "no known format" in problem.cause
    assert "sku, price" in problem.cause


def test_a_named_format_is_the_only_one_tried(save):
    assert "not in the format codex" in only_problem(save(chat(1)), format="codex").cause
    assert read_one(save(chat(1)), format="OpenAI").id == "c1"


def test_a_huge_list_of_messages_is_refused_before_its_end_is_parsed(save, monkeypatch):
    monkeypatch.setattr(json_stream, "_WHOLE_OBJECT_CHARACTERS", 1000)
    monkeypatch.setattr(json_stream, "MAX_MESSAGES", 5)
    huge = '{"messages": [' + '["user", "Hi"], ' * 30_000 + "not JSON]}\n"
    (conversation,), (problem,) = read_all(save(huge + lines(chat(1))))
    assert conversation.id == "c1"
    assert "messages; split it" in problem.cause
