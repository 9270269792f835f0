import json
import re
from datetime import timedelta

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from extractor import SetupError
from extractor.records import utc_now
from extractor.testing import ScriptedModel
from extractor.web.guard import MAX_BODY_BYTES
from extractor.web.tokens import COOKIE, SESSION, Token, Tokens
from tests.samples import PARCEL, chat
from tests.web.support import EVERYTHING, ONLY_ACME, READER, remember, uses_of

RIVAL_CHAT = chat("My zeppelin parcel is late.", "I have sent another zeppelin.", "Great, thank you.")


def routes_of(client):
    """Every method and path that the app has, the page's too."""
    found = iter_route_contexts(client.app.routes)
    return [
        (method, route.path_format) for route in found for method in route.methods or () if method != "HEAD"
    ]


def test_every_route_but_the_public_ones_needs_a_token(folder_memory, connect):
    for token in ("", "not-the-secret-at-all", f"{ONLY_ACME}:acme"):
        client = connect(folder_memory, token)
        answered = set()
        for method, path in routes_of(client):
            response = client.request(method, path.replace("{id}", "x"), follow_redirects=False)
            is_sent_to_sign_in = response.headers.get("location", "").startswith("/sign-in?")
            if response.status_code != 401 and not is_sent_to_sign_in:
                answered.add(path)
        assert answered == {"/healthz", "/openapi.json", "/sign-in", "/sign-out"}


def test_a_limited_token_reaches_nothing_of_another_scope_by_any_route(make, connect, tmp_path):
    memory = make()
    theirs = remember(memory, RIVAL_CHAT, conversation_id="c", scope="rival", user="ann")
    remember(memory, RIVAL_CHAT, conversation_id="c", user="ann")
    lesson = memory.lessons.add("A zeppelin is late", do="Send another.", source="us", scope="rival")
    make(ScriptedModel("no JSON")).extract(RIVAL_CHAT, conversation_id="zeppelin", scope="rival")
    memory.lessons.add("An airship is late", do="Wait.", source="us", scope="rival")
    retired = memory.retire("airship", scope="rival")
    memory.export_to(tmp_path / "before")
    client = connect(memory, ONLY_ACME)
    names = {"conversations": "c", "lessons": lesson.id, "retirements": retired.id}
    actions = {"lessons": "withdraw", "contradictions": "retire"}
    bodies = {
        "/v1/conversations": {"id": "new", "messages": PARCEL},
        "/v1/conversations/{id}/outcome": {"outcome": "failure"},
        "/v1/recall": {"query": "my parcel is late", "user": "ann"},
        "/v1/forget": {"user": "ann"},
    }
    form = {
        "situation": "my parcel is late",
        "is_on": "true",
        "sharing": "none",
        "outcome": "failure",
        "tags": "x",
    }

    for method, template in routes_of(client):
        kind = template.removeprefix("/v1").split("/")[1]
        path = template.format(id=names.get(kind, theirs.id), action=actions.get(kind))
        for scope in ({}, {"scope": "rival"}):
            if method == "POST" and path.startswith("/v1/"):
                body = bodies[template] | scope if template in bodies else {"helpful": False}
                response = client.post(path, json=body)
            else:
                response = client.request(method, path, params=scope, data=form if method == "POST" else None)
            assert not re.search("zeppelin|rival", response.text, re.IGNORECASE), (method, path)
            allowed = (403, 404) if "{id}" in template else (200, 202, 403, 422)
            is_sent_home = "own_scope" in response.url.params.get("done", "")
            assert is_sent_home or response.status_code in allowed, (method, path)

    assert client.post("/v1/forget", json={"conversation_id": "c"}).json()["conversations"] == 0
    assert client.post("/v1/forget", json={"scope": "rival", "whole_scope": True}).status_code == 403
    metrics = client.get("/metrics").text
    assert re.findall(r"^episodes_(?:conv|rec|model|http).* (?!0\.0$).*", metrics, re.MULTILINE) == [
        'episodes_conversations{status="pending"} 1.0'
    ]
    assert memory.conversation("new", scope="acme").status == "pending"
    memory.export_to(tmp_path / "after")
    before, after = ((tmp_path / name).read_text().splitlines()[1:] for name in ("before", "after"))
    assert set(before[:-1]) <= set(after)
    assert not memory.approved_only
    assert memory.sharing == "depersonalised"


