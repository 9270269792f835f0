"""Peak memory and speed of `episodes read --json` on a large generated export.

    python benchmarks/read_memory.py [--megabytes 500] [SHAPE...]

Each export is written to a temporary folder and deleted after its run. Exits 1 when a run misses a
conversation or passes the memory limit. Needs a POSIX system.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

LIMIT_MEGABYTES = 300
TURNS = 12
START = 1_616_682_600
READ_COMMAND = "import typer; from extractor.cli.reading import read_command; typer.run(read_command)"

_random = random.Random(0)
_words = ["parcel", "late", "refund", "order", "thanks", "depot", "café", "tomorrow", "the", "my", "is", "📦"]
_texts = [" ".join(_random.choices(_words, k=_random.randint(20, 200))) for _ in range(500)]

Piece = tuple[str, int]
"""Some of a file, and how many conversations it adds."""


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def messages() -> list[dict[str, str]]:
    return [
        {"role": ("user", "assistant")[turn % 2], "content": _random.choice(_texts)} for turn in range(TURNS)
    ]


def chatgpt(number: int) -> Piece:
    mapping = {
        f"n{turn}": {
            "parent": f"n{turn - 1}" if turn else None,
            "message": {
                "id": f"{number}-{turn}",
                "author": {"role": message["role"]},
                "create_time": START + turn,
                "content": {"content_type": "text", "parts": [message["content"]]},
            },
        }
        for turn, message in enumerate(messages())
    }
    return dump({"id": f"c{number}", "current_node": f"n{TURNS - 1}", "mapping": mapping}), 1


def native(number: int) -> Piece:
    return dump({"id": f"c{number}", "messages": messages()}), 1


def interleaved_rows(number: int) -> Piece:
    """A hundred conversations at a time, turn by turn."""
    chats = [messages() for _ in range(100)]
    rows = (
        f"c{number}-{index},{START + turn},{chat[turn]['role']},{chat[turn]['content']}"
        for turn in range(TURNS)
        for index, chat in enumerate(chats)
    )
    return "\n".join(rows), len(chats)


def langsmith_thread(number: int) -> Piece:
    """A run for each answer, each with the whole history before it."""
    history = messages()
    runs = (
        {
            "id": f"{number}-{turn}",
            "run_type": "llm",
            "start_time": START + turn,
            "inputs": {"messages": history[:turn]},
            "outputs": history[turn],
            "extra": {"metadata": {"thread_id": f"c{number}"}},
        }
        for turn in range(1, TURNS, 2)
    )
    return "\n".join(map(dump, runs)), 1


# The opening, the pieces, what joins them, and the closing.
SHAPES: dict[str, tuple[str, Callable[[int], Piece], str, str]] = {
    "chatgpt": ("[", chatgpt, ",", "]"),
    "wrapped": ('{"conversations": [', native, ",", "]}"),
    "jsonl": ("", native, "\n", "\n"),
    "csv": ("conversation_id,timestamp,role,text\n", interleaved_rows, "\n", "\n"),
    "langsmith": ("", langsmith_thread, "\n", "\n"),
}


def write_export(path: Path, shape: str, size: int) -> int:
    opening, make_piece, separator, closing = SHAPES[shape]
    conversations = 0
    pieces = 0
    with path.open("wb") as file:
        file.write(opening.encode())
        while file.tell() < size:
            text, count = make_piece(pieces)
            file.write((separator * bool(pieces) + text).encode())
            conversations += count
            pieces += 1
        file.write(closing.encode())
    return conversations


def measure(path: Path) -> tuple[int, float, float]:
    """The conversations read, the peak resident megabytes and the CPU seconds."""
    with subprocess.Popen(
        [sys.executable, "-c", READ_COMMAND, path, "--json"], stdout=subprocess.PIPE
    ) as process:
        conversations = sum(1 for _ in process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return conversations, peak_bytes / 1e6, usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description="Peak memory of reading a large export.")
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}; default all")
    parser.add_argument("--megabytes", type=int, default=500)
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - SHAPES.keys():
        parser.error(f"no such shape: {', '.join(unknown)}")
    has_failed = False
    for shape in arguments.shapes or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "export")
            written = write_export(path, shape, arguments.megabytes * 10**6)
            conversations, peak, seconds = measure(path)
        has_failed |= conversations != written or peak >= LIMIT_MEGABYTES
        print(
            f"{shape:<10} {arguments.megabytes} MB  {conversations:,} of {written:,} conversations  "
            f"peak {peak:.0f} MB  {seconds:.0f} s of CPU",
            flush=True,
        )
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
