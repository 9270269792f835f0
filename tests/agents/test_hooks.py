"""`episodes hook` and `install-hooks`, with events and logs in the shapes that each agent documents."""

import io
import json
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from extractor.agents.hooks import session
from extractor.agents.hooks.events import repository_of
from extractor.cli import hooks
from tests.samples import wait_for, write_lines

TASK = "Make the link checker's tests pass."
FAILING = "python -m pytest"
ERROR = "/usr/bin/python: No module named pytest"
FIX = "uv run --extra test pytest"
REPLY = "All five tests pass now."
RUNS = [("c1", FAILING, ERROR, 1), ("c2", FIX, "5 passed in 0.4s", 0)]


def claude_log(session_id, prompt=TASK):
    """Without the last reply, which Claude Code may not have written when Stop fires."""
    turns = [("user", prompt)]
    for call, command, output, status in RUNS:
        text = f"Exit code {status}\n{output}" if status else output
        turns += [
            ("assistant", [{"type": "tool_use", "id": call, "name": "Bash", "input": {"command": command}}]),
            (
                "user",
                [{"type": "tool_result", "tool_use_id": call, "content": text, "is_error": bool(status)}],
            ),
        ]
    return [
        {
            "type": role,
            "uuid": f"line{at}",
            "parentUuid": f"line{at - 1}" if at else None,
            "sessionId": session_id,
            "message": {"role": role, "content": content},
        }
        for at, (role, content) in enumerate(turns)
    ]


def codex_log(session_id):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": TASK}]}]
    for call, command, output, status in RUNS:
        arguments = json.dumps({"cmd": command})
        text = f"Wall time: 0.4 seconds\nProcess exited with code {status}\nOutput:\n{output}"
        items += [
            {"type": "function_call", "name": "exec_command", "arguments": arguments, "call_id": call},
            {"type": "function_call_output", "call_id": call, "output": text},
        ]
    lines = [{"type": "session_meta", "payload": {"id": session_id}}]
    lines += [{"type": "response_item", "payload": item} for item in items]
    return [{"timestamp": "2026-03-02T09:00:00Z", **line} for line in lines]


def gemini_output(output, status):
    return f"Output: {output}" + (f"\nExit Code: {status}" if status else "") + "\nProcess Group PGID: 412"


def gemini_log(session_id):
    lines = [{"sessionId": session_id, "projectHash": "9f2c"}, {"id": "m", "type": "user", "content": TASK}]
    for call, command, output, status in RUNS:
        named = {"id": call, "name": "run_shell_command"}
        result = [{"functionResponse": named | {"response": {"output": gemini_output(output, status)}}}]
        calls = [named | {"args": {"command": command}, "status": "success", "result": result}]
        lines.append({"id": call, "type": "gemini", "content": "", "toolCalls": calls})
    return lines


BASH = {"tool_name": "Bash", "tool_input": {"command": FAILING}, "tool_use_id": "c9"}
PROMPT = {"hook_event_name": "UserPromptSubmit", "prompt": "The link checker's tests do not pass."}
FAILURE = {
    "hook_event_name": "PostToolUseFailure",
    **BASH,
    "error": f"Exit code 1\n{ERROR}",
    "is_interrupt": False,
}
STOP = {"hook_event_name": "Stop", "stop_hook_active": False, "last_assistant_message": REPLY}
AGENTS = {
    "codex": (codex_log, PROMPT, {"hook_event_name": "PostToolUse", **BASH, "tool_response": ERROR}, STOP),
    "gemini": (
        gemini_log,
        PROMPT | {"hook_event_name": "BeforeAgent"},
        {
            "hook_event_name": "AfterTool",
            "tool_name": "run_shell_command",
            "tool_input": {"command": FAILING},
            "tool_response": {"llmContent": gemini_output(ERROR, 1), "returnDisplay": ERROR},
        },
        {
            "hook_event_name": "AfterAgent",
            "prompt": TASK,
            "prompt_response": REPLY,
            "stop_hook_active": False,
        },
    ),
}


@pytest.fixture
def repo(tmp_path):
    for name in ("shop/.git", "shop/src", "blog/.git"):
        (tmp_path / name).mkdir(parents=True)
    return tmp_path / "shop"


def payload(event, session_id, cwd, log=None):
    path = write_lines(cwd / f"{session_id}.jsonl", log) if log else cwd / "unwritten.jsonl"
    return json.dumps({"session_id": session_id, "transcript_path": str(path), "cwd": str(cwd), **event})


def context_of(output, event):
    if not output:
        return ""
    answer = json.loads(output)["hookSpecificOutput"]
    assert answer["hookEventName"] == event["hook_event_name"]
    return answer["additionalContext"]


