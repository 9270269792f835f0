import json
import re

import numpy as np
import pytest
from langchain_core.messages import AIMessage, ToolMessage

from extractor import InputError, Transcript
from extractor.evaluation.moves import Move, holds, moves_shown, read_move, score
from extractor.evaluation.replay import Addition, Replayer, fitted_history, tokens_in
from extractor.evaluation.results import Settings, bootstrap
from extractor.evaluation.tools import read_tools, tools_of
from extractor.evaluation.turns import Turn, split, turns_in
from extractor.llm.model import Model
from extractor.llm.providers import profile_of
from extractor.records import Message, ToolCall
from tests.provider import refusal
from tests.samples import PARCEL, REFUSED, chat, write_lines

TOPICS = {
    "My parcel is late and has not arrived": "I have sent a replacement parcel.",
    "I forgot my password and cannot log in": "I have reset your login.",
    "I was charged twice on my invoice": "I have refunded the second payment.",
    "The boots I bought are too small": "I have reserved a larger size.",
}
REPLAY = ["--memory-model", "verbatim"]


def topic_log(folder, copies, **fields):
    """`fields` are templates, filled with each conversation's number."""
    records = [
        {"id": f"c{n}", "messages": chat(*pair, "Thanks."), **{k: v.format(n) for k, v in fields.items()}}
        for n, pair in enumerate(list(TOPICS.items()) * copies)
    ]
    return write_lines(folder / "log.jsonl", records)


def calling(name, result="ok", **arguments):
    return [
        Message(role="assistant", tool_calls=[ToolCall(name=name, arguments=arguments)]),
        Message(role="tool", content=result),
    ]


def refund(order):
    return [
        Message(role="user", content=f"Please refund my broken kettle, order {order}."),
        *calling("shop.find_order", order=order),
        *calling("refund", order=order, amount=30),
        Message(role="assistant", content="I have refunded it."),
    ]


@pytest.fixture
def refunds(tmp_path):
    logs = [Transcript(id=f"c{n}", outcome="success", messages=refund(f"A-10{n}")) for n in range(6)]
    return write_lines(tmp_path / "log.jsonl", [log.model_dump(mode="json") for log in logs])


def copy_the_example(_, request):
    sent = "".join(message["content"] for message in request["messages"])
    shown = re.search(r"I have [^<\n.]*\.", sent)
    return shown[0] if shown else "<b>Tell me more.</b>"


def test_a_model_that_follows_examples_gains_from_recalled_ones(episodes, groq, tmp_path):
    groq.script = copy_the_example
    arguments = ["eval", topic_log(tmp_path, 20), *REPLAY, "--turns", 24]
    done = episodes(*arguments, "--json")
    found = done.json
    calls = len(groq.requests)

    assert "Estimate: 72 calls" in done.err
    assert found["remembered"] == 56
    assert found["recalled"] == pytest.approx(1, abs=0.01)
    assert found["recalled"] > found["random"] > found["none"]
    assert found["verdict"].startswith("Recalled episodes beat both")
    assert found["tokens_added"]["recalled"] > 0
    assert found["helped"]
    assert not found["hurt"]
    page = (tmp_path / ".episodes-eval/report.html").read_text()
    assert "&lt;b&gt;Tell me" in page
    assert "http" not in page

    again = episodes(*arguments)
    assert "Recalled minus none" in again.out
    assert "Estimate" not in again.err
    assert len(groq.requests) == calls
    assert not (tmp_path / ".episodes").exists()


@pytest.mark.parametrize("style", ["xml", "messages", "note"])
def test_each_style_shows_the_step_to_a_model_and_to_the_count(episodes, groq, tmp_path, style):
    groq.script = copy_the_example
    arguments = ["eval", topic_log(tmp_path, 6), *REPLAY, "--turns", 2, "--style", style, "--json"]
    assert episodes(*arguments, "--no-random").json["recalled"] == pytest.approx(1, abs=0.01)
    assert episodes(*arguments, "--no-model").json["recalled"] == 1


def test_it_estimates_without_calling_and_says_when_the_sample_is_too_small(episodes, groq, tmp_path):
    log = topic_log(tmp_path, 3)
    assert episodes("eval", log, "--dry-run", "--json").json["cost"] > 0
    assert not groq.requests
    assert "too small to tell" in episodes("eval", log, *REPLAY, "--turns", 3).out


