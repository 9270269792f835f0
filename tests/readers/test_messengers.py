"""WhatsApp and Slack."""

from datetime import UTC, datetime

import pytest

from tests.readers.support import only_problem, read_all, read_clean, read_one, roles, turns, typed

EXCHANGE = [("user", "Hi"), ("assistant", "Hello")]


@pytest.mark.parametrize(
    "stamp",
    [
        "21/5/2024 4:10\xa0p.\xa0m. - ",
        "5/21/24, 4:10\u202fPM - ",
        "21/5/2024,\xa0 4:10\xa0 p.\xa0 m.\xa0 -\xa0 ",
        "[21.05.24, 16:10:00] ",
        "21.05.24, 4:10 nachm. - ",
        "21.5.2024 klo 16.10 - ",
        "21/05/2024 à 16 h 10 - ",
        "21/05/2024 4:10 da tarde - ",
        "2024/5/21 下午4:10 - ",
        "2024. 5. 21. 오후 4:10 - ",
        "٢١/٥/٢٠٢٤، ٤:١٠ م - ",
        "[16:10, 21/05/2024] ",
    ],
)
def test_whatsapp_times_are_read_in_each_locale(save, stamp):
    conversation = read_one(save(f"{stamp}Ines: Hi\n{stamp}Shop: Hello\n{stamp}Ines: Bye\n"), agents=["Shop"])
    assert turns(conversation) == [*EXCHANGE, ("user", "Bye")]
    assert conversation.ended_at == datetime(2024, 5, 21, 16, 10, tzinfo=UTC)


@pytest.mark.parametrize(
    "sender",
    ["~\u202fInes", "\u202a+44 7700 900123\u202c", "🌸 Ines 🌸", "Lee, Ines (home)", 'Ines "Nes" Lee'],
)
def test_a_whatsapp_sender_may_have_any_name(save, sender):
    text = f"21/05/2024, 16:10 - {sender}: Hi\n21/05/2024, 16:11 - Support: Hello\n"
    assert turns(read_one(save(text))) == EXCHANGE


@pytest.mark.parametrize(
    "notice",
    [
        "21/05/2024, 16:10 - Ines added Sam",
        '21/05/2024, 16:10 - Ines changed the subject to "Order: 12"',
        "[21/05/2024, 16:10:00] Ines: \u200eMissed voice call",
        "[21/05/2024, 16:10:00] Support: Messages and calls are end-to-end encrypted.",
    ],
)
def test_a_whatsapp_notice_is_no_turn_and_no_part_of_one(save, notice):
    text = f"{notice}\n21/05/2024, 16:10 - Ines: Hi\n{notice}\n21/05/2024, 16:11 - Support: Hello\n"
    assert turns(read_one(save(text))) == EXCHANGE


def test_a_whatsapp_attachment_and_a_second_line_are_kept(save):
    text = (
        "\u200e[21/05/2024, 16:10:00] Ines: \u200eimage omitted\n"
        "[21/05/2024, 16:11:00] Support: Sorry.\nTotal: 12\n"
    )
    assert turns(read_one(save(text))) == [
        ("user", "\u200eimage omitted"),
        ("assistant", "Sorry.\nTotal: 12"),
    ]


def test_a_log_pasted_into_a_turn_is_not_taken_for_notices(save):
    text = (
        "[2024-05-21 16:10] Customer: It says\n2024-05-21 16:00 - disk full\n"
        "[2024-05-21 16:11] **Agent:** Hello\n"
    )
    assert turns(read_one(save(text))) == [("user", "It says\n2024-05-21 16:00 - disk full"), EXCHANGE[1]]


def post(second, text, thread=None, **more):
    stamps = {"ts": f"16166826{second:02}.000100", "thread_ts": thread and f"16166826{thread:02}.000100"}
    return {"type": "message", "user": "U1", "text": text, **stamps, **more}


def test_a_slack_thread_is_joined_across_days_and_the_rest_of_a_day_is_one_conversation(save, tmp_path):
    save([post(1, "A", 1), post(2, "B"), post(3, "b", bot_id="B1", user="U2")], "help/2021-03-25.json")
    save([post(4, "a", 1, bot_id="B1", user="U2"), post(5, "C", 1, user="U3")], "help/2021-03-26.json")
    thread, rest = read_clean(tmp_path)
    assert turns(thread) == [("user", "A"), ("assistant", "a"), ("user", "C")]
    assert thread.id == "1616682601.000100"
    assert thread.user == "U1"
    assert turns(rest) == [("user", "B"), ("assistant", "b")]


def test_a_slack_api_page_is_put_in_order_and_people_are_cast_by_the_option(save):
    page = {
        "ok": True,
        "messages": [post(2, "Hello", user="U2", user_profile={"real_name": "Sam"}), post(1, "Hi")],
    }
    assert "--agent" in only_problem(save(page)).cause
    assert turns(read_one(save(page), agents=["Sam"])) == EXCHANGE


def test_slack_files_escapes_and_text_in_blocks_are_kept(save):
    blocks = [{"type": "section", "text": {"type": "mrkdwn", "text": "Fixed"}}]
    day = [
        post(1, "a &lt; b", files=[{"name": "log.txt"}]),
        post(2, "", blocks=blocks, bot_id="B1", user="U2"),
    ]
    assert turns(read_one(save(day))) == [("user", "a < b\n[file: log.txt]"), ("assistant", "Fixed")]


def test_a_slack_message_of_an_unknown_kind_is_warned_of(save):
    day = [post(1, "Hi"), post(2, "Hm", subtype="whisper"), post(3, "joined", subtype="channel_join")]
    (conversation,), (problem,) = read_all(save(day), agents=["Sam"])
    assert typed(conversation) == ["Hi"]
    assert roles(conversation) == ["user"]
    assert problem.cause.startswith("item 2: a message of the unknown kind whisper")