@pytest.fixture
def fire(episodes, monkeypatch, repo):
    """Runs the hook in this process. What it would leave to a detached process runs right after it."""
    detached = []
    monkeypatch.setattr(hooks._Call, "_detach", lambda call: detached.append(call))

    def run(event, session_id="s", *flags, log=None):
        text = event if isinstance(event, str) else payload(event, session_id, repo, log)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        done = episodes("hook", *flags)
        done.context = context_of(done.out, event)
        while detached:
            detached.pop().extract()
        return done

    return run


def test_an_error_solved_in_one_session_brings_its_fix_in_the_next_and_not_elsewhere(
    episodes, make, monkeypatch, repo, tmp_path
):
    def send(event, session_id, cwd, log=None):
        [group] = installed[event["hook_event_name"]]
        given = payload(event, session_id, cwd, log)
        done = subprocess.run(
            group["hooks"][0]["command"], shell=True, cwd=cwd, input=given, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        return context_of(done.stdout, event)

    monkeypatch.chdir(repo / "src")
    episodes("install-hooks", "--write", "--db", tmp_path / "db")
    installed = json.loads((repo / ".claude/settings.local.json").read_text())["hooks"]

    assert send(STOP, "monday", repo, claude_log("monday")) == ""
    memory = make("verbatim")
    wait_for(lambda: memory.count(scope=str(repo)) and not memory.status().workers)
    assert FIX in send(FAILURE, "tuesday", repo / "src")
    assert send(FAILURE, "wednesday", tmp_path / "blog") == ""


@pytest.mark.parametrize("agent", AGENTS)
def test_the_other_agents_events_do_the_same(fire, agent):
    log, prompt, failure, stop = AGENTS[agent]
    assert fire(stop, "monday", log=log("monday")).out == ""

    assert FIX in fire(failure, "tuesday").context
    assert "\nExample (" in fire(prompt, "tuesday").context


def test_nothing_is_repeated_in_a_session_or_learnt_again(fire, make, repo):
    fire(STOP, "monday", log=claude_log("monday"))
    assert fire(PROMPT, "monday").context == ""
    block = fire(PROMPT).context
    assert REPLY in block
    assert fire(PROMPT).context == ""
    assert FIX in fire(FAILURE).context
    assert fire(FAILURE).context == ""
    assert FIX in fire(FAILURE | {"agent_id": "explorer"}).context

    fire(STOP, log=claude_log("s", f"Once more.\n{block}"))
    messages = make(db=repo / ".episodes").transcript("s", scope=str(repo)).messages
    assert [message.content for message in messages if message.role == "user"] == ["Once more."]
    assert (repo / ".episodes/.gitignore").read_text() == "*\n"


def test_a_model_reads_a_session_once_it_is_quiet_or_has_ended(fire, groq, make, monkeypatch, repo):
    monkeypatch.setattr(session, "POLL_SECONDS", 0.05)
    memory = make(db=repo / ".episodes")
    fire(STOP, "quiet", "--after", "0.2s", log=claude_log("quiet"))
    assert memory.conversation("quiet", scope=str(repo)).status == "stored"

    fire(STOP, "open", "--no-extract", log=claude_log("open"))
    waiting = memory.conversation("open", scope=str(repo))
    assert waiting.due_at - waiting.submitted_at == timedelta(minutes=10)
    fire({"hook_event_name": "SessionEnd", "reason": "other"}, "open")
    assert memory.conversation("open", scope=str(repo)).status == "stored"
    assert len(groq.requests) == 2


def test_the_end_of_a_session_does_not_pay_for_it_again(fire, groq, monkeypatch):
    monkeypatch.setattr(session, "POLL_SECONDS", 0.05)
    last = {"type": "assistant", "uuid": "last", "parentUuid": "line4", "sessionId": "s"}
    last |= {"timestamp": "2026-03-02T09:00:00Z", "message": {"role": "assistant", "content": REPLY}}
    fire(STOP, "s", "--after", "0", log=claude_log("s"))
    assert len(groq.requests) == 1

    fire({"hook_event_name": "SessionEnd", "reason": "other"}, log=[*claude_log("s"), last])
    assert len(groq.requests) == 1


@pytest.mark.parametrize(
    ("event", "flags", "cause"),
    [
        ("", [], "not a hook event"),
        ("[1]", [], "not a hook event"),
        ('{"hook_event_name": "Stop"}', [], "no `session_id`"),
        (STOP, [], "transcript_path is no file"),
        (STOP, ["--after", "soon"], "not a period"),
        (PROMPT, ["--app", "no_such_module"], "Cannot load --app"),
    ],
)
def test_a_fault_is_logged_and_the_agent_goes_on(fire, monkeypatch, tmp_path, event, flags, cause):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    done = fire(event, "s", *flags)

    assert (done.code, done.out) == (0, "")
    assert cause in done.err


def test_a_fault_stays_in_the_log_file_and_a_mistyped_flag_does_not_block(fire, repo):
    fire(STOP)
    assert "transcript_path is no file" in (repo / ".episodes/hooks/faults.log").read_text()
    assert fire(PROMPT, "s", "--bd", "x").code == 1


def test_a_repositorys_settings_file_is_not_obeyed(fire, monkeypatch, repo):
    monkeypatch.chdir(repo)
    (repo / "episodes.toml").write_text('app = "its_own_code"')

    assert fire(STOP, log=claude_log("s")).err == ""


@pytest.mark.parametrize("app", ["hooked_app", "hooked_app:", "hooked_app:memory"])
def test_an_app_is_named_as_for_any_other_command(fire, make, monkeypatch, repo, tmp_path, app):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "hooked_app", SimpleNamespace(memory=make("verbatim")))

    assert fire(STOP, "s", "--app", app, "--no-extract", log=claude_log("s")).err == ""
    assert make("verbatim").conversation("s", scope=str(repo)).status == "pending"