def test_without_a_model_it_counts_the_blocks_that_held_the_next_step(episodes, groq, tmp_path):
    log = topic_log(tmp_path, 18, user="u{}")
    found = episodes("eval", log, "--no-model", "--json").json

    assert not groq.requests
    assert found["turns"] == found["turns_with_user"] == 22
    assert found["none"] is None
    assert found["recalled"] == 1
    assert found["intervals"]["recalled_minus_random"]["low"] > 0
    assert found["suggestions"]["first_right"] == 1
    tokens = found["tokens_added"]["recalled"]
    assert found["verdict"].endswith(f"at 100% of the turns, for {tokens:.0f} tokens a turn.")
    assert "Held the next step" in episodes("eval", log, "--model", "verbatim", "--turns", 2).out
    assert "--memory-model" in episodes("eval", log, "--no-model", "--model", "local").err


def test_no_arm_shows_what_production_would_withhold_from_another_user(episodes, groq, tmp_path):
    def log(with_users):
        records = [
            {
                "id": f"c{n}",
                "user": f"u{n}" if with_users else None,
                "messages": chat(f"My parcel ZX-77{n}1 is late", f"I have sent ZX-77{n}1 again.", "Thanks."),
            }
            for n in range(8)
        ]
        return write_lines(tmp_path / "log.jsonl", records)

    def blocks(*arguments):
        groq.requests.clear()
        assert episodes("eval", *arguments, *REPLAY).code == 0
        return "".join(request["messages"][0]["content"] for request in groq.requests)

    assert "ZX-77" in blocks(log(with_users=False))
    shared = blocks(log(with_users=True))
    assert "I have sent" in shared
    assert "ZX-77" not in shared
    unshared = episodes("eval", log(with_users=True), "--no-model", "--sharing", "none", "--json").json
    assert unshared["tokens_added"] == {"random": 0, "recalled": 0}


def test_a_refused_turn_is_left_out_of_every_arm(episodes, groq, tmp_path):
    def refuse_passwords(_, request):
        return refusal(400, "tool_use_failed") if "password" in request["messages"][-1]["content"] else None

    groq.script = refuse_passwords
    found = episodes("eval", topic_log(tmp_path, 3), *REPLAY, "--json").json
    assert found["turns"] == 3
    assert list(found["left_out"].values()) == [1]
    assert [len(scores) for scores in found["scores"].values()] == [3, 3, 3]


def test_a_cost_cap_stops_the_run_and_the_next_one_goes_on(episodes, groq, tmp_path):
    arguments = ["eval", topic_log(tmp_path, 3), *REPLAY, "--json"]
    stopped = episodes(*arguments, "--max-cost", 0.0000001)

    assert stopped.code != 0
    assert "run it again" in stopped.err
    assert not groq.requests
    assert episodes(*arguments, "--max-cost", 1).json["turns"] == 4


def test_it_fails_with_the_reason_when_no_turn_is_answered(episodes, groq, tmp_path):
    groq.script = lambda *_: refusal(400, "tool_use_failed")
    done = episodes("eval", topic_log(tmp_path, 1), *REPLAY)
    assert done.code != 0
    assert "tool_use_failed" in done.err


def test_a_long_history_is_cut_alike_in_every_arm_and_not_paid_for_twice(episodes, groq, tmp_path):
    def refuse_large(_, request):
        needed = len(json.dumps(request["messages"])) // 4 + request["max_tokens"]
        return refusal(413, "rate_limit_exceeded", "Limit 6000, Requested 9999") if needed > 6000 else None

    groq.script = refuse_large
    points = [{"role": "user", "content": f"Point {n}: " + "it is late " * 150} for n in range(20)]
    messages = [{"role": "user", "content": "My parcel is late."}, *points, *chat("So?", "Sent.", "Thanks.")]
    log = write_lines(tmp_path / "log.jsonl", [{"id": f"c{n}", "messages": messages} for n in range(3)])
    assert episodes("eval", log, *REPLAY, "--json").json["turns"] == 1

    answered = [
        r["messages"] for r, status in zip(groq.requests, groq.statuses, strict=True) if status == 200
    ]
    assert groq.statuses[0] == 413
    assert answered[0][1]["content"] == "My parcel is late."
    assert len(answered) > 1
    assert all(sent[1:] == answered[0][1:] for sent in answered)
    groq.requests.clear()
    assert episodes("eval", log, *REPLAY).code == 0
    assert not groq.requests