def test_another_scope_s_episode_looks_like_one_that_does_not_exist(folder_memory, connect):
    theirs = remember(folder_memory, PARCEL, scope="rival")
    limited = connect(folder_memory, ONLY_ACME)
    assert connect(folder_memory, EVERYTHING).get(f"/v1/episodes/{theirs.id}").status_code == 200
    hidden = limited.get(f"/v1/episodes/{theirs.id}")
    folder_memory.delete(theirs.id)
    assert (hidden.status_code, hidden.text) == (404, limited.get(f"/v1/episodes/{theirs.id}").text)


def test_a_whole_scope_is_erased_only_when_that_is_spelt_out(folder_memory, connect):
    folder_memory.submit(PARCEL, scope="acme")
    client = connect(folder_memory, ONLY_ACME)
    whole = {"scope": "acme", "whole_scope": True}
    for unclear in ({}, {"whole_scope": True}, {"scope": "acme", "user": None}, whole | {"user": "ann"}):
        assert client.post("/v1/forget", json=unclear).status_code == 422
    assert client.post("/v1/forget", json=whole).json()["conversations"] == 1


def test_signing_in_sets_a_cookie_that_opens_the_page_only(folder_memory, connect):
    client = connect(folder_memory, "")
    assert client.post("/sign-in", data={"token": "wrong"}).status_code == 403
    response = client.post("/sign-in", data={"token": ONLY_ACME, "back": "/review"})
    cookie = response.history[0].headers["set-cookie"]
    assert (response.status_code, response.url.path) == (200, "/review")
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert ONLY_ACME not in cookie
    assert client.get("/?scope=rival").url.params["scope"] == "acme"
    assert client.get("/v1/episodes").status_code == 401
    client.post("/sign-out")
    assert client.get("/").url.path == "/sign-in"


def test_signing_out_ends_that_session_in_every_process_and_no_other(db, make, connect):
    here, elsewhere, colleague = (connect(make(db=db), "") for _ in range(3))
    for client in (here, colleague):
        client.post("/sign-in", data={"token": EVERYTHING})
    copied = {"Cookie": f"{COOKIE}={here.cookies[COOKIE]}"}
    assert elsewhere.get("/", headers=copied).url.path == "/"

    here.post("/sign-out")
    assert elsewhere.get("/", headers=copied).url.path == "/sign-in"
    form = {"is_on": "true"}
    assert elsewhere.post("/review/approved-only", data=form, headers=copied).url.path == "/sign-in"
    assert not make(db=db).approved_only
    assert colleague.get("/").url.path == "/"


def test_a_read_only_token_reads_and_recalls_and_changes_nothing(memory, connect, tmp_path):
    episode = remember(memory, PARCEL, conversation_id="c", scope="acme")
    memory.export_to(tmp_path / "before")
    client = connect(memory, READER)
    for method, template in routes_of(client):
        if method == "POST" and template not in ("/v1/recall", "/try", "/sign-in", "/sign-out"):
            refused = client.post(template.replace("{id}", episode.id))
            assert refused.status_code == 403, template
            assert "read-only" in refused.text, template
    recalled = client.post("/v1/recall", json={"query": "my parcel is late", "conversation_id": "later"})
    assert recalled.json()["episodes"][0]["id"] == episode.id
    assert uses_of(memory, episode) == []
    assert "Retire" in connect(memory, ONLY_ACME).get(f"/episodes/{episode.id}").text
    assert "Retire" not in client.get(f"/episodes/{episode.id}").raise_for_status().text
    memory.export_to(tmp_path / "after")
    before, after = ((tmp_path / name).read_text().splitlines()[1:] for name in ("before", "after"))
    assert before == after


