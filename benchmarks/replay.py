"""Does memory help? `episodes eval` on STAR's replies and tau-bench's tool calls, every chat with a user.

blocks   with no model: how often the block held the real next step
run      have a model write the next step. With WORK, a stopped run goes on, and more --turns add to it
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

from extractor import EpisodeManager
from extractor.evaluation import report
from extractor.evaluation.results import Settings
from extractor.evaluation.run import Evaluator
from extractor.readers import read

SPLITS = {
    "star": {},
    "tau": {"group_by": "task", "test_share": 0.4, "only_calls": True},
}
# Reading and writing take nearly all of a local model's time.
SIZES = {
    "star": {"history_tokens": 160, "answer_tokens": 24},
    "tau": {"history_tokens": 300, "answer_tokens": 40},
}


def conversations(name, data):
    """Each STAR dialogue has a user of its own, and each tau task one for its four trials."""
    if name == "star":
        logs = read([data / "star-memory.jsonl.gz"])
        return [log.model_copy(update={"user": f"user-{log.id}"}) for log in logs]
    labels = json.loads((data / "tau-labels.json").read_text(encoding="utf-8"))
    logs = []
    for log in read([data / "tau-runs.jsonl.gz"]):
        task = labels[log.id]["task"]
        outcome = "success" if labels[log.id]["reward"] == 1 else "failure"
        about = {"user": f"user-{task}", "outcome": outcome, "metadata": {"task": task}}
        logs.append(log.model_copy(update=about))
    return logs


def evaluate(name, options, cleanup):
    if options.part == "blocks":
        model, chosen = "verbatim", {"mode": "block", "turns": options.turns or 200}
    else:
        model, chosen = options.model, {"turns": options.turns or 20, "with_random": options.random}
        chosen |= {} if options.uncut else SIZES[name]
    settings = Settings(style=options.style, **chosen, **SPLITS[name])

    def open_memory(writer, db):
        return cleanup.enter_context(EpisodeManager(writer or model, db=db))

    logs = conversations(name, options.data)
    evaluator = Evaluator(logs, settings, open_memory, options.work / name, memory_model="verbatim")
    return evaluator.run(lambda *progress: None)


def show(name, found):
    print(f"\n{name}: {' '.join(report.description(found))}")
    for figures in (one for one in report.tables(found) if one.wrap_from is None):
        print()
        for row in (figures.headings, ["---"] * len(figures.headings), *figures.rows):
            print(f"| {' | '.join(row)} |")
    print(f"\n{found.verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["blocks", "run"])
    parser.add_argument("work", type=Path, nargs="?", help="keeps the memories and the answers")
    parser.add_argument("--model", default="local")
    parser.add_argument("--turns", type=int, help="of each set: 200 blocks, or 20 replays")
    parser.add_argument("--style", choices=["text", "xml", "messages", "note"], default="text")
    parser.add_argument("--random", action="store_true", help="also replay with an unrelated block")
    parser.add_argument("--uncut", action="store_true", help="do not shorten histories and answers")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        options.work = options.work or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for name in SPLITS:
            show(name, evaluate(name, options, cleanup))


if __name__ == "__main__":
    main()
