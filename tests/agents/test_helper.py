"""The hooks' helper process, reached through the real command."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from filelock import FileLock

from extractor.agents.hooks.events import parse
from extractor.agents.hooks.sessions import Sessions
from extractor.agents.hooks.workspace import Setup
from tests.agents.test_hooks import FAILURE, FIX, REPLY, STOP, claude_log, context_of, payload
from tests.samples import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the helper is found through /proc")


class Hooks:
    """Runs hooks on one db, and finds the helper that they have started."""

    def __init__(self, repo):
        self.repo = repo
        self.folder = repo.parent / "cache/episode-extractor/helpers"

    def send(self, event, session, *flags, log=None, cwd=None, python=(), **variables):
        done = subprocess.run(
            [sys.executable, *python, "-m", "extractor", "hook", "--db", self.repo.parent / "db", *flags],
            input=payload(event, session, cwd or self.repo, log),
            env=os.environ | {"EPISODES_HOOK_IDLE": "60", **variables},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0
        assert python or not done.stderr
        return done.stderr if python else context_of(done.stdout, event)

    def helpers(self):
        """The ids of the processes that run in this test's own folder and hold the lock there."""
        found = []
        for lock in self.folder.glob("*.lock"):
            for process in Path("/proc").glob("[0-9]*"):
                with suppress(OSError):
                    if self.folder.samefile(process / "cwd") and any(
                        map(lock.samefile, process.glob("fd/*"))
                    ):
                        found.append(int(process.name))
        return found

    def helper(self):
        return next(iter(self.helpers()), None)

    def kill(self):
        if helper := self.helper():
            os.kill(helper, signal.SIGKILL)
            wait_for(lambda: not self.helper())


@pytest.fixture
def hooks(repo):
    hooks = Hooks(repo)
    yield hooks
    hooks.kill()


def test_one_helper_learns_a_fix_and_gives_it_to_the_next_session_of_that_repository(hooks, make, repo):
    imports = hooks.send(STOP, "monday", log=claude_log("monday"), python=["-X", "importtime"])
    helper = hooks.helper()
    memory = make("verbatim")
    wait_for(lambda: memory.count(scope=str(repo)) and not memory.status().unpublished)

    assert FIX in hooks.send(FAILURE, "tuesday", cwd=repo / "src")
    assert hooks.send(FAILURE, "wednesday", cwd=repo.parent / "blog") == ""
    assert helper and hooks.helper() == helper
    assert hooks.folder.stat().st_mode & 0o077 == 0
    assert "extractor.agents.hooks.client" in imports
    assert not any(name in imports for name in ("typer", "pydantic", "sqlalchemy", "extractor.manager"))

    # The db is deleted, and its helper must not go on answering from the files that it has open.
    memory.close()
    shutil.rmtree((repo.parent / "db").rename(repo.parent / "deleted"))
    wait_for(lambda: not hooks.helper())


def test_a_turn_survives_the_helpers_death_and_the_next_one_leaves_when_idle(hooks, make, repo):
    with FileLock(repo.parent / "db/hooks/storing.lock"):  # So that it dies before it has stored the turn.
        hooks.send(STOP, "monday", "--no-extract", log=claude_log("monday"))
        hooks.kill()
    assert list(hooks.folder.glob("*.turn"))

    hooks.send({"hook_event_name": "SessionStart"}, "tuesday", "--no-extract", EPISODES_HOOK_IDLE="0.1")
    wait_for(lambda: not hooks.helper())
    assert make().transcript("monday", scope=str(repo)).messages[-1].content == REPLY
    assert list(hooks.folder.glob("*.turn")) == []


def test_a_new_key_brings_a_new_helper_which_waits_for_a_session_to_go_quiet(hooks, groq, make, repo):
    hooks.send(STOP, "monday", "--after", "2s", log=claude_log("monday"), GROQ_API_KEY="stale")
    stale = hooks.helper()
    hooks.send(STOP, "tuesday", "--after", "2s", log=claude_log("tuesday"), EPISODES_HOOK_IDLE="0.1")
    assert hooks.helper() not in (None, stale)

    wait_for(lambda: not hooks.helper())
    assert {episode.conversation_id for episode in make().list(scope=None)} == {"monday", "tuesday"}