def test_events_that_need_no_memory_import_none(repo):
    (repo / ".episodes").mkdir()
    went_well = {"hook_event_name": "PostToolUse", **BASH, "tool_response": "5 passed in 0.4s"}
    command = [sys.executable, "-X", "importtime", "-m", "extractor", "hook"]
    done = subprocess.run(command, input=payload(went_well, "s", repo), capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "")
    assert "extractor.agents.hooks.events" in done.stderr
    assert "extractor.manager" not in done.stderr


def test_an_interrupted_call_is_no_failure(fire):
    fire(STOP, "monday", log=claude_log("monday"))

    assert fire(FAILURE | {"is_interrupt": True}).out == ""
    assert FIX in fire(FAILURE).context


def test_a_worktree_shares_its_repositorys_memory_and_a_submodule_does_not(repo, tmp_path):
    for name, pointer in (("branch", f"{repo}/.git/worktrees/branch"), ("shop/lib", "../.git/modules/lib")):
        (tmp_path / name).mkdir()
        (tmp_path / name / ".git").write_text(f"gitdir: {pointer}\n")

    assert repository_of(tmp_path / "branch") == repo
    assert repository_of(repo / "lib") == repo / "lib"


@pytest.mark.parametrize(
    ("agent", "file", "event", "timeout"),
    [
        ("claude", ".claude/settings.local.json", "Stop", 30),
        ("codex", ".codex/hooks.json", "Stop", 30),
        ("gemini", ".gemini/settings.json", "AfterAgent", 30_000),
    ],
)
def test_installing_keeps_what_is_there_and_can_be_undone(episodes, tmp_path, agent, file, event, timeout):
    theirs = {"hooks": [{"type": "command", "command": "make lint"}]}
    before = {"theme": "café", "hooks": {event: [theirs], "Notification": []}}
    path = tmp_path / file
    printed = json.loads(episodes("install-hooks", agent).out)
    assert not path.parent.exists()

    path.parent.mkdir()
    path.write_text(json.dumps(before))
    episodes("install-hooks", agent, "--write", "--scope", "an earlier choice")
    episodes("install-hooks", agent, "--write")
    [ours] = printed["hooks"][event]
    assert json.loads(path.read_text(encoding="utf-8"))["hooks"][event] == [theirs, ours]
    assert ours["hooks"][0]["command"].endswith(" hook --model verbatim")
    assert ours["hooks"][0]["timeout"] == timeout

    episodes("install-hooks", agent, "--remove")
    assert json.loads(path.read_text(encoding="utf-8")) == before


@pytest.mark.parametrize("text", ['{"hooks": {}, // mine\n}', "[]", '{"hooks": {"Stop": {}}}'])
def test_settings_that_cannot_be_read_are_left_alone(episodes, tmp_path, text):
    path = tmp_path / "settings.json"
    path.write_text(text)
    done = episodes("install-hooks", "--write", "--file", path)

    assert done.code == 2
    assert "Nothing was changed" in done.err
    assert path.read_text() == text


def test_a_password_is_never_written_into_the_settings(episodes):
    done = episodes("install-hooks", "--db", "postgresql://me:hunter2@127.0.0.1/memory")

    assert done.code == 2
    assert "PGPASSWORD" in done.err
    assert "hunter2" not in done.out + done.err
