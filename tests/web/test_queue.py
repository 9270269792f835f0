import gzip
import json

import pytest

from extractor.testing import ScriptedModel
from extractor.web.app import Background
from extractor.web.pages import uploads
from tests.provider import MODEL, refusal
from tests.samples import PARCEL, chat, on_disk, records, wait_for
from tests.web.support import ONLY_ACME, words_on

TROUBLES = {
    "503": (refusal(503), "HTTP 503"),
    "429": (refusal(429, "rate_limit_exceeded", "Please try again in 4m."), "HTTP 429"),
    "400": (refusal(400), "HTTP 400"),
    "401": (refusal(401, "invalid_api_key"), "has halted"),
    "daily": (
        refusal(429, "rate_limit_exceeded", "tokens per day (TPD). Please try again in 1h."),
        "daily limit",
    ),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_trouble_shows_with_its_next_try_and_trying_now_ends_it(db, make, groq, connect, trouble, is_waiting):
    refused, cause = TROUBLES[trouble]
    groq.script = lambda *_: refused
    memory = make(MODEL, db=db)
    memory.submit(PARCEL, conversation_id="held-up")
    with Background(memory.worker()) as background:
        client = connect(memory, worker=background)
        assert trouble not in ("401", "daily") or is_waiting.wait(120)
        wait_for(lambda: (noted := memory.status().trouble) and noted.next_try_at and memory.status().workers)
        overview = words_on(client.get("/"))
        assert cause in overview
        assert "next try" in overview.lower()
        assert "Try now" in overview
        assert "held-up" in client.get("/queue").text

        groq.script = None
        client.post("/retry")
        wait_for(lambda: memory.count() and not background.halt_cause())
        assert 'role="alert"' not in client.get("/").text


def test_the_queue_gives_every_reason_and_retries_one_conversation(db, make, connect):
    memory = make(ScriptedModel("no JSON"), db=db)
    failed = [memory.extract(PARCEL, conversation_id=name) for name in ("one", "two")]
    skipped = memory.extract(chat("Hello?"), conversation_id="unanswered")
    client = connect(memory)
    assert f"two {failed[1].reason}" in words_on(client.get("/queue"))
    assert f"unanswered {skipped.reason}" in words_on(client.get("/queue?tab=skipped"))
    page = words_on(client.post("/retry", data={"conversation": "one", "then": "/queue"}))
    assert "Pending 1 Failed 1 Skipped 1" in page
    assert "No worker is running" in page


def add(client, content, name="chats.jsonl", **form):
    return client.post("/add", files={"file": (name, content)}, data=form)


def lines(*items):
    return "".join(json.dumps(item) + "\n" for item in items).encode()


def test_a_file_is_priced_and_accounted_for_before_anything_is_stored(make, groq, connect, tmp_path):
    memory = make(MODEL)
    client = connect(memory)
    content = gzip.compress(lines(*records(2)) + b"{broken\n")
    page = words_on(add(client, content, "../chats.jsonl.gz"))
    assert "holds 2 conversations Queue 2 conversations" in page
    assert "about 2 calls" in page
    assert "at list price" in page
    assert "Left out _chats.jsonl.gz:3" in page
    assert groq.requests == []
    assert not on_disk(tmp_path, "Parcel 1 is late")

    assert "Queued 2 conversations" in words_on(add(client, content, step="queue"))
    assert memory.status().pending == 2
    assert on_disk(tmp_path, "Parcel 1 is late")


def test_the_options_say_how_a_table_is_read(folder_memory, connect):
    table = b"k,who,what\n1,Sam,Can I help?\n1,Kim,My parcel is late.\n1,Sam,It comes today.\n"
    columns = "conversation=k, speaker=who, text=what"
    client = connect(folder_memory)
    page = words_on(add(client, table, "chats.csv", columns=columns, agent="Sam"))
    assert "1 Assistant Sam Can I help? 2 User Kim My parcel is late." in page
    assert "part=heading" in add(client, table, "chats.csv", columns="who").text


def test_a_heading_and_an_agents_name_may_hold_a_comma(folder_memory, connect):
    table = b'k,who,"what, plain"\n1,"Lee, Sam",Can I help?\n1,Kim,My parcel is late.\n'
    columns = "conversation=k, text=what, plain, speaker=who"
    page = words_on(add(connect(folder_memory), table, "chats.csv", columns=columns, agent="Lee, Sam"))
    assert "1 Assistant Lee, Sam Can I help? 2 User Kim My parcel is late." in page


def test_a_file_reaches_only_the_tokens_scope(folder_memory, connect):
    ours, theirs = records(2)
    page = add(connect(folder_memory, ONLY_ACME), lines(ours, theirs | {"scope": "rival"}), step="queue")
    assert "a scope that this token does not open" in page.text
    assert folder_memory.status(scope="acme").pending == folder_memory.status().pending == 1


def test_a_file_with_too_much_in_it_is_refused_whole(folder_memory, connect, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_CONVERSATIONS", 2)
    refused = add(connect(folder_memory), lines(*records(3)), step="queue")
    assert "Use the command line" in refused.text
    assert folder_memory.status().pending == 0


def test_an_empty_conversation_is_skipped_and_the_rest_is_read(folder_memory, connect):
    first, second = records(2)
    page = add(connect(folder_memory), lines(first, {"id": "unused", "messages": []}, second))
    assert "Queue 2 conversations" in words_on(page)
    assert "Skipped: 1" in words_on(page)


def test_a_used_up_budget_is_named(make, groq, connect):
    memory = make(MODEL)
    memory.daily_budget = 0
    memory.extract(PARCEL)
    assert "Today’s budget is used up, so work waits" in words_on(connect(memory).get("/"))
