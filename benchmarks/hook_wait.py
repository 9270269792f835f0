"""What a person waits for a coding agent's hook, as a multiple of starting Python.

python -m benchmarks.hook_wait [--messages 6000]

The hooks run with their helper and without it, in alternation with a Python that does nothing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import chats
from extractor import EpisodeManager

EPISODES = 200
REPEATS = 7
IDLE_SECONDS = "20"


def seconds_for(arguments, event=None, idle="0"):
    started = time.perf_counter()
    environment = os.environ | {"EPISODES_HOOK_IDLE": idle}
    done = subprocess.run(
        [sys.executable, *arguments], input=json.dumps(event), env=environment, capture_output=True, text=True
    )
    assert not done.stderr, done.stderr
    assert ("additionalContext" in done.stdout) == ("prompt" in (event or {}))
    return time.perf_counter() - started


def extend(log, start, count):
    with log.open("a") as file:
        for at in range(start, start + count):
            role = "assistant" if at % 2 else "user"
            line = {"type": role, "sessionId": log.stem, "uuid": str(at), "parentUuid": str(at - 1)}
            print(json.dumps(line | {"message": {"role": role, "content": f"Step {at}. " * 30}}), file=file)


def measure(folder, messages, idle):
    hook = ["-m", "extractor", "hook", "--db", folder / "db", "--scope", "default", "--no-extract"]
    log = folder / f"idle-{idle}.jsonl"
    extend(log, 0, messages)
    rows = []
    for turn, chat in enumerate(chats(REPEATS + 1, start=10_000)):
        extend(log, messages + 2 * turn, 2)
        prompt = {"hook_event_name": "UserPromptSubmit", "prompt": chat["messages"][0]["content"]}
        stop = {"hook_event_name": "Stop", "session_id": log.stem, "transcript_path": str(log)}
        events = (prompt | {"session_id": f"{log.stem}-{turn}"}, stop)
        rows.append(
            [seconds_for(["-c", "import json, socket"]), *(seconds_for(hook, e, idle) for e in events)]
        )
        time.sleep(1)  # The model answers.
    bare, prompt, stop = map(statistics.median, zip(*rows[1:], strict=True))
    ratios = {"first_prompt": rows[0][1], "prompt": prompt, "turn_end": stop}
    return {"python_ms": round(1000 * bare), **{name: round(took / bare, 1) for name, took in ratios.items()}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=6000)
    messages = parser.parse_args().messages
    with tempfile.TemporaryDirectory() as name:
        with EpisodeManager("verbatim", db=Path(name, "db")) as memory:
            memory.extract_many(chats(EPISODES, start=5000))
        alone, helped = (measure(Path(name), messages, idle) for idle in ("0", IDLE_SECONDS))
    print(json.dumps({"messages": messages, "with_helper": helped, "without": alone}))


if __name__ == "__main__":
    main()