def test_hooks_that_fire_together_share_one_helper_however_long_its_path(hooks, make, monkeypatch, repo):
    cache = repo.parent / ("long" * 40)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    hooks.folder = cache / "episode-extractor/helpers"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: hooks.send(STOP, name, "--no-extract", log=claude_log(name)), "abcd"))
    memory = make()
    wait_for(lambda: memory.status().pending == 4)
    assert len(hooks.helpers()) == 1

    # Nothing can reach a helper whose socket has gone with the cache.
    next(hooks.folder.glob("*.socket")).unlink()
    wait_for(lambda: not hooks.helper())


def test_a_helper_makes_way_when_a_file_that_it_runs_on_has_changed(hooks, repo):
    schema = repo / "schema.json"
    helpers = []
    for title in ("Case", "Case", "Ticket"):
        if not schema.exists() or title not in schema.read_text():
            schema.write_text(json.dumps({"title": title, "properties": {"problem": {"type": "string"}}}))
        hooks.send(STOP, "s", "--schema", schema, "--no-extract", log=claude_log("s"))
        helpers.append(hooks.helper())

    assert helpers[0] == helpers[1] != helpers[2]


def test_a_hook_works_by_itself_if_others_could_reach_the_helper(hooks, make, repo):
    hooks.folder.mkdir(parents=True)
    hooks.folder.chmod(0o755)
    hooks.send(STOP, "monday", "--no-extract", log=claude_log("monday"))

    assert not list(hooks.folder.iterdir())
    assert make().conversation("monday", scope=str(repo)).status == "pending"


def test_only_a_logs_new_turns_are_redacted_and_a_repeat_or_a_rewind_is_followed(make, monkeypatch, repo):
    def stop(*turns, parents=()):
        lines = [
            {
                "type": (role := "assistant" if at % 2 else "user"),
                "uuid": f"line{at}",
                "parentUuid": dict(parents).get(at, f"line{at - 1}" if at else None),
                "sessionId": "s",
                "message": {"role": role, "content": text},
            }
            for at, text in enumerate(turns)
        ]
        redacted.clear()
        event = parse(payload(STOP | {"last_assistant_message": "They pass."}, "s", repo, lines).encode())
        sessions.store(event._replace(scope="repo"))
        return [message.content for message in memory.transcript("s", scope="repo").messages]

    redacted = []
    memory = make(redact=lambda text: redacted.append(text) or text)
    monkeypatch.setattr("extractor.agents.hooks.sessions.EpisodeManager", lambda *given, **named: memory)
    sessions = Sessions(Setup(str(repo.parent / "db"), None, "verbatim", None, None, "10m", extracts=False))
    opening, again = ["Add a theme.", "Done."], ["Run the tests.", "They pass."]

    assert stop(*opening, again[0]) == [*opening, *again]
    assert stop(*opening, *again, *again) == [*opening, *again, *again]
    assert stop(*opening, *again, *again, again[0]) == [*opening, *again, *again, *again]
    assert "Add a theme." not in redacted
    rewound = stop(*opening, *again * 3, "Lint it.", "Clean.", parents={8: "line1"})
    assert rewound == [*opening, "Lint it.", "Clean."]


def test_a_reply_is_not_added_to_a_log_that_has_gone_on_since(make, repo):
    log = claude_log("s")
    event = parse(payload(STOP, "s", repo, log).encode())
    for at, (role, text) in enumerate([("assistant", REPLY), ("user", "Now lint it.")], len(log)):
        ids = {"uuid": f"line{at}", "parentUuid": f"line{at - 1}", "sessionId": "s"}
        log.append(ids | {"type": role, "message": {"role": role, "content": text}})
    payload(STOP, "s", repo, log)
    with closing(
        Sessions(Setup(str(repo.parent / "db"), None, "verbatim", None, None, "10m", False))
    ) as sessions:
        sessions.store(event._replace(scope="repo"))

    assert [m.content for m in make().transcript("s", scope="repo").messages[-2:]] == [REPLY, "Now lint it."]
