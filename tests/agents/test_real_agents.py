"""Real Codex and Gemini CLI, fresh from npm, with our hooks and a scripted model. Set TEST_CODING_AGENTS=1.

Each test runs this file as a script inside a network namespace that has only loopback, with an empty
environment and a new home, so the agents can reach nothing but the scripted model and know no account.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.coding_agents,
    pytest.mark.skipif(not os.environ.get("TEST_CODING_AGENTS"), reason="set TEST_CODING_AGENTS=1"),
]

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
CHECK = "sh check.sh"
FIX = "sh prepare.sh --with-fixtures 2>&1"
SCRIPTS = {
    "check.sh": "test -e ready || { echo 'error: no table named fixtures' >&2; exit 3; }; echo passed",
    "prepare.sh": "touch ready; echo prepared",
}
REPLY = "The checks pass now."


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    refused = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)
    if refused.returncode:
        pytest.fail(f"The agents run only in a namespace, which was refused: {refused.stderr}")
    folder = tmp_path_factory.mktemp("npm")
    install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run([*install, "@openai/codex", "@google/gemini-cli"], check=True)
    return folder / "node_modules/.bin"


@pytest.mark.parametrize(("first", "second"), [("codex", "gemini"), ("gemini", "codex")])
def test_what_one_agent_learns_reaches_the_others_model(programs, make, tmp_path, first, second):
    from huggingface_hub.constants import HF_HUB_CACHE

    make("verbatim").extract([("user", "Fetch the embedder."), ("assistant", "It cannot be fetched later.")])
    (tmp_path / "home").mkdir()
    tools = [programs, Path(shutil.which("node")).parent, "/usr/bin", "/bin", "/usr/sbin", "/sbin"]
    environment = {
        "HOME": str(tmp_path / "home"),
        "PATH": os.pathsep.join(map(str, tools)),
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "1",
    }
    script = [sys.executable, __file__, programs, first, second]
    subprocess.run([*ISOLATED, *script], cwd=tmp_path, env=environment, check=True)

    requests = json.loads((tmp_path / "requests.json").read_text())
    at_the_prompt, after_the_error = (request.count("--with-fixtures") for request in requests[:2])
    assert 0 < at_the_prompt < after_the_error
    assert ("&gt; stand for" in requests[0]) == (second == "gemini")
    assert not (tmp_path / "shop/.episodes/hooks/faults.log").exists()
    memory = make("verbatim", db=tmp_path / "shop/.episodes")
    episodes = memory.list(scope=None)
    assert len(episodes) == 2
    for episode in episodes:
        transcript = memory.transcript(episode.conversation_id, scope=episode.scope)
        assert "Past episodes" not in transcript.model_dump_json()
        said = [(message.role, message.is_error) for message in transcript.messages]
        assert (said.count(("user", False)), said.count(("tool", True))) == (1, 1)
        assert [m.content for m in transcript.messages if m.role == "assistant" and m.content] == [REPLY]


class Model(BaseHTTPRequestHandler):
    """Runs `server.commands` one by one and then replies, in OpenAI's Responses API or in Gemini's."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        done = len(self.server.requests)
        self.server.requests.append(body)
        command = self.server.commands[done] if done < len(self.server.commands) else None
        events = responses_events(command, done) if "responses" in self.path else gemini_events(command)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())

    def log_message(self, *ignored):
        pass


def responses_events(command, number):
    script = f"text(await tools.exec_command({json.dumps({'cmd': command})}));"
    item = {"type": "custom_tool_call", "name": "exec", "call_id": f"call{number}", "input": script}
    if command is None:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": REPLY}]}
    return [
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"response{number}"}},
    ]


def gemini_events(command):
    call = {"functionCall": {"name": "run_shell_command", "args": {"command": command}}}
    content = {"role": "model", "parts": [call if command else {"text": REPLY}]}
    return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


def codex(programs, url):
    settings = Path.home() / ".codex/config.toml"
    settings.parent.mkdir(exist_ok=True)
    settings.write_text(
        'model = "gpt-5.6-sol"\nmodel_provider = "scripted"\n'
        f'[model_providers.scripted]\nname = "scripted"\nbase_url = "{url}/v1"\nwire_api = "responses"\n'
        f'[projects."{Path.cwd()}"]\ntrust_level = "trusted"\n'
    )
    # The flag stands for the /hooks dialogue, in which a person would trust our hooks.
    return [programs / "codex", "exec", "--dangerously-bypass-hook-trust", "--sandbox", "workspace-write"], {}


def gemini(programs, url):
    settings = Path.home() / ".gemini/settings.json"
    settings.parent.mkdir(exist_ok=True)
    chosen = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
    settings.write_text(json.dumps(chosen | {"privacy": {"usageStatisticsEnabled": False}}))
    variables = {
        "GOOGLE_GEMINI_BASE_URL": url,
        "GEMINI_API_KEY": "none",
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
    }
    return [programs / "gemini", "--model", "gemini-2.5-pro", "--yolo", "--prompt"], variables


def two_sessions(programs, first, second):
    """The first agent gets past an error, and the second meets it. Its model's requests are saved."""
    from extractor import EpisodeManager

    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    subprocess.run(["git", "init", "-q", "shop"], check=True)
    os.chdir("shop")
    for name, text in SCRIPTS.items():
        Path(name).write_text(text)

    for count, (agent, commands) in enumerate([(first, [CHECK, FIX, CHECK]), (second, [CHECK])], 1):
        subprocess.run([sys.executable, "-m", "extractor", "install-hooks", agent, "--write"], check=True)
        Path("ready").unlink(missing_ok=True)
        server.commands, server.requests = commands, []
        set_up = {"codex": codex, "gemini": gemini}[agent]
        command, variables = set_up(Path(programs), f"http://127.0.0.1:{server.server_port}")
        subprocess.run(
            [*command, "Make the shop's checks pass."],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            check=True,
            timeout=120,
        )
        deadline = time.monotonic() + 60
        with EpisodeManager("verbatim") as memory:
            while memory.count(scope=None) < count or memory.status().unpublished:
                assert time.monotonic() < deadline, f"{agent}'s session was not extracted"
                time.sleep(0.2)
    Path("../requests.json").write_text(json.dumps(server.requests))


if __name__ == "__main__":
    two_sessions(*sys.argv[1:])
