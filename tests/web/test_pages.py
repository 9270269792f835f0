import html
import json
import re
import shlex
from datetime import UTC, date, datetime, time, timedelta

import pytest
import typer

from extractor.cli import application
from extractor.cli.invocation import RECIPE, REDACTION
from extractor.testing import ScriptedModel
from extractor.web.rendering import Commands
from tests.samples import PARCEL, PASSWORD, chat, written
from tests.web.support import (
    START,
    bare_episode,
    form_value,
    insert_bare,
    remember,
    reshipped,
    uses_of,
    words_on,
)


def follow(client, response, relation):
    return client.get(html.unescape(re.search(rf'rel="{relation}" href="([^"]*)"', response.text)[1]))


def block_on(response, name):
    return html.unescape(re.search(f'<pre id="{name}">(.*?)</pre>', response.text, re.DOTALL)[1])


def listed(response):
    return [int(number) for number in re.findall(r'href="/episodes/e(\d+)', response.text)]


def test_every_screen_of_an_empty_memory_says_what_to_do(memory, connect):
    client = connect(memory)
    db = f"--db {memory.components.catalog.location}"
    assert f"episodes extract chats.jsonl {db}" in words_on(client.get("/"))
    assert "No conversation is pending" in words_on(client.get("/queue"))
    assert "No episodes yet" in words_on(client.get("/episodes"))
    assert f"episodes consolidate {db} --scope 'a b'" in words_on(client.get("/lessons?scope=a b"))
    assert "Nothing waits for review" in words_on(client.get("/review"))
    assert "Nothing would be recalled" in words_on(client.post("/try", data={"situation": "a late parcel"}))


@pytest.mark.parametrize("name", ["extract", "reprocess", "collect", "worker", "consolidate", "sharing"])
def test_a_suggested_command_gets_exactly_the_servers_settings_that_it_has_flags_for(name):
    names = {"db", "app", *RECIPE, *REDACTION} - {"concurrency", "rpm", "tpm"}
    suggested = shlex.split(Commands(dict.fromkeys(names, True)).line(name))
    options = typer.main.get_command(application()).commands[name].params
    assert set(suggested[2:]) == {option.opts[0] for option in options if option.name in names}


def test_the_overview_opens_on_a_scope_with_data_and_retries_its_failures(db, make, connect):
    memory = make(ScriptedModel("no JSON"), db=db)
    memory.extract(PARCEL, conversation_id="broken", scope="shop")
    memory.extract(PARCEL, conversation_id="broken", scope="zoo")
    good = bare_episode(0, "It helped.", scope="shop", outcome="success", usefulness=0.5)
    insert_bare(
        memory, [good, bare_episode(1, "It misled.", scope="shop", outcome="failure", usefulness=-0.25)]
    )
    client = connect(memory)
    page = words_on(client.get("/"))
    assert "2 Mar 2026: 1 success, 1 failure" in page
    assert "Most useful It helped. +0.50 Least useful It misled. −0.25" in page
    assert f"1 conversation failed Retry broken {memory.conversation('broken', scope='shop').reason}" in page
    assert "No worker is running" in words_on(client.post("/retry?scope=shop"))
    assert memory.conversation("broken", scope="shop").status == "pending"
    assert memory.conversation("broken", scope="zoo").status == "failed"


@pytest.mark.parametrize(
    ("stray", "period", "is_shown"),
    [
        (date(2026, 2, 10), "day", True),
        (date(2025, 7, 1), "week", True),
        (date(2022, 1, 1), "month", True),
        (date(1970, 1, 1), "day", False),
        (date(2999, 1, 1), "day", False),
    ],
)
def test_the_chart_takes_the_finest_period_that_fits_and_accounts_for_every_episode(
    memory, connect, stray, period, is_shown
):
    late = datetime(2026, 3, 2, 23, 59, tzinfo=UTC)
    usual = [bare_episode(n, outcome="success", occurred_at=late) for n in range(13)]
    other = bare_episode(13, outcome="failure", occurred_at=datetime.combine(stray, time.min, UTC))
    insert_bare(memory, [*usual, other])
    page = words_on(connect(memory).get("/"))
    assert f"Outcomes by {period} to 2 Mar 2026 Success 13 Partial 0 Failure {int(is_shown)}" in page
    assert ("Not shown: 1 episode of other dates." in page) != is_shown