def test_a_limited_token_is_not_told_where_the_db_is(folder_memory, connect):
    folder_memory.submit(PARCEL, scope="acme")
    folder_memory.sharing = "strict"
    operator = connect(folder_memory, EVERYTHING)
    tenant = connect(folder_memory, ONLY_ACME)
    location = folder_memory.components.catalog.location
    for path in ("/", "/queue", "/add", "/lessons"):
        assert location in operator.get(path, params={"scope": "acme"}).text, path
        assert location not in tenant.get(path).raise_for_status().text, path


@pytest.mark.parametrize("back", ["//elsewhere.test", "/\\elsewhere.test", "https://elsewhere.test", "/\t/x"])
def test_signing_in_never_leads_to_another_site(folder_memory, connect, back):
    form = {"token": EVERYTHING, "back": back}
    response = connect(folder_memory, "").post("/sign-in", data=form, follow_redirects=False)
    assert response.headers["location"] == "/"


def test_an_old_altered_or_foreign_cookie_is_refused(folder_memory, connect):
    client = connect(folder_memory, "")
    token = Token(EVERYTHING, None)
    now = utc_now()
    cookies = {
        token.session(now): 200,
        token.session(now - SESSION - timedelta(seconds=1)): 303,
        "9" + token.session(now): 303,
        Token("a-token-that-was-removed", None).session(now): 303,
        EVERYTHING: 303,
    }
    for cookie, status in cookies.items():
        response = client.get("/", headers={"Cookie": f"{COOKIE}={cookie}"}, follow_redirects=False)
        assert response.status_code == status


@pytest.mark.parametrize("entries", [["tiny-secret"], [f"{EVERYTHING}:"], [EVERYTHING, f"{EVERYTHING}:acme"]])
def test_a_weak_or_ambiguous_token_is_refused_without_being_printed(entries):
    with pytest.raises(SetupError) as raised:
        Tokens(entries)
    assert entries[0][:11] not in str(raised.value)


def test_other_websites_can_link_here_and_do_nothing_else(folder_memory, connect):
    client = connect(folder_memory)

    def status(method, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        path = "/review/approved-only" if method == "POST" else "/v1/episodes"
        return client.request(method, path, data={"is_on": "true"}, headers=named).status_code

    for origin in ("http://elsewhere.test", "http://localhost:3000", "null"):
        assert status("POST", origin=origin) == status("GET", origin=origin) == 403
    for site in ("cross-site", "same-site"):
        assert status("POST", sec_fetch_site=site, sec_fetch_dest="document") == 403
        assert status("GET", sec_fetch_site=site, sec_fetch_dest="script") == 403
        assert status("GET", sec_fetch_site=site, sec_fetch_dest="document") == 200
    for host in ("elsewhere.test", "localhost.elsewhere.test", "127.0.0.1.elsewhere.test", "[oops"):
        assert status("POST", host=host, origin=f"http://{host}") == status("GET", host=host) == 403
    assert not folder_memory.approved_only
    assert status("GET", host="[::1]:8321") == status("POST", origin="http://localhost") == 200
    assert folder_memory.approved_only


def test_with_a_token_the_server_answers_under_any_name(folder_memory, connect):
    assert connect(folder_memory, EVERYTHING).get("/v1/episodes", headers={"Host": "memory.test"}).is_success


def test_every_response_forbids_foreign_and_inline_code(folder_memory, connect):
    client = connect(folder_memory)
    for path in ("/", "/nowhere", "/static/page.js", "/v1/episodes"):
        policy = client.get(path).headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert "http" not in policy


def test_the_body_limit_holds_with_and_without_a_declared_length(folder_memory, serve):
    body = json.dumps({"messages": PARCEL}).encode().ljust(MAX_BODY_BYTES)
    with httpx.Client(
        base_url=serve(folder_memory), headers={"Content-Type": "application/json"}, timeout=60
    ) as client:
        for content in (body + b" ", iter([body, b" "])):
            response = client.post("/v1/conversations", content=content)
            assert response.status_code == 413
            assert "10,000,000 bytes" in response.json()["detail"]
        assert folder_memory.status().pending == 0
        assert client.post("/v1/conversations", content=iter([body])).status_code == 202
