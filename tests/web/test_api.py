import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from extractor import SetupError
from extractor.records import Step
from extractor.web.app import Background
from tests.provider import MODEL, refusal
from tests.samples import PARCEL, PASSWORD, chat, wait_for
from tests.web.support import bare_episode, insert_bare, remember, reshipped, uses_of, words_on

PRIVATE = "my-private-words"


def samples(response):
    families = text_string_to_metric_families(response.text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_a_posted_conversation_is_stored_once_however_often_it_is_sent(memory, connect):
    client = connect(memory)
    record = {"id": "tickets/7 ü", "scope": "shop", "messages": PARCEL}
    first, again = (client.post("/v1/conversations", json=record) for _ in range(2))
    assert (first.status_code, again.status_code) == (202, 202)
    assert first.json() == {
        "id": "tickets/7 ü",
        "scope": "shop",
        "status": "pending",
        "reason": None,
        "warnings": [],
    }
    assert client.get(first.headers["Location"]).json()["status"] == "pending"

    memory.drain()
    assert client.post("/v1/conversations", json=record).json()["status"] == "unchanged"
    status = client.get(first.headers["Location"]).json()
    assert status["status"] == "stored"
    assert len(status["episodes"]) == memory.count(scope=None) == 1

    report = {"scope": "shop", "outcome": "failure", "reason": "It was reopened."}
    (episode,) = client.post("/v1/conversations/tickets%2F7%20ü/outcome", json=report).json()["episodes"]
    assert (episode["outcome"], episode["outcome_reason"]) == ("failure", "It was reopened.")


def test_a_conversation_without_an_id_is_known_by_its_content_and_can_wait(folder_memory, connect):
    client = connect(folder_memory)
    posts = [client.post("/v1/conversations?after=600", json={"messages": PARCEL}) for _ in range(2)]
    (name,) = {post.json()["id"] for post in posts}
    waiting = folder_memory.conversation(name)
    assert (waiting.due_at - waiting.submitted_at).total_seconds() == 600


def test_recall_gives_the_library_s_prompt_and_feedback_counts_once(folder_memory, connect):
    client = connect(folder_memory)
    parcel = remember(folder_memory, PARCEL)
    remember(folder_memory, PASSWORD)
    for query in ("my parcel is late", chat("my parcel is late")):
        found = client.post("/v1/recall", json={"query": query, "conversation_id": "now"}).json()
        assert [hit["id"] for hit in found["episodes"]] == [parcel.id]
        assert found["prompt"] == folder_memory.recall(query).as_prompt()
    as_xml = client.post("/v1/recall", json={"query": query, "format": "xml"}).json()["prompt"]
    assert as_xml.startswith("<past_episodes>")
    assert len(client.post("/v1/recall", json={}).json()["episodes"]) == 2

    feedback = {"helpful": True, "conversation_id": "now"}
    scores = {
        client.post(f"/v1/episodes/{parcel.id}/feedback", json=feedback).json()["usefulness"] for _ in "12"
    }
    assert scores == {1 / 3}
    assert [use.conversation_id for use in uses_of(folder_memory, parcel)] == ["now"]


def test_what_is_forgotten_stays_out(folder_memory, connect):
    client = connect(folder_memory)
    episode = remember(folder_memory, PARCEL, conversation_id="c", user="ann")
    assert client.get(f"/v1/episodes/{episode.id}").json() == episode.model_dump(mode="json")
    assert client.post("/v1/forget", json={"user": "ann"}).json()["episodes"] == 1
    assert client.get(f"/v1/episodes/{episode.id}").status_code == 404
    again = client.post("/v1/conversations", json={"id": "c", "messages": PARCEL})
    assert again.json()["status"] == "skipped"


def test_listing_pages_through_every_episode_once_while_new_ones_arrive(memory, connect):
    insert_bare(memory, map(bare_episode, range(20)))
    client = connect(memory)
    seen = []
    cursor = {}
    while cursor.get("cursor", "") is not None:
        page = client.get("/v1/episodes", params={"limit": 7, **cursor}).json()
        seen += [episode["id"] for episode in page["episodes"]]
        cursor = {"cursor": page["next_cursor"]}
        insert_bare(memory, [bare_episode(100 + len(seen))])
    assert seen == [f"e{number:04}" for number in reversed(range(20))]


def test_search_finds_words_in_every_state_and_never_the_record_s_own_keys(memory, connect):
    call = Step(message=1, kind="tool", tool="issue_refund", arguments={"order": "W-77"})
    special = [
        bare_episode(0, "An Error on the invoice.", state="flagged"),
        bare_episode(1, 'A "100%" refund of C:\\bills', state="retired"),
        bare_episode(2, "Посылка опоздала. ÉCHEC", user="ann", tags=["vip"]),
        bare_episode(3, steps=[call], outcome="failure", approved=True),
        bare_episode(4, "An error elsewhere.", scope="other"),
    ]
    insert_bare(memory, special + [bare_episode(number) for number in range(5, 40)])
    client = connect(memory)

    def found(**asked):
        page = client.get("/v1/episodes", params={"limit": 2, **asked}).json()
        return [int(episode["id"][1:]) for episode in page["episodes"]]

    assert found(search="error") == found(search="INVOICE an") == found(state="flagged") == [0]
    assert found(search='"100%"') == found(search="%") == found(search="c:\\b") == [1]
    assert found(search="посылка échec") == found(user="ann") == found(tags="vip") == [2]
    assert found(search="issue_refund w-77") == found(outcome="failure") == found(approved=True) == [3]
    assert found(search="refund") == [3, 1]
    assert found(conversation_id="c1") == found(search="refund", state=["retired", "flagged"]) == [1]
    assert found(until="2026-03-02T01:00:00Z") == [2, 1]
    assert found(search="observation") == found(search="invoice refund") == found(conversation_id="c4") == []


def test_a_bad_request_names_its_field_and_echoes_nothing(folder_memory, connect, caplog):
    client = connect(folder_memory)
    said = chat(PRIVATE)
    cases = [
        ("/v1/conversations", {"turns": said}, "messages"),
        ("/v1/conversations", {"messages": PRIVATE}, "messages"),
        ("/v1/conversations", {"messages": []}, "messages"),
        ("/v1/conversations", {"messages": [*said, {"role": PRIVATE, "content": PRIVATE}]}, "message 2"),
        ("/v1/conversations", {"messages": said, "outcome": PRIVATE}, "outcome"),
        ("/v1/conversations", {"messages": said, "ended_at": PRIVATE}, "ended_at"),
        ("/v1/conversations", {"messages": said, "user": [PRIVATE]}, "user"),
        ("/v1/conversations?scope=acme", {"messages": said}, "scope"),
        ("/v1/recall", {"query": said, "k": PRIVATE}, "k: "),
        ("/v1/recall", {"query": {"text": PRIVATE}}, "query: "),
        ("/v1/recall", {"query": said, "scop": "acme"}, "scop: "),
        ("/v1/forget?scope=acme", {"user": "ann"}, "query string"),
        ("/v1/forget", {}, "a conversation, a user or a scope"),
    ]
    for path, body, field in cases:
        response = client.post(path, json=body)
        assert response.status_code == 422, (path, body)
        assert field in response.json()["detail"]
        assert PRIVATE not in response.text + caplog.text
    assert "cursor" in client.get("/v1/episodes?cursor=soon").json()["detail"]
    assert folder_memory.status().pending == 0


@pytest.mark.parametrize(
    ("content", "kind", "status"),
    [
        (f'{{"messages": ["{PRIVATE}', "application/json", 422),
        ("[" * 100_000, "application/json", 400),
        (b'{"messages": "\xff"}', "application/json", 400),
        (f'{{"messages": ["{PRIVATE}"]}}', "application/x-www-form-urlencoded", 415),
    ],
    ids=["cut off", "too deep", "not UTF-8", "not declared as JSON"],
)
def test_an_unreadable_body_is_refused(folder_memory, connect, content, kind, status):
    response = connect(folder_memory).post(
        "/v1/conversations", content=content, headers={"Content-Type": kind}
    )
    assert response.status_code == status
    assert PRIVATE not in response.json()["detail"]


def test_a_crash_is_logged_without_its_message(folder_memory, connect, caplog, monkeypatch):
    def crash(transcript, **options):
        raise KeyError(transcript.messages[0].content)

    monkeypatch.setattr(folder_memory, "submit", crash)
    response = connect(folder_memory).post("/v1/conversations", json={"messages": chat(PRIVATE)})
    assert response.status_code == 500
    assert "KeyError" in caplog.text
    assert PRIVATE not in response.text + caplog.text


def test_metrics_count_the_memory_and_label_requests_by_route(folder_memory, connect):
    client = connect(folder_memory)
    episode = remember(folder_memory, PARCEL, scope="shop")
    client.post("/v1/conversations", json={"messages": PASSWORD})
    client.get(f"/v1/episodes/{episode.id}")
    found = samples(client.get("/metrics"))
    assert found["episodes_conversations", "pending"] == found["episodes_records", "active"] == 1
    assert found["episodes_model_tokens_total", "input"] == folder_memory.status().input_tokens > 0
    assert found["episodes_http_request_duration_seconds_count", "GET", "/v1/episodes/{id}", "200"] == 1


def test_a_refused_key_shows_everywhere_and_loses_nothing(make, groq, connect):
    groq.script = lambda number, request: refusal(401, "invalid_api_key")
    memory = make(MODEL)
    with pytest.raises(SetupError, match="key"), Background(memory.worker()) as worker:
        client = connect(memory, worker=worker)
        assert client.get("/healthz").json() == {"database": "ok", "worker": "running"}
        client.post("/v1/conversations", json={"messages": PARCEL})
        wait_for(lambda: client.get("/healthz").status_code == 503)
        health, page, metrics = (client.get(path) for path in ("/healthz", "/", "/metrics"))
        later = client.post("/v1/conversations", json={"messages": PASSWORD})
    assert health.json()["worker"] == "halted"
    assert f"The worker has halted. {worker.halt_cause()}" in words_on(page)
    assert samples(metrics)["episodes_worker_halted",] == 1
    assert later.status_code == 202
    assert memory.status().pending == 2


def test_a_broken_database_is_unhealthy_and_never_an_empty_result(make, connect, tmp_path):
    (tmp_path / "db").mkdir()
    (tmp_path / "db/catalog.sqlite").write_text("This is no database. " * 20)
    client = connect(make())
    health = client.get("/healthz")
    assert (health.status_code, health.json()["database"]) == (503, "failing")
    assert client.get("/v1/episodes").status_code == client.get("/").status_code == 503


def test_schemathesis_finds_no_server_error(folder_memory, serve, tmp_path):
    remember(folder_memory, PARCEL)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{serve(folder_memory)}/openapi.json"]
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--seed", "1", "--max-examples", "12", "--phases", "examples,fuzzing"]
    run = subprocess.run(
        [*command, *options, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Tested: 11" in run.stdout


def test_append_adds_the_new_messages_once_and_needs_an_id(folder_memory, connect):
    client = connect(folder_memory)
    for messages in (PARCEL[:2], PARCEL[2:], PARCEL):
        client.post(
            "/v1/conversations?append=true", json={"id": "c", "messages": messages}
        ).raise_for_status()
    assert [message.content for message in folder_memory.transcript("c").messages] == [
        message["content"] for message in PARCEL
    ]
    assert client.post("/v1/conversations?append=true", json={"messages": PARCEL}).status_code == 422


def test_a_usual_spelling_of_the_user_is_read_and_an_unknown_one_is_warned_of(folder_memory, connect):
    client = connect(folder_memory)
    known = client.post("/v1/conversations", json={"id": "a", "messages": PARCEL, "userId": "ann"})
    assert known.json()["warnings"] == []
    assert folder_memory.conversation("a").user == "ann"
    unknown = client.post("/v1/conversations", json={"id": "b", "messages": PARCEL, "tenant_name": "acme"})
    assert "tenant_name" in unknown.json()["warnings"][0]


def test_recall_gives_next_steps_and_fixes_without_another_users_details(make, connect):
    memory = make("verbatim")
    for number in range(4):
        remember(memory, reshipped(f"ZX447{number}"), user=f"u{number}", outcome="success")
    client = connect(memory)
    opening, failing, mended = (
        client.post("/v1/recall", json={"query": reshipped("AB1234")[:length], "user": "bob"})
        for length in (1, 3, 5)
    )
    assert opening.json()["cautions"][0]["failed"]["tool"] == "reship"
    assert mended.json()["next_steps"][0]["tool"] == "reship"
    assert failing.json()["fixes"][0]["steps"][0]["tool"] == "file_report"
    assert opening.json()["episodes"]
    assert "ZX447" not in opening.text + failing.text + mended.text

    asked = {"query": reshipped("AB1234")[:5], "user": "bob"}
    assert client.post("/v1/recall", json=asked | {"tools": ["refund"]}).json()["next_steps"] == []
    assert client.post("/v1/recall", json=asked | {"from_user": "nobody"}).json()["episodes"] == []
