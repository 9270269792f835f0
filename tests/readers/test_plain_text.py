from datetime import UTC, datetime

import pytest

from tests.readers.support import only_problem, read_all, read_clean, read_one, roles, turns


@pytest.mark.parametrize(
    "text",
    [
        "Customer: Hi\nAgent: Hello\n",
        "USER:Hi\n\nASSISTANT : Hello",
        "**Customer:** Hi\n\n---\n\n**Support Agent**: Hello\n",
        "## User\nHi\n## Assistant\nHello\n",
        "Human:\nHi\n\nAI:\nHello\n",
        "(14:30:01) Visitor 4821: Hi\n(14:30:09) Sam: Hello\n",
        "Ines (Customer): Hi\nSam (Agent) [00:00:09]: Hello\n",
        "25/03/2021, 14:30 - Ines: Hi\n25/03/2021, 14:31 - Customer Service: Hello\n",
        "[3/25/21, 2:30:01\u202fPM] Customer: Hi\n[3/25/21, 2:30:09\u202fPM] Agent 2: Hello\n",
        "- Customer: Hi\n- Agent: Hello\n",
        "You said:\nHi\nChatGPT said:\nHello\n",
        "Call ID: 12\nAgent: Sam Lee\nCustomer: Ines\n\nCustomer: Hi\nAgent: Hello\n",
        "Agent: Sam Lee\nCustomer: Ines\n\nInes: Hi\nSam: Hello\n",
        "  Q: Hi\n  A: Hello\n",
        "用户：Hi\n助手：Hello\n",
    ],
)
def test_usual_ways_to_label_a_turn_are_understood(save, text):
    assert turns(read_one(save(text))) == [("user", "Hi"), ("assistant", "Hello")]


def test_labels_inside_a_turn_do_not_start_another(save):
    body = (
        "Your details:\nCustomer ID: 7\nModel: X2\nTotal: 12\nColour: red\nColour: blue\nNote: soon\nA: one\n"
        "https://shop.example/a\n- User: listed\n```\nUser: in code\n```\nSee you at 10:30"
    )
    text = f"Customer: What do you have?\nAgent: {body}\nCustomer: Thanks\n"
    assert turns(read_one(save(text))) == [
        ("user", "What do you have?"),
        ("assistant", body),
        ("user", "Thanks"),
    ]


def test_a_sentence_with_commas_is_not_a_header(save):
    assert roles(read_one(save("Agent: We have phone, chat, or mail\nCustomer: Good\n"))) == [
        "assistant",
        "user",
    ]


def test_a_named_colleague_who_takes_over_is_a_speaker(save):
    text = "Customer: a\nAgent: b\nCustomer: c\nMaria: d\nCustomer: e\nMaria: f\nCustomer: g\n"
    (conversation,), (problem,) = read_all(save(text))
    assert roles(conversation) == ["user", "assistant"] * 3 + ["user"]
    assert problem.is_warning


def test_names_alone_are_guessed_with_a_warning_that_the_option_settles(save):
    path = save("Subject: a parcel\nSam Lee: Hello\nInes: Hi\nSam Lee: Yes?\n")
    assert "--agent" in only_problem(path).cause
    assert roles(read_one(path, agents=["Sam Lee"])) == ["assistant", "user", "assistant"]


def test_a_time_of_day_takes_the_date_of_the_heading_and_passes_midnight(save):
    conversation = read_one(save("Date: March 25, 2021\n\n[23:59] Customer: Hi\n[00:01] Agent: Hello\n"))
    assert conversation.ended_at == datetime(2021, 3, 26, 0, 1, tzinfo=UTC)
    assert read_one(save("[23:59] Customer: Hi\n[00:01] Agent: Hello\n")).ended_at is None


def test_an_ambiguous_date_names_its_line_and_the_flag(save):
    path = save("\n[03/04/2021 10:00] Customer: Hi\n[03/04/2021 10:01] Agent: Hello\n")
    assert only_problem(path).cause.startswith("line 2: the date 03/04/2021")
    assert read_one(path, date_order="dmy").ended_at.month == 4


def test_numbered_headings_separate_conversations(save):
    text = "=== Chat 1 ===\nCustomer: a\nAgent: b\n\n=== Chat 2 ===\nCustomer: c\nAgent: d\n"
    assert [turns(conversation)[1][1] for conversation in read_clean(save(text))] == ["b", "d"]
