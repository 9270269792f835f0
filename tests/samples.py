"""Conversations and small helpers that many tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
SUPPORT = ROOT / "fixtures/support.jsonl"


def chat(*turns):
    """Messages that alternate between the user, who speaks first, and the assistant."""
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]


def tool_use(name, result, call_id="call", **arguments):
    """Two messages: the assistant's call of a tool, and the tool's result."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    content = result if isinstance(result, str) else json.dumps(result)
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": content},
    ]


def written(**changes):
    """An episode's fields, for a scripted model to answer with."""
    fields = {
        "observation": "A parcel was late.",
        "thoughts": "It was probably lost.",
        "action": "I sent a replacement.",
        "result": "The replacement was accepted.",
    }
    return fields | changes


PARCEL = chat("My parcel is late and has not arrived.", "I have sent a replacement.", "Great, thank you.")
REFUSED = chat("My parcel is late, where is my delivery?", "Sorry, I cannot look that up.", "Thanks anyway.")
PASSWORD = chat("I forgot my password and cannot log in.", "I have sent you a reset link.", "That worked.")


def records(count):
    """Conversations for `extract_many`, with the ids c0, c1 and so on."""
    return [
        {"id": f"c{n}", "messages": chat(f"Parcel {n} is late.", "I have sent another.", "Thanks.")}
        for n in range(count)
    ]


def write_lines(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


def start(*arguments, **options):
    """Start the command line in a process of its own."""
    command = [sys.executable, "-m", "extractor", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def on_disk(folder, text):
    return any(text.encode() in path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())
