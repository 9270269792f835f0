import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extractor import InputError
from extractor.privacy.redact import Redactor
from extractor.readers.messages import decode_messages
from extractor.records import Message
from tests.samples import chat, on_disk, tool_use


def redacted_texts(conversation, redaction=True):
    """The text of each message, once the redactor has learnt the labelled values of them all."""
    messages = decode_messages(conversation)
    redactor = Redactor(redaction)
    redactor.learn(messages)
    return [message.content for message in redactor.messages(messages)]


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
    template = "It is {0} then. Yes, {0}."
    assert Redactor().text(template.format(lead + value)) == template.format(f"{lead}[{kind}_1]")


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
    conversation = [*chat(said), *tool_use("look_up", result), ("assistant", "Thanks, Ms Okafor.")]

    first, _, tool, last = redacted_texts(conversation)

    assert first == "I'm [NAME_1] of [ADDRESS_1], born [BIRTH_DATE_1], flying to Leeds on 2026-05-20."
    assert last == "Thanks, Ms [NAME_1]."
    for value in ("Okafor", "Quince", "1984", "7700900"):
        assert value not in tool


def test_a_products_name_and_a_month_stay():
    results = tool_use("get_order", {"items": [{"name": "Desk Lamp", "price": 30}], "first_name": "May"})
    *_, reply = redacted_texts([*results, ("assistant", "May, your Desk Lamp ships on May 20.")])
    assert reply == "[NAME_1], your Desk Lamp ships on May 20."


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
    assert sent.count("[EMAIL_1]") == 2
    assert "[PROJECT]" in sent
    assert on_disk(tmp_path, "About [PROJECT].")
    assert not on_disk(tmp_path, "kim@example.com")
    assert not on_disk(tmp_path, "Heron")


def test_a_broken_redact_function_stores_nothing(make):
    messages = chat("Write to kim@example.com.", "I have written.")
    with pytest.raises(InputError, match="redact function"):
        make(redact=lambda text: 1 / 0).submit(messages)
    assert make().status().pending == 0


def test_redaction_can_be_switched_off(make):
    messages = chat("Write to kim@example.com.", "I have written.")
    assert "kim@example.com" in make(redact=False).extract(messages).episodes[0].situation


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
    with_name, with_email = redactor.mask_learnt(stored)
    assert with_name.content == "[NAME_1] here"
    assert with_email is stored[1]
    assert seen == []


def masked(said, *results, redaction=True):
    """What the user said, as it is redacted in a conversation where a tool then returns these results."""
    look_ups = [message for result in results for message in tool_use("look_up", result)]
    return redacted_texts([("user", said), *look_ups], redaction)[0]


DETAILS = [
    ("EMAIL", "kim.o@example.com"),
    ("EMAIL", "o'neill@example.co.uk"),
    ("PHONE", "+8613800138000"),
    ("PHONE", "415-555-0132"),
    ("CARD", "4111111111111111"),
    ("CARD", "5555 5555 5555 4444"),
    ("IBAN", "DE89370400440532013000"),
    ("NATIONAL_ID", "219-09-9999"),
    ("NATIONAL_ID", "11010519491231002X"),
    ("KEY", "gsk_" + "a1B2" * 8),
]
SURROUNDINGS = [
    "请用{}并取消", "口座は{}です", "บัตร{}ครับ", "번호는{}입니다", "7,{},42", "7;{};42",
    "({})", "<{}>", "**{}**", "well...{}!", "a/{}/b", "see—{}—ok", "「{}」、", r"a\n{}\nb", "|{}|",
]  # fmt: skip


@pytest.mark.parametrize(("kind", "value"), DETAILS)
def test_a_detail_is_found_whatever_it_touches(kind, value):
    found = [Redactor().text(text.format(value)) for text in SURROUNDINGS]
    assert found == [text.format(f"[{kind}_1]") for text in SURROUNDINGS]


@pytest.mark.parametrize(("kind", "value"), DETAILS)
def test_full_width_characters_and_special_spaces_share_the_placeholder(kind, value):
    wide = "".join("\u3000" if letter == " " else chr(ord(letter) + 0xFEE0) for letter in value)
    unbreakable = value.replace(" ", "\u00a0").replace("-", "\u2011")
    assert Redactor().text(f"{value} or {wide} or {unbreakable}") == " or ".join([f"[{kind}_1]"] * 3)


def test_numbers_in_a_row_are_told_apart():
    text = "4111111111111111 5555555555554444, 415-555-0132/415-555-0133, +44 20 7946 0958 12 people"
    assert Redactor().text(text) == "[CARD_1] [CARD_2], [PHONE_1]/[PHONE_2], [PHONE_3] 12 people"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("Authorization: Basic {}", "b2RpbGU6b3BlbiBzZXNhbWU="),
        ("amqp://:{}@queue:5672", "tinyowl"),
        ("postgres://app:{}@db/main", "p@ss:w0rd"),
        ("curl -u odile:{} localhost", "tinyowl"),
        ("SMTP_PASSWORD={} make run", "summer"),
        ("DB_PASS={}", "GreenTeapot"),
        ("PGPASSWORD={} psql", "green_teapot"),
        ("CLIENT_SECRET={}", "teapotteapot"),
        ("login --password {} --force", "tinyowl"),
        ("connect(password='{}', port=1)", "a b, c"),
        ("?password={}&next=home", "x9!"),
        ("<password>{}</password>", "tiny owl"),
        ("Password: {}", "correct horse paper clip"),
        ("  password: {}", "12345"),
        ("My password is {}.", "summer"),
        ("My password is {} and it fails.", "Tr0ub4dor&3"),
        ("The password for the portal is {}, I think.", "tinyowl"),
        ("Set the password to {} now.", "GreenTeapot"),
        ("Use password {} there.", "hunter22"),
        ("我的密码是{}请帮我", "abc123"),
        ("Mi contraseña es {}.", "gatito"),
        ("My PIN is {}.", "0420"),
    ],
)
def test_a_labelled_secret_of_any_shape_is_replaced(template, secret):
    assert Redactor().text(template.format(secret)) == template.format("[KEY_1]")
    assert Redactor().text(template.format("[KEY_1]")) == template.format("[KEY_1]")


