import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extractor import InputError
from extractor.privacy.redact import Redactor
from extractor.readers.messages import decode_messages
from extractor.records import Message
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, chat, on_disk, records, tool_use, written


@pytest.mark.parametrize(
    ("kind", "lead", "value"),
    [
        ("EMAIL", "", "zoë.o+shop@mail.example.org"),
        ("PHONE", "", "+33 1 23 45 67 89"),
        ("PHONE", "", "+14155550132"),
        ("PHONE", "", "(415) 555-0132"),
        ("PHONE", "", "415.555.0132"),
        ("PHONE", "", "07700 900123"),
        ("PHONE", "call me on ", "4155550132"),
        ("CARD", "", "5555-5555-5555-4444"),
        ("CARD", "", "378282246310005"),
        ("IBAN", "", "DE89 3704 0044 0532 0130 00"),
        ("IBAN", "", "BE68 5390 0754 7034"),
        ("NATIONAL_ID", "", "219-09-9999"),
        ("NATIONAL_ID", "", "QQ 12 34 56 C"),
        ("NATIONAL_ID", "passport number ", "X1234567"),
        ("KEY", "", "sk-proj-" + "a1B2" * 8),
        ("KEY", "", "AKIA" + "ABCD2345" * 2),
        ("KEY", "Bearer ", "f00d" * 8),
        ("KEY", "api_key=", "c0ffee" * 5),
    ],
)
def test_details_are_replaced(kind, lead, value):
    assert (
        Redactor().text(f"It is {lead}{value} then. Yes, {lead}{value}.")
        == f"It is {lead}[{kind}_1] then. Yes, {lead}[{kind}_1]."
    )


@pytest.mark.parametrize(
    "text",
    [
        "Order A-1003, order 112-4455667-1234567, order number 4111111111111111 and #2024001234.",
        "It costs $1,299.00, or 1 250 000 for 12, up +15.5 percent.",
        "Fly on 2026-05-20 at 06:00, back 03.06.2026 or 05-06-2026 10 am, flight HAT136.",
        "Version 1.20.3 of task-runner-for-large-projects at 192.168.100.200, id 1766633428123.",
    ],
)
def test_references_prices_and_dates_stay(text):
    assert Redactor().text(text) == text


def test_a_card_is_found_beside_its_expiry_and_spellings_share_a_placeholder():
    text = "4111 1111 1111 1111 12 28, or 4111111111111111; A@x.org, b@x.org, a@x.org"
    assert Redactor().text(text) == "[CARD_1] 12 28, or [CARD_1]; [EMAIL_1], [EMAIL_2], [EMAIL_1]"


PERSON = {
    "name": "Inés Okafor",
    "dob": "1984-04-05",
    "address": {"street": "12 Quince Row", "city": "Leeds"},
    "phone": 7700900123,
}


@pytest.mark.parametrize(
    "result",
    [json.dumps(PERSON), repr(PERSON), "Name: Inés Okafor\nDOB: 1984-04-05\nAddress: 12 Quince Row, Leeds"],
)
def test_labelled_values_are_masked_wherever_they_recur(result):
    said = "I'm inés okafor of 12 Quince Row, born April 5, 1984, flying to Leeds on 2026-05-20."
    messages = decode_messages(
        [*chat(said), *tool_use("look_up", result), ("assistant", "Thanks, Ms Okafor.")]
    )
    (redactor := Redactor()).learn(messages)
    first, _, tool, last = (message.content for message in redactor.messages(messages))

    assert first == "I'm [NAME_1] of [ADDRESS_1], born [BIRTH_DATE_1], flying to Leeds on 2026-05-20."
    assert last == "Thanks, Ms [NAME_1]." and not any(
        text in tool for text in ("Okafor", "Quince", "1984", "7700900")
    )


def test_a_products_name_and_a_month_stay():
    results = tool_use("get_order", {"items": [{"name": "Desk Lamp", "price": 30}], "first_name": "May"})
    messages = decode_messages([*results, ("assistant", "May, your Desk Lamp ships on May 20.")])
    (redactor := Redactor()).learn(messages)
    assert redactor.messages(messages)[-1].content == "[NAME_1], your Desk Lamp ships on May 20."


@given(st.text('0123456789 -+()@.ab{}[]":,\\n', max_size=80))
def test_any_text_can_be_redacted_and_json_stays_json(text):
    redacted = Redactor().value(json.dumps({"note": f"{text}\nkim@example.com"}))
    assert "kim@" not in json.loads(redacted)["note"]