def test_the_list_pages_both_ways_and_keeps_its_filters(memory, connect):
    insert_bare(memory, [bare_episode(n, outcome=("success", "failure")[n % 2]) for n in range(200)])
    client = connect(memory)
    first = client.get("/episodes?search=parcel&outcome=success&state=&approved=false&first_day=2026-03-02")
    second = follow(client, first, "next")
    third = follow(client, second, "next")
    assert listed(first) + listed(second) + listed(third) == list(range(198, -1, -2))
    assert listed(follow(client, third, "prev")) == listed(second)
    newest = follow(client, second, "prev")
    assert listed(newest) == listed(first)
    assert 'rel="prev"' not in newest.text
    assert 'rel="next"' not in third.text
    one_day = client.get("/episodes?first_day=2026-03-03&last_day=2026-03-03&outcome=failure")
    assert listed(one_day) == list(range(143, 72, -2))
    assert "No episode matches" in words_on(client.get("/episodes?search=zeppelin"))
    assert "100 of the 200" in words_on(second)
    assert "36 of the 200" in words_on(one_day)


def test_the_search_takes_phrases_and_takeaways_and_explains_what_it_cannot_use(folder_memory, connect):
    texts = ["A late\nparcel.", "The parcel is late."]
    insert_bare(folder_memory, [bare_episode(n, text, takeaway=f"Rule{n}") for n, text in enumerate(texts)])
    client = connect(folder_memory)
    for search, expected in {'"late parcel"': [0], "“parcel is” late": [1], "rule1": [1]}.items():
        assert listed(client.get("/episodes", params={"search": search})) == expected

    reversed_days = client.get("/episodes?first_day=2026-03-05&last_day=2026-03-01")
    assert listed(reversed_days) == [1, 0]
    assert "From is later than To" in reversed_days.text
    too_long = client.get("/episodes", params={"search": "a " * 13})
    assert "at most 12 words" in too_long.text
    assert form_value(too_long, "search") == " ".join("a" * 13)
    assert "first_day: Input should be a valid date" in client.get("/episodes?first_day=soon").text


def test_an_episode_shows_its_evidence_and_uses_and_outlives_its_transcript(folder_memory, connect):
    memory = folder_memory
    client = connect(memory)
    episode = remember(memory, PARCEL, ended_at=START)
    memory.recall("my parcel is late", conversation_id="later-chat")
    page = client.get(f"/episodes/{episode.id}")
    assert episode.evidence
    assert re.findall("<mark>(.*?)</mark>", page.text) == [quote.text for quote in episode.evidence]
    assert "later-chat No verdict" in words_on(page)

    memory.prune(keep_transcripts=timedelta())
    page = words_on(client.get(f"/episodes/{episode.id}"))
    assert "The transcript was pruned" in page
    assert episode.evidence[0].text in page


def test_a_replaced_transcript_is_not_marked_as_evidence(folder_memory, connect):
    episode = remember(folder_memory, PARCEL, conversation_id="c")
    folder_memory.submit(PASSWORD, conversation_id="c")
    page = connect(folder_memory).get(f"/episodes/{episode.id}")
    assert "<mark>" not in page.text
    assert "from an earlier extraction" in page.text


def test_a_long_transcript_comes_in_windows(make, connect):
    memory = make("verbatim")
    episode = remember(memory, chat("long " * 10_000, *(f"Turn {number}." for number in range(2, 251))))
    client = connect(memory)
    first, second = (client.get(f"/episodes/{episode.id}{query}").text for query in ("", "?start=201"))
    assert "?start=201" in first
    assert "too long to show" in first
    assert re.findall(r'id="m(\d+)"', first + second) == [str(number) for number in range(1, 251)]


def test_a_recorded_task_shows_its_log_and_links_to_its_lesson(folder_memory, connect):
    with folder_memory.task("Refactor the login", task_id="auth-1") as task:
        lesson = task.mistake(
            task.step("Run the tests", outcome="3 fail"), "Broke a fixture", lesson="Fixtures first"
        )
        episode = task.finish("All pass")
    client = connect(folder_memory)
    page = words_on(client.get(f"/episodes/{episode.id}"))
    assert "Step auth-1#1 Run the tests → 3 fail 3 Mistake auth-1#mistake-1 Broke a fixture" in page
    assert f"{lesson.id} corrects auth-1#1" in page
    assert f'href="/episodes/{episode.id}"' in client.get(f"/lessons/{lesson.id}").text
    assert "Do Fixtures first" in words_on(client.get("/lessons"))
    assert [found["id"] for found in client.get("/v1/lessons?search=fixture").json()["lessons"]] == [
        lesson.id
    ]