def test_a_capable_model_gets_tool_definitions_and_its_native_call_is_scored(episodes, groq, refunds):
    defined = [{"name": "refund", "description": "Pays it back.", "input_schema": {"type": "object"}}]
    (refunds.parent / "tools.json").write_text(json.dumps(defined))
    assert episodes("eval", refunds, *REPLAY, "--tools", "tools.json").code == 0

    longest = max(groq.requests, key=lambda request: len(request["messages"]))
    tools = {tool["function"]["name"]: tool["function"] for tool in longest["tools"]}
    assert longest["tool_choice"] == "auto"
    assert tools["refund"]["description"] == "Pays it back."
    assert tools["shop_find_order"]["parameters"]["required"] == ["order"]
    assert [m["role"] for m in longest["messages"][2:]] == ["assistant", "tool", "assistant", "tool"]

    found = episodes("eval", refunds, *REPLAY, "--only-calls", "--json").json
    assert groq.requests[-1]["tool_choice"] == "required"
    # The stand-in always calls the first tool, with other arguments.
    assert sorted(found["scores"]["none"]) == [0, 0, 0.5, 0.5]


def test_a_model_without_tools_reads_their_signatures_and_must_name_one(tmp_path):
    log = Transcript(messages=refund("A-1"))
    shown = {"none": Addition(), "recalled": Addition(after_history="A note.")}
    settings = Settings(only_calls=True)
    replayer = Replayer(Model("local"), {"default": tools_of([log])}, settings, tmp_path / "answers")
    plain, noted = next(replayer._versions(Turn(log, 3), shown, profile_of("local"))).values()

    assert "- refund(order, amount: integer)" in plain.messages[0].text
    assert "tools" not in plain.options
    assert '"enum": ["refund", "shop_find_order"]' in json.dumps(plain.options)
    assert noted.messages[:-1] == plain.messages[:-1]
    assert noted.messages[-1].text == "Result: ok\n\nA note."


def test_tools_are_worked_out_from_their_calls_without_any_value():
    calls = [
        *calling("book", seats=1, legs=[{"flight": "K1"}], prices={"K1": 5}),
        *calling("book", seats=2.5, legs=[], prices={"K2": 6}, note="secret"),
    ]
    (book,) = tools_of([Transcript(messages=calls)])
    leg = {"type": "object", "properties": {"flight": {"type": "string"}}, "required": ["flight"]}
    assert book.parameters["required"] == ["seats", "legs", "prices"]
    assert book.parameters["properties"] == {
        "seats": {"type": "number"},
        "legs": {"type": "array", "items": leg},
        "prices": {"type": "object"},
        "note": {"type": "string"},
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "Cannot read"), ("{}", "a JSON list"), ('[{"name": "a"}, {"function": {}}]', "tool 2: .*name")],
)
def test_a_bad_tools_file_is_explained(tmp_path, text, cause):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_tools(tmp_path / "tools.json")


@pytest.mark.parametrize("tokens", [150, 400, 2000])
def test_a_cut_history_keeps_the_task_and_never_parts_a_call_from_its_result(tokens):
    looks = [message for n in range(60) for message in calling("look", "long " * 200, page=n)]
    history = fitted_history([Message(role="user", content="Find it."), *looks], tokens, native_calls=True)
    calls = [call for m in history if isinstance(m, AIMessage) for call in m.tool_calls]

    assert history[0].text == "Find it."
    assert calls[-1]["args"] == {"page": 59}
    assert [call["id"] for call in calls] == [m.tool_call_id for m in history if isinstance(m, ToolMessage)]
    assert tokens_in(history) <= tokens


