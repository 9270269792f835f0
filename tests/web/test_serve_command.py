import json
import os
import socket
import sys

import httpx
import pytest

from tests.samples import PARCEL, start, wait_for
from tests.web.support import EVERYTHING, ONLY_ACME


def test_serve_extracts_what_is_posted_and_stops_cleanly(tmp_path):
    environment = os.environ | {"EPISODES_TOKENS": f"{EVERYTHING} '{ONLY_ACME}:acme shop'"}
    options = ("--port", 0, "--model", "verbatim", "--json")
    with start("serve", *options, cwd=tmp_path, env=environment) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert url.startswith("http://127.0.0.1:")
            assert httpx.get(f"{url}/v1/episodes", timeout=60).status_code == 401
            empty = httpx.get(url, headers={"Authorization": f"Bearer {EVERYTHING}"}, timeout=60)
            assert f"chats.jsonl --db {tmp_path / '.episodes'} --model verbatim<" in empty.text
            with httpx.Client(
                base_url=url, headers={"Authorization": f"Bearer {ONLY_ACME}"}, timeout=60
            ) as client:
                accepted = client.post("/v1/conversations", json={"messages": PARCEL})
                assert accepted.json()["scope"] == "acme shop"
                wait_for(lambda: client.get(accepted.headers["Location"]).json()["status"] == "stored")
                assert client.get("/v1/episodes?search=parcel").json()["episodes"]
        finally:
            server.terminate()
            _, log = server.communicate()
    assert server.returncode == 0
    assert "parcel" not in log
    assert ONLY_ACME not in log


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ([], ["GROQ_API_KEY", "--model verbatim", "--no-worker"]),
        (["--no-worker", "--host", "0.0.0.0"], ["needs a token", "EPISODES_TOKENS"]),
        (["--no-worker", "--token", "short"], ["16 or more"]),
        (["--no-worker", "--keep-transcripts", "30d"], ["episodes prune"]),
    ],
)
def test_a_wrong_set_up_is_told_the_way_out_and_creates_nothing(episodes, tmp_path, options, advice):
    run = episodes("serve", "--port", 0, *options)
    assert run.code == 2
    assert all(words in run.err for words in advice), run.err
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_is_reported(episodes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = episodes("serve", "--no-worker", "--port", taken.getsockname()[1])
    assert run.code == 2
    assert "Choose another --port" in run.err


def test_a_missing_extra_is_named(episodes, monkeypatch):
    monkeypatch.delitem(sys.modules, "extractor.web.app")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    run = episodes("serve")
    assert run.code == 2
    assert ".[web]" in run.err
