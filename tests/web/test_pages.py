import html
import re
from datetime import date, timedelta

from pydantic import BaseModel

from extractor.testing import ScriptedModel
from extractor.web.pages.chart import MAX_BARS, chart
from tests.samples import PARCEL, PASSWORD, chat, written
from tests.web.support import START, bare_episode, form_value, insert_bare, remember, words_on


def follow(client, response, relation):
    return client.get(html.unescape(re.search(rf'rel="{relation}" href="([^"]*)"', response.text)[1]))


def listed(response):
    return [int(number) for number in re.findall(r'href="/episodes/e(\d+)"', response.text)]


def test_every_screen_of_an_empty_memory_says_what_to_do(memory, connect):
    client = connect(memory)
    assert "episodes extract chats.jsonl" in words_on(client.get("/"))
    assert "No episodes yet" in words_on(client.get("/episodes"))
    assert "episodes consolidate --scope 'a b'" in words_on(client.get("/lessons?scope=a b"))
    assert "Nothing waits for review" in words_on(client.get("/review"))
    assert "Nothing would be recalled" in words_on(client.post("/try", data={"situation": "a late parcel"}))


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
    assert [memory.conversation("broken", scope=scope).status for scope in ("shop", "zoo")] == [
        "pending",
        "failed",
    ]


def test_the_chart_takes_the_finest_period_that_fits_and_accounts_for_every_episode():
    for first, last, period in [
        (date(2026, 3, 1), date(2026, 3, 20), "day"),
        (date(2026, 1, 1), date(2026, 9, 1), "week"),
        (date(1970, 1, 1), date(2026, 9, 1), "month"),
        (date.min, date(1, 1, 2), "day"),
        (date.min, date.max, "month"),
    ]:
        drawn = chart({(first, "failure"): 3, (last, "success"): 130})
        assert (drawn.period, drawn.top, drawn.bars[-1].counts) == (period, 160, {"success": 130})
        assert len(drawn.bars) <= MAX_BARS
        assert drawn.totals["failure"] + drawn.earlier == 3
        assert period != "week" or {bar.first_day.weekday() for bar in drawn.bars} == {0}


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
    assert 'rel="prev"' not in newest.text and 'rel="next"' not in third.text
    one_day = client.get("/episodes?first_day=2026-03-03&last_day=2026-03-03&outcome=failure")
    assert listed(one_day) == list(range(143, 72, -2))
    assert "No episode matches" in words_on(client.get("/episodes?search=zeppelin"))


def test_an_episode_shows_its_evidence_and_uses_and_outlives_its_transcript(folder_memory, connect):
    memory, client = folder_memory, connect(folder_memory)
    episode = remember(memory, PARCEL, ended_at=START)
    memory.recall("my parcel is late", conversation_id="later-chat")
    page = client.get(f"/episodes/{episode.id}")
    assert re.findall("<mark>(.*?)</mark>", page.text) == [quote.text for quote in episode.evidence]
    assert "later-chat No verdict" in words_on(page)

    memory.prune(keep_transcripts=timedelta())
    page = words_on(client.get(f"/episodes/{episode.id}"))
    assert "The transcript was pruned" in page and episode.evidence[0].text in page


def test_a_replaced_transcript_is_not_marked_as_evidence(folder_memory, connect):
    episode = remember(folder_memory, PARCEL, conversation_id="c")
    folder_memory.submit(PASSWORD, conversation_id="c")
    page = connect(folder_memory).get(f"/episodes/{episode.id}")
    assert "<mark>" not in page.text and "from an earlier extraction" in page.text


def test_a_long_transcript_comes_in_windows(make, connect):
    memory = make("verbatim")
    episode = remember(memory, chat("long " * 10_000, *(f"Turn {number}." for number in range(2, 251))))
    client = connect(memory)
    first, second = (client.get(f"/episodes/{episode.id}{query}").text for query in ("", "?start=201"))
    assert "?start=201" in first and "too long to show" in first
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


def test_correcting_retiring_restoring_and_forgetting_reach_recall(folder_memory, connect):
    memory, client = folder_memory, connect(folder_memory)
    episode = remember(memory, PARCEL)

    def after(action, **form):
        assert client.post(f"/episodes/{episode.id}/{action}", data=form).status_code == 200
        found = memory.recall("my parcel is late")
        return len(found.episodes), len(found.warnings)

    assert after("outcome", outcome="failure") == (0, 1)
    assert after("retire") == (0, 0)
    assert after("restore") == (0, 1)
    assert after("forget") == (0, 0)
    assert memory.status().stored == 0


def test_text_that_changed_meanwhile_is_neither_approved_nor_overwritten(folder_memory, connect):
    client, episode = connect(folder_memory), remember(folder_memory, PARCEL)
    form = {"seen": form_value(client.get(f"/episodes/{episode.id}"), "seen"), "content.result": "Mine."}
    theirs = folder_memory.update(episode.id, {"result": "Theirs."})
    assert client.post(f"/episodes/{episode.id}/approve", data=form).status_code == 409
    refused = client.post(f"/episodes/{episode.id}/edit", data=form)
    assert (refused.status_code, folder_memory.get(episode.id)) == (409, theirs)
    assert "Mine.</textarea>" in refused.text


def test_an_edit_takes_json_fields_keeps_a_refused_draft_and_ignores_line_endings(make, connect):
    class Case(BaseModel):
        problem: str
        parts: list[str]

    memory = make(ScriptedModel({"problem": "A parcel was late.", "parts": ["box"]}), schema=Case)
    episode = memory.update(remember(memory, PARCEL).id, {"problem": "Late.\nVery."}, tags=["a, b"])
    client = connect(memory)

    def save(parts):
        seen = form_value(client.get(f"/episodes/{episode.id}?edit=true"), "seen")
        form = {"seen": seen, "content.problem": "Late.\r\nVery.", "content.parts": parts, "tags": "a, b"}
        return client.post(f"/episodes/{episode.id}/edit", data=form)

    for wrong in ("box, lid", "7"):
        refused = save(wrong)
        assert refused.status_code == 422 and f"{wrong}</textarea>" in refused.text
    assert save('["box", "lid"]').status_code == 200
    saved = memory.get(episode.id)
    assert (saved.content, saved.tags) == ({"problem": "Late.\nVery.", "parts": ["box", "lid"]}, ["a, b"])


def test_try_it_shows_the_exact_prompt_and_records_no_use(make, connect):
    memory = make(ScriptedModel(written()))
    episode = remember(memory, PARCEL, user="ann")
    situation = "user: my parcel is late\r\nassistant: Shall I look?\r\nUser: yes please"
    page = connect(memory).post("/try", data={"situation": situation, "user": "bob"})
    found = memory.recall(chat("my parcel is late", "Shall I look?", "yes please"), user="bob")
    assert (
        html.unescape(re.search('<pre id="prompt">(.*?)</pre>', page.text, re.DOTALL)[1]) == found.as_prompt()
    )
    assert f"Why: {found.episodes[0].why} It is from another user (ann)" in words_on(page)
    assert memory.admin.browse.uses_of(episode.id, 5) == []
