import asyncio
import json
import os
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

from extractor import SetupError
from extractor.agents.mcp import create_server
from tests.provider import MODEL, refusal
from tests.samples import PARCEL, PASSWORD, chat, start, tool_use, wait_for

PRIVATE = "my-private-words"


def call(server, tool, **arguments):
    async def once():
        async with Client(server) as client:
            return await client.call_tool(tool, arguments)

    return asyncio.run(once())


def test_a_real_client_submits_recalls_and_gives_feedback_over_stdio(make, tmp_path):
    memory = make("verbatim")
    options = ["--db", str(tmp_path / "db"), "--scope", "acme", "--user", "ann", "--model", "verbatim"]
    server = StdioServerParameters(
        command=sys.executable, args=["-m", "extractor", "mcp", *options], env=dict(os.environ)
    )

    async def converse():
        async with Client(server) as client:
            tools = (await client.list_tools()).tools
            assert [tool.name for tool in tools] == ["recall", "submit_conversation", "give_feedback"]
            assert not any({"scope", "user"} & tool.input_schema["properties"].keys() for tool in tools)
            submitted = await client.call_tool(
                "submit_conversation", {"messages": PARCEL, "outcome": "success"}
            )
            assert "a worker will extract" in submitted.structured_content["note"]
            await asyncio.to_thread(wait_for, lambda: memory.count(scope="acme", user="ann"))
            await asyncio.to_thread(wait_for, lambda: not memory.status().unpublished)
            found = (await client.call_tool("recall", {"query": "my parcel is late"})).structured_content
            await client.call_tool(
                "give_feedback", {"episode_id": found["episodes"][0]["id"], "helpful": True}
            )
            return found

    found = asyncio.run(converse())
    assert "I have sent a replacement." in found["prompt"]
    assert memory.get(found["episodes"][0]["id"]).usefulness > 0


def test_stdout_holds_only_protocol_and_without_a_model_conversations_wait(tmp_path):
    app = "from extractor import EpisodeManager\nprint('Loading.')\nmemory = EpisodeManager()\n"
    (tmp_path / "noisy.py").write_text(app)
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    submit = {"name": "submit_conversation", "arguments": {"messages": PARCEL}}
    requests = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": submit},
    ]
    with start("mcp", "--app", "noisy:memory", cwd=tmp_path, stdin=subprocess.PIPE) as server:
        replies = []
        for request in requests:
            print(json.dumps({"jsonrpc": "2.0", **request}), file=server.stdin, flush=True)
            replies += [json.loads(server.stdout.readline())] if "id" in request else []
        rest, log = server.communicate()
    assert "waits for `episodes worker`" in replies[1]["result"]["structuredContent"]["note"]
    assert (rest, server.returncode) == ("", 0)
    assert "Loading." in log
    assert "GROQ_API_KEY" in log


def test_the_tools_reach_nothing_of_another_scope(make):
    memory = make()
    (theirs,) = memory.extract(PARCEL, scope="rival").episodes
    server = create_server(memory, "acme")
    found = call(server, "recall", query="my parcel is late", scope="rival").structured_content
    assert found == {"prompt": "Nothing similar is in memory.", "episodes": [], "takeaways": []}
    refused = call(server, "give_feedback", episode_id=theirs.id, helpful=False)
    assert refused.is_error
    assert f"There is no episode {theirs.id} in scope acme" in refused.content[0].text
    call(server, "submit_conversation", messages=PASSWORD, scope="rival")
    assert memory.get(theirs.id) == theirs
    assert [memory.status(scope=scope).pending for scope in ("acme", "rival")] == [1, 0]


def test_another_user_s_values_never_reach_the_calling_model(make):
    memory = make("verbatim")
    messages = [
        *chat("My parcel is late."),
        *tool_use("track", "lost", order="KQ-72291"),
        *chat("Well?", "Resent."),
    ]
    memory.extract(messages, user="bob", outcome="success")
    memory.extract(PARCEL, user="bob", outcome="success")
    own, other = (
        call(create_server(memory, "default", user), "recall", query="my parcel is late")
        for user in ("bob", "ann")
    )
    assert "72291" in own.model_dump_json()
    assert "72291" not in other.model_dump_json()
    assert [len(found.structured_content["episodes"]) for found in (own, other)] == [2, 2]
    assert "track(order" in other.structured_content["prompt"]


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"turns": chat(PRIVATE)}, "messages"),
        ({"messages": [{"role": "pilot", "content": PRIVATE}]}, "message 1"),
    ],
)
def test_a_bad_call_names_its_field_and_echoes_nothing(make, caplog, arguments, field):
    refused = call(create_server(make(), "default"), "submit_conversation", **arguments)
    assert refused.is_error
    assert field in refused.content[0].text
    assert PRIVATE not in refused.model_dump_json() + caplog.text


def test_a_submitter_is_told_once_the_worker_has_halted(make, groq):
    groq.script = lambda number, request: refusal(401, "invalid_api_key")
    memory = make(MODEL)
    memory.submit(PARCEL)
    with pytest.raises(SetupError), memory.worker() as worker:
        worker.wait()
        submitted = call(
            create_server(memory, "default", worker=worker), "submit_conversation", messages=PASSWORD
        )
    assert "the worker halted" in submitted.structured_content["note"]
    assert memory.status().pending == 2


def test_a_named_model_that_cannot_run_is_an_error(episodes):
    run = episodes("mcp", "--model", "groq:openai/gpt-oss-20b")
    assert (run.code, run.out) == (2, "")
    assert "GROQ_API_KEY" in run.err
