"""`episodes eval` on STAR with the local model: does memory help, and in which form?

python -m benchmarks.replay DATA defaults|settings|writers [WORK]

With a WORK folder, a run that was stopped goes on where it was.
"""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from extractor.evaluation.scoring import bootstrap

SETTINGS = [
    (30, "-k 1"),
    (30, "-k 2"),
    (20, "-k 1 --max-steps 4"),
    (20, "-k 1 --style xml"),
    (10, "-k 1 --style messages"),
]


def lines(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return file.readlines()


def evaluate(logs, work, flags):
    path = work / "logs.jsonl"
    path.write_text("".join(logs), encoding="utf-8")
    command = ["eval", path, "--model", "local", "--work", work, "--json", *flags.split()]
    return json.loads(subprocess.check_output([sys.executable, "-m", "extractor", *command]))


def show(name, interval):
    print(f"  {name:<24}{interval['mean']:+.3f} ({interval['low']:+.3f} to {interval['high']:+.3f})")


def compare(name, one, other):
    """On the turns that both runs have; each turn is from a conversation of its own."""
    gains = [a - b for a, b in zip(one["scores"]["recalled"], other["scores"]["recalled"], strict=False)]
    show(name, bootstrap(gains, [str(turn) for turn in range(len(gains))]).model_dump())


def report(title, found):
    added = ", ".join(f"{arm} {tokens:.0f}" for arm, tokens in found["tokens_added"].items())
    print(f"{title}: {found['turns']} turns, {found['turns_with_recall']} with recall; tokens added: {added}")
    for name, interval in found["intervals"].items():
        show(name, interval)


def defaults(data, work):
    found = evaluate(
        lines(data / "star-memory.jsonl.gz"), work, "--memory-model verbatim --turns 100 --seed 1"
    )
    report("Defaults", found)
    print(found["verdict"])


def tuning_logs(data):
    """The part that `defaults` remembers, so that tuning never sees the turns that are tested there."""
    logs = lines(data / "star-memory.jsonl.gz")
    return logs[: round(0.7 * len(logs))]


def settings(data, work):
    first = None
    for turns, flags in SETTINGS:
        found = evaluate(tuning_logs(data), work, f"--memory-model verbatim --turns {turns} {flags}")
        report(flags, found)
        compare("minus_the_first_row", found, first := first or found)


def writers(data, work):
    """The memory is the 80 dialogues of `star-outcomes`, and the turns are those of `settings`."""
    tuning = tuning_logs(data)
    memory, tested = lines(data / "star-outcomes.jsonl.gz"), tuning[round(0.7 * len(tuning)) :]
    logs = memory + tested
    runs = []
    for writer in ("verbatim", "local"):
        found = evaluate(
            logs, work, f"--memory-model {writer} --test-share {len(tested) / len(logs)} --turns 20 -k 1"
        )
        report(f"Written by {writer}", found)
        runs.append(found)
    compare("local_minus_verbatim", *runs[::-1])


if __name__ == "__main__":
    data, part, *kept = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        (work := Path(*kept or [scratch])).mkdir(exist_ok=True)
        {"defaults": defaults, "settings": settings, "writers": writers}[part](Path(data), work)