def test_try_it_shows_the_exact_prompt_and_records_no_use(make, connect):
    memory = make(ScriptedModel(written()))
    episode = remember(memory, PARCEL, user="ann")
    situation = "user: my parcel is late\r\nassistant: Shall I look?\r\nUser: yes please"
    page = connect(memory).post("/try", data={"situation": situation, "user": "bob"})
    found = memory.recall(chat("my parcel is late", "Shall I look?", "yes please"), user="bob")
    assert block_on(page, "prompt") == found.as_prompt()
    assert f"Why: {found.episodes[0].why}" in words_on(page)
    assert uses_of(memory, episode) == []


@pytest.mark.parametrize(
    "paste",
    ["Customer: my parcel is late\nAgent: Since when?", json.dumps(chat("my parcel is late", "Since when?"))],
)
def test_try_it_says_how_it_read_a_paste_and_what_the_budget_dropped(folder_memory, connect, paste):
    remember(folder_memory, PARCEL)
    client = connect(folder_memory)
    page = words_on(client.post("/try", data={"situation": paste}))
    assert "Read as 2 messages 1 from the user, 1 from the assistant" in page
    assert "Not in the block" not in page
    page = words_on(client.post("/try", data={"situation": paste, "max_tokens": 5, "as_one_message": "true"}))
    assert "Read as one message" in page
    assert "Not in the block: over the budget" in page


def test_try_it_takes_a_large_paste_and_keeps_one_that_it_refuses(folder_memory, connect):
    client = connect(folder_memory)
    assert (
        client.post("/try", data={"situation": "late " * 220_000, "as_one_message": "1"}).status_code == 200
    )
    refused = client.post("/try", data={"situation": "my parcel", "k": "99"})
    assert refused.status_code == 422
    assert "my parcel</textarea>" in refused.text


def test_an_episode_shows_its_takeaway_conduct_and_what_other_users_see(make, connect):
    refusal = written(takeaway="Wait a week first.", outcome="failure", conduct="sound")
    memory = make(ScriptedModel(refusal | {"observation": "Parcel ZX4471 was late.", "personal": ["ZX4471"]}))
    episode = remember(memory, chat("My parcel ZX4471 is late.", "It must be a week late."), user="ann")
    client = connect(memory)
    page = client.get(f"/episodes/{episode.id}")
    shared = block_on(page, "shared")
    assert shared == memory.recall("my parcel is late", user="bob").as_prompt()
    assert "ZX4471" not in shared
    for words in ("Takeaway Wait a week first.", "Conduct Sound", "Recalled as a limit"):
        assert words in words_on(page)

    overview = words_on(client.post("/sharing", data={"sharing": "none"}))
    assert "run episodes sharing depersonalised --db" in overview
    assert "for its own user only" in client.get(f"/episodes/{episode.id}").text


def test_an_episode_from_before_a_pruning_says_why_it_has_no_transcript(folder_memory, connect):
    episode = remember(folder_memory, PARCEL, conversation_id="c", ended_at=START)
    folder_memory.prune(keep_transcripts=timedelta())
    folder_memory.submit(PASSWORD, conversation_id="c", append=True)
    page = connect(folder_memory).get(f"/episodes/{episode.id}").text
    assert "pruned before the conversation went on" in page
    assert PASSWORD[0]["content"] not in page


def test_the_overview_says_how_often_the_model_agreed(folder_memory, connect):
    for name, outcome in (("a", "success"), ("b", "failure")):
        remember(folder_memory, PARCEL, conversation_id=name)
        folder_memory.set_outcome(name, outcome)
    assert "supplied later in 1 of 2 episodes (50%)" in words_on(connect(folder_memory).get("/"))


def test_try_it_shows_next_steps_and_fixes(make, connect):
    memory = make("verbatim")
    for number in range(4):
        remember(memory, reshipped(f"ZX447{number}"), outcome="success")
    client = connect(memory)
    opening, failing, mended = (
        words_on(client.post("/try", data={"situation": json.dumps(reshipped("AB1234")[:length])}))
        for length in (1, 3, 5)
    )
    assert "Next step 1 Source reship(" in mended
    assert "Caution Source reship(" in opening
    assert re.search(r"Fix Source .*needs a loss report first file_report\(", failing)
