"""`episodes hook`: pass one event to the db's helper, and print its answer. It never stops the agent."""

import getopt
import json
import os
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path

from extractor.agents.faults import logged
from extractor.agents.hooks.events import RECALL_SECONDS, Event, answer, parse
from extractor.agents.hooks.workspace import Setup, Workspace, hashed, repository_of
from extractor.errors import ExtractorError, InputError

DEFAULT_DB = ".episodes"
DEFAULT_AFTER = "10m"
DEFAULT_IDLE = "1800"
CONNECT_SECONDS = 2.0
"""How long a hook tries to reach a helper, as while an outdated one makes way, before it works by itself."""
SETTINGS = ("db", "app", "scope", "model", "schema", "embeddings")
"""Each is a flag and an EPISODES_* variable."""


def flags_in(arguments: Sequence[str]) -> dict[str, str] | None:
    """The hook's flags by name. None for `--help` or a mistake, which are left to the full command line."""
    try:
        flags, rest = getopt.getopt(
            list(arguments), "", [*(f"{name}=" for name in SETTINGS), "after=", "no-extract"]
        )
    except getopt.GetoptError:
        return None
    return None if rest else {name.removeprefix("--"): value for name, value in flags}


def run(flags: Mapping[str, str]) -> None:
    """Answer the event on standard input. A fault goes to standard error and the db's log of faults."""
    with logged("The memory hook"):
        if event := parse(sys.stdin.buffer.read()):
            given = {name: flags.get(name) or os.environ.get(f"EPISODES_{name.upper()}") for name in SETTINGS}
            repository = repository_of(Path(event.folder))
            setup = _setup({**flags, **given}, event, repository)
            with Workspace(setup).faults_logged():
                if context := _respond(setup, event._replace(scope=given["scope"] or str(repository))):
                    # Unbuffered, or a full output would fail again at exit, with a status that blocks.
                    os.write(1, f"{answer(event, context)}\n".encode())


def _setup(given: Mapping[str, str | None], event: Event, repository: Path) -> Setup:
    db = given["db"] or str(repository / DEFAULT_DB)
    # A hook must not download and run a language model unasked.
    model = given["model"] or (None if os.environ.get("GROQ_API_KEY") else "verbatim")
    # Only the db's and the provider's variables count, since each agent and session sets many of its own.
    provider = (model or "groq").replace("bedrock", "aws").replace("_", ":").partition(":")[0]
    variables = [item for item in os.environ.items() if item[0].startswith(("PG", f"{provider.upper()}_"))]
    return Setup(
        db=str(repository) if given["app"] else db if "://" in db else str(_located(db, event)),
        app=given["app"] or None,
        model=model,
        schema=_name_or_path(given["schema"], event),
        embeddings=_name_or_path(given["embeddings"], event),
        after=given.get("after") or DEFAULT_AFTER,
        extracts="no-extract" not in given,
        environment=hashed(sys.prefix, __file__, sorted(variables)),
    )


def _located(path: str, event: Event) -> Path:
    return (event.folder / Path(path).expanduser()).resolve()


def _name_or_path(value: str | None, event: Event) -> str | None:
    """A preset's or a model's name stays as it is. The helper runs in another folder."""
    if value and ("." in value or os.sep in value) and _located(value, event).exists():
        return str(_located(value, event))
    return value or None


def _respond(setup: Setup, event: Event) -> str:
    workspace = Workspace(setup)
    if os.environ.get("EPISODES_HOOK_OFF", "").lower() not in ("", "0", "false", "no"):
        workspace.make_private()
        workspace.off_marker(event).touch()
        return ""
    if event.kind == "compaction":
        workspace.session(event).forget_seen()
        return ""
    if event.kind == "stop" and not event.log:
        raise InputError(f"The {event.name} event's transcript_path is no file.")
    if workspace.lacks_db and not (event.ends_turn and event.log):
        return ""
    workspace.create()
    is_safe = not event.ends_turn or workspace.hand_over(event)
    if is_safe and (context := _ask_helper(setup, event, workspace)) is not None:
        return context
    if event.kind == "start":
        return ""
    from extractor.agents.hooks.sessions import work_without_helper

    return work_without_helper(setup, event, is_handed_over=is_safe)


def _ask_helper(setup: Setup, event: Event, workspace: Workspace) -> str | None:
    """The helper's answer, or None if there can be no helper. One is started if none runs."""
    idle = _idle_seconds()
    if not idle or not hasattr(socket, "AF_UNIX") or not workspace.make_private():
        return None
    request = json.dumps({"setup": setup, "idle": idle, "event": event._asdict()}).encode()
    deadline = 0.0
    has_started_one = False
    while not (reply := _exchange(workspace.socket, request)):
        # From the first refusal, which an outdated helper may be slow to give.
        deadline = deadline or time.monotonic() + CONNECT_SECONDS
        if has_started_one or time.monotonic() > deadline:
            return None
        try:
            _start_helper(setup, workspace)
            has_started_one = True
        except BlockingIOError:
            time.sleep(0.01)  # Another hook is starting one, or the last one is on its way out.
        except OSError:
            return None
    context, fault = json.loads(reply)
    if fault:
        raise ExtractorError(fault)
    return str(context)


def _exchange(address: Path, request: bytes) -> bytes:
    """Empty if no helper listens, or if it has left without an answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as reply:
            connection.settimeout(RECALL_SECONDS)
            with chdir(address.parent):  # A socket's address may have only about a hundred bytes.
                connection.connect(address.name)
            connection.sendall(request)
            connection.shutdown(socket.SHUT_WR)
            return reply.read()
    except TimeoutError:
        raise ExtractorError(f"The helper took over {RECALL_SECONDS:g} s to answer.") from None
    except OSError:
        return b""


def _start_helper(setup: Setup, workspace: Workspace) -> None:
    """Take the lock and open the socket here, and let the helper inherit both.

    So there is never a second helper, and a hook can connect before this one has started.
    """
    import fcntl
    import subprocess

    with workspace.helper_lock.open("ab") as lock, socket.socket(socket.AF_UNIX) as listener:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        workspace.socket.unlink(missing_ok=True)
        with chdir(workspace.socket.parent):
            listener.bind(workspace.socket.name)
        listener.listen()
        inherited = (listener.fileno(), lock.fileno())
        helper = subprocess.Popen(
            # -P keeps the files of the current folder from being imported in place of ours.
            [sys.executable, "-P", "-m", "extractor.agents.hooks.helper", *map(str, inherited)],
            stdin=subprocess.PIPE,  # A db's URL may hold a password, and anyone can read a command line.
            # The agent waits until every copy of the hook's own pipes is closed.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=inherited,
            cwd=workspace.socket.parent,
            start_new_session=True,
        )
        assert helper.stdin
        with helper.stdin as pipe:
            pipe.write(json.dumps(setup).encode())
        helper.returncode = 0  # This keeps `subprocess` from warning that it is still running.


def _idle_seconds() -> float:
    given = os.environ.get("EPISODES_HOOK_IDLE", "").strip() or DEFAULT_IDLE
    if not given.replace(".", "", 1).isdecimal():
        raise InputError(f"EPISODES_HOOK_IDLE must be a number of seconds, not {given!r}.")
    return float(given)