def test_a_private_key_ends_where_its_block_ends():
    block = "-----BEGIN PGP PRIVATE KEY BLOCK-----\nVersion: 2.1 (demo)\n\n" + "dGVhcG90" * 8
    assert Redactor().text(f"{block}\n=ab\n-----END PGP PRIVATE KEY BLOCK----- is mine") == "[KEY_1] is mine"
    assert Redactor().text("-----BEGIN PRIVATE KEY-----\n" + "dGVhcG90" * 8 + " is cut") == "[KEY_1] is cut"


def test_a_password_given_to_a_tool_is_masked_where_it_was_typed():
    messages = decode_messages(
        [("user", "Try tiny owl 7."), *tool_use("log_in", "ok", password="tiny owl 7")]
    )
    first, call, _ = Redactor().messages(messages)
    assert first.content == "Try [KEY_1]."
    assert call.tool_calls[0].arguments == {"password": "[KEY_1]"}


@pytest.mark.parametrize(
    "text",
    [
        "git clone git@example.org:team/app.git, then icon@3x.webp and react@18.2.0",
        "+@pytest.mark.slow and y = a@b.transpose() and +1.2345678 and 0.4111111111111111",
        "npm_config_registryTimeout, hf_hub_download_with_retries and sk-learn-getting-started",
        "def log_in(password: str, token=self.access_token_value): connect(password=password)",
        "password = request.form['password']; password=getpass(); PASSWORD=${DB_PASSWORD} PWD=/srv/app",
        "My password is wrong. The password is expired, and the password was not accepted.",
        "To reset your password: open the settings. Enter your password to continue.",
        '{"boarding_pass": "ready", "has_password": "true", "pwd": "/srv/app"} and first_pass=done',
        "Basic economy, basic authentication and /orders/4111111111111111 and ORD-415-555-0132",
    ],
)
def test_code_and_talk_of_secrets_stay(text):
    assert Redactor().text(text) == text


def test_the_everyday_words_of_a_name_stay_in_prose():
    said = "The Garden Shed called. Garden tools? Will and Stone will lay a stone. Will you?"
    assert masked(said, {"customer_name": "The Garden Shed", "contact_name": "Will Stone"}) == (
        "[NAME_1] called. Garden tools? [NAME_2] and [NAME_2] will lay a stone. Will you?"
    )


@pytest.mark.parametrize("name", ["Build Image", "The Zephyr", "Weekly Report"])
def test_a_title_is_not_taken_for_a_name(name):
    assert masked(f"Look at {name}.", {"name": name}) == f"Look at {name}."


def test_names_are_found_in_text_without_spaces():
    result = {"姓名": "林雨桐", "first_name": "Odile"}
    assert masked("我是林雨桐，Odile是我同事", result) == "我是[NAME_1]，[NAME_2]是我同事"


@pytest.mark.parametrize("gap", [",", ";", "\t", " | "])
def test_a_tables_header_labels_its_cells(gap):
    table = "id,name,phone,plan\n7,Odile Marsh,4155550132,Gold".replace(",", gap)
    assert masked(f"Import this:\n{table}").endswith("7,[NAME_1],[PHONE_1],Gold".replace(",", gap))


@pytest.mark.parametrize(
    "shape",
    [
        lambda start, end, kind: (start, end, kind),
        lambda start, end, kind: {"start": start, "end": end, "entity_group": kind},
        lambda start, end, kind: SimpleNamespace(start=start, end=end, entity_type=kind, score=0.9),
        lambda start, end, kind: SimpleNamespace(start=0, end=1, start_char=start, end_char=end, label_=kind),
    ],
)
def test_a_detectors_spans_are_numbered_with_ours(shape):
    def detect(text):
        for kind, regex in (("PERSON", "Bruno Vance"), ("blood type", r"AB\+")):
            yield from (shape(*match.span(), kind) for match in re.finditer(regex, text))

    result = {"first_name": "Odile", "note": "Ask Bruno Vance"}
    said = masked("Odile and Vance are AB+.", result, redaction=detect)
    assert said == "[NAME_1] and [NAME_2] are [BLOOD_TYPE_1]."


def test_a_detectors_spans_leave_placeholders_whole():
    redactor = Redactor(lambda text: [(0, len(text), "NOTE"), (2, 9, "OTHER")])
    assert redactor.text("Ask kim@example.com today") == "[NOTE_1] [EMAIL_1] [NOTE_2]"


@pytest.mark.parametrize(
    ("result", "problem"),
    [(None, "text or spans"), (["Odile"], "not a span"), ([(0, 99, "NAME")], "0 to 99")],
)
def test_a_detectors_bad_answer_is_explained_without_the_text(result, problem):
    with pytest.raises(InputError, match=problem) as raised:
        Redactor(lambda text: result).text("Odile")
    assert "Odile" not in str(raised.value)
