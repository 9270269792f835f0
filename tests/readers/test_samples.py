"""Every sample tells the same story, however it is saved."""

import gzip
import json
import unicodedata
from datetime import UTC, datetime

import pytest

from tests.readers.support import SAMPLE_NAMES, SAMPLES, calls, read_clean, turns

SPOKEN = [
    ("user", "My parcel 4471 is late. It was for the café."),
    ("assistant", "It left the depot today and arrives tomorrow."),
    ("user", "Thanks, that helps."),
    ("assistant", "You're welcome."),
]
WITHOUT_TOOLS = {
    "intercom.json",
    "zendesk.jsonl",
    "slack.json",
    "table.csv",
    "transcript.txt",
    "whatsapp.txt",
}
WITHOUT_TIME = {"anthropic.json", "openai_responses.json", "sharegpt.json"}
WITHOUT_ID = {"anthropic.json", "openai_responses.json", "transcript.txt", "whatsapp.txt"}
WITH_REASONING = {"anthropic", "openai_responses", "chatgpt", "claude_ai", "claude_code", "codex"}
WITH_REASONING |= {"gemini_cli", "qwen_code", "copilot_cli", "atif", "adk", "openclaw", "opencode"}
WITH_OUTCOME = {"native", "langsmith", "langfuse", "zendesk", "intercom"}

WAYS_TO_SAVE = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252", "backslashreplace"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "empty lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "code fence": lambda text: f"```\n{text}```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_each_sample_gives_what_its_format_records(name):
    conversation = read_clean(SAMPLES / name)[0]
    kind = name.partition(".")[0]
    assert [turn for turn in turns(conversation) if turn[0] in ("user", "assistant") and turn[1]] == SPOKEN
    assert calls(conversation) == ([] if name in WITHOUT_TOOLS else [("track", {"parcel": 4471})])
    results = [(m.name, m.content) for m in conversation.messages if m.role == "tool"]
    assert results == ([] if name in WITHOUT_TOOLS else [("track", "In transit, due 26 March")])
    assert conversation.ended_at == (
        None if name in WITHOUT_TIME else datetime(2021, 3, 25, 14, 35, tzinfo=UTC)
    )
    assert conversation.id in ({None} if name in WITHOUT_ID else {"c-4471", "4471", "1616682600.000000"})
    assert conversation.outcome == ("success" if kind in WITH_OUTCOME else None)
    reasoning = [message.reasoning for message in conversation.messages if message.reasoning]
    assert reasoning == (["I should look the parcel up."] if kind in WITH_REASONING else [])


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_the_way_a_file_was_saved_changes_nothing(save, way):
    for name in SAMPLE_NAMES:
        saved = save(WAYS_TO_SAVE[way]((SAMPLES / name).read_text("utf-8")))
        assert read_clean(saved) == read_clean(SAMPLES / name), name


@pytest.mark.parametrize("name", [name for name in SAMPLE_NAMES if ".json" in name])
def test_the_layout_of_json_changes_nothing(save, name):
    text = (SAMPLES / name).read_text("utf-8")
    value = [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)
    records = value if isinstance(value, list) else [value]
    for layout in (
        json.dumps(records),
        json.dumps(records, indent="\t"),
        json.dumps({"exported": "today", "export": {"records": records}}, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in records),
        "".join(json.dumps(record, sort_keys=True) for record in records),
    ):
        assert read_clean(save(layout)) == read_clean(SAMPLES / name)


def test_a_folder_of_mixed_formats_is_read_whole():
    assert len(read_clean(SAMPLES)) == sum(len(read_clean(SAMPLES / name)) for name in SAMPLE_NAMES)