def test_a_call_that_follows_its_announcement_is_tested_without_it():
    messages = refund("A-1")
    messages.insert(1, Message(role="assistant", content="I will look it up."))
    first, _ = turns_in(Transcript(messages=messages), only_calls=True)
    assert first.actual[0].tool == "shop_find_order"
    assert [message.type for message in fitted_history(first.before, 500, native_calls=True)] == ["human"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('```json\n{"tool": "refund", "arguments": {"order": 7, "amount": 30}}\n```', 1),
        ('{"name": "refund", "arguments": {"order": "7", "amount": 30}}', 1),
        ("refund(order=7, amount=30)", 1),
        ('{"tool": "refund", "arguments": {"order": 7, "amo', 0.75),
        ('{"tool": "cancel"}', 0),
        ("I have refunded it {gladly}.", 0),
    ],
)
def test_a_call_is_scored_by_its_name_and_arguments_however_it_is_written(answer, expected):
    actual = Move(tool="refund", arguments={"order": 7, "amount": 30})
    assert score(read_move(answer, {"refund"}), actual, cosine=None) == expected


def cosine_of(memory):
    return lambda *texts: float(np.dot(*memory.components.index.embed(texts)))


def test_a_block_holds_a_step_only_where_it_shows_it_as_done(make):
    memory = make("verbatim")
    messages = [
        Message(role="user", content="The nightly build is broken, please mend it."),
        *calling("bash", "error: no such target", command="make all"),
        *calling("bash", command="cd /src && python -m pytest -q"),
        *calling("open_ticket", title="Build"),
        Message(role="assistant", content="Could you tell me which branch the build is on?"),
    ]
    memory.extract(Transcript(messages=messages, outcome="success"))
    shown = moves_shown(memory.recall("The nightly build is broken").as_prompt())
    expected = {
        "python -m pytest tests/": Move(tool="bash", arguments={"command": "python -m pytest tests/"}),
        "open_ticket": Move(tool="open_ticket"),
        "a paraphrase": Move(reply="Which branch is this build on?"),
    }
    others = {
        "the failed call": Move(tool="bash", arguments={"command": "make all"}),
        "another program": Move(tool="bash", arguments={"command": "grep -r build"}),
        "another reply": Move(reply="I have restarted the server."),
        "the user's words": Move(reply="The nightly build is broken, please mend it."),
    }
    held = [name for name, move in (expected | others).items() if holds(shown, [move], cosine_of(memory))]
    assert held == list(expected)


def test_another_users_reply_holds_the_step_that_fills_in_its_slots(make):
    shown = moves_shown("- reply (4 of 9): It will be [name] all day on [date] in [place].")
    cosine = cosine_of(make("verbatim"))
    assert holds(shown, [Move(reply="It will be Sunny all day on Sunday in Pittsburgh.")], cosine)
    assert not holds(shown, [Move(reply="On what day will it be?")], cosine)


def test_labels_score_the_outcome_judgements(episodes, tmp_path):
    logs = {"a": PARCEL, "b": REFUSED, "c": chat("Book it.", "I have booked it.", "Thanks.")}
    records = [{"id": name, "messages": messages, "outcome": "failure"} for name, messages in logs.items()]
    log = write_lines(tmp_path / "log.jsonl", records)
    (tmp_path / "labels.csv").write_text("id,outcome\na,success\nb,failure\nc,failure\n")
    found = episodes("eval", log, "--no-model", "--turns", 0, "--labels", "labels.csv", "--json").json
    assert found["outcomes"]["balanced_accuracy"] == 0.75
    assert found["outcomes"]["failures_stored_as_successes"] == 0.5


def test_a_split_goes_by_time_or_keeps_groups_whole():
    logs = [
        Transcript(id=str(n), messages=[], ended_at=f"2026-03-{28 - n:02}", metadata={"task": n % 5})
        for n in range(20)
    ]
    assert {t.id for t in split(logs, Settings(test_share=0.1))[1]} == {"0", "1"}
    remembered, tested = (
        {t.metadata["task"] for t in part} for part in split(logs, Settings(test_share=0.4, group_by="task"))
    )
    assert len(tested) == 2
    assert not remembered & tested
    with pytest.raises(InputError, match="no 'trial'"):
        split(logs, Settings(group_by="trial"))


def test_turns_of_one_group_do_not_narrow_the_interval():
    values = [0.0] * 50 + [1.0] * 50
    apart = bootstrap(values, [str(n) for n in range(100)])
    together = bootstrap(values, [str(n // 25) for n in range(100)])
    assert together.high - together.low > 3 * (apart.high - apart.low)