def test_nothing_personal_is_sent_or_stored(make, tmp_path):
    memory = make(redact=lambda text: text.replace("Project Heron", "[PROJECT]"))
    messages = [
        *chat("About Project Heron."),
        *tool_use("mail", "Sent to\nkim@example.com", to="kim@example.com"),
    ]
    memory.extract(messages, metadata={"from": "kim@example.com"})

    sent = memory.chat_model.requests[0][-1].text
    assert sent.count("[EMAIL_1]") == 2 and "[PROJECT]" in sent
    assert not on_disk(tmp_path, "kim@example.com") and not on_disk(tmp_path, "Heron")


def test_redaction_can_be_switched_off_and_a_broken_function_stores_nothing(make):
    messages = chat("Write to kim@example.com.", "I have written.")
    with pytest.raises(InputError, match="redact function"):
        make(redact=lambda text: 1 / 0).submit(messages)
    assert make().status().pending == 0
    assert "kim@example.com" in make(redact=False).extract(messages).episodes[0].situation


def test_forgetting_leaves_no_bytes_even_in_a_busy_db(make, tmp_path):
    memory = make("verbatim")
    secrets = [
        {"id": f"s{n}", "user": "u2", "messages": chat(f"My xylophone {n} broke.", "I have sent one.")}
        for n in range(30)
    ]
    memory.extract_many(record for pair in zip(records(30), secrets, strict=True) for record in pair)
    assert memory.recall("my xylophone broke") and on_disk(tmp_path, "xylophone")

    assert memory.forget(user="u2").episodes == 30
    assert not on_disk(tmp_path, "xylophon") and memory.count() == 30


@pytest.mark.parametrize(
    ("what", "left"),
    [
        ({"conversation_id": "c1"}, {"a/c1", "default/c2"}),
        ({"conversation_id": "c1", "scope": "a"}, {"default/c1", "default/c2"}),
        ({"user": "u1"}, {"default/c2"}),
        ({"user": "u1", "scope": "a"}, {"default/c1", "default/c2"}),
        ({"scope": "default"}, {"a/c1"}),
    ],
)
def test_what_is_forgotten_stays_out_of_the_next_import(memory, what, left):
    logs = [
        {"id": name, "scope": scope, "user": user, "messages": PARCEL}
        for scope, name, user in [("default", "c1", "u1"), ("a", "c1", "u1"), ("default", "c2", "u2")]
    ]
    memory.extract_many(logs)
    memory.forget(**what)

    assert memory.extract_many(logs).skipped == 3 - len(left)
    assert {f"{e.scope}/{e.conversation_id}" for e in memory.list(scope=None)} == left
    assert len(memory.store.search(("episodes",))) == len(left)
    assert memory.extract_many(logs, restore_forgotten=True).stored == 3 - len(left)


def test_a_forgotten_user_can_come_back_but_their_older_logs_cannot(make):
    (memory := make()).forget(user="u1")
    assert memory.extract(PARCEL, user="u1", ended_at=datetime(2021, 1, 1, tzinfo=UTC)).status == "skipped"
    assert memory.extract(PASSWORD, user="u1").status == "stored"
    with pytest.raises(InputError, match="what to forget"):
        memory.forget()


def test_forgetting_during_extraction_wins(db, make, tmp_path):
    def forget_meanwhile(_):
        memory.forget(user="u1")
        return written()

    memory = make(ScriptedModel(forget_meanwhile), db=db)
    assert memory.extract(PARCEL, user="u1").status == "skipped"
    assert memory.count() == 0 and not on_disk(tmp_path, "parcel")


def test_retention_drops_old_transcripts_and_then_old_episodes(memory):
    for name, age in (("old", 400), ("middle", 100), ("new", 1)):
        memory.extract(PARCEL, conversation_id=name, ended_at=datetime.now(UTC) - timedelta(age))

    removed = memory.prune(keep_transcripts=timedelta(30), keep_episodes=timedelta(365))
    assert (removed.conversations, removed.transcripts, removed.episodes) == (1, 2, 1)
    assert memory.transcript("middle") is None and memory.transcript("new").messages
    assert memory.reprocess(force=True).stored == 1 and memory.count() == 2


def test_a_remembered_value_gets_its_old_placeholder():
    redactor = Redactor()
    redactor.remember("[EMAIL_2]", "kim@example.com")
    redactor.remember("[NAME_1]", "Odile Marsh")
    assert redactor.text("Odile: Kim@example.com, lee@example.com") == "[NAME_1]: [EMAIL_2], [EMAIL_3]"


def test_masking_learnt_values_runs_no_other_rule():
    seen = []
    redactor = Redactor(lambda text: seen.append(text) or text)
    redactor.learn([Message(role="tool", name="get_user", content='{"first_name": "Odile"}')])
    stored = [Message(role="user", content="Odile here"), Message(role="user", content="kim@example.com")]
    masked = redactor.mask_learnt(stored)
    assert masked[0].content == "[NAME_1] here"
    assert masked[1] is stored[1]
    assert seen == []
