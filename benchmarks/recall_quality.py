"""Does recall find the right kind of case, and keep quiet when there is none?

    python benchmarks/recall_quality.py DATA_FOLDER [--embeddings NAME]

DATA_FOLDER holds the STAR dialogues (github.com/RasaHQ/STAR) as native JSON Lines: `star-memory.jsonl.gz` to
remember, `star-queries.jsonl.gz` to ask, and `star-labels.json` with {"memory": {id: task}, "queries":
{id: {"kind", "task", "dialogue"}}}. The ranking's constants were chosen on the tuning half of the dialogues.
"""

import argparse
import gzip
import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean

from extractor import EpisodeManager

KINDS = ("opening", "midway", "switched")
ABSENT = (
    ("bank", "doctor", "apartment", "trivia"),
    ("weather", "spaceship", "ride", "meeting"),
    ("plane", "trip", "restaurant"),
    ("hotel", "party"),
)
SMALL_SIZES = (1, 5, 25)
SMALL_STORES = 20


def read_lines(path):
    with gzip.open(path) as lines:
        return {record["id"]: record["messages"] for record in map(json.loads, lines)}


def domain(task):
    return task.split("_")[0]


class Study:
    """Remembers STAR dialogues in a scope for each measurement, and prints how recall does there."""

    def __init__(self, memory, data):
        labels = json.loads((data / "star-labels.json").read_bytes())
        self.memory = memory
        self.tasks = labels["memory"]
        self.labels = labels["queries"]
        self.remembered = read_lines(data / "star-memory.jsonl.gz")
        self.queries = read_lines(data / "star-queries.jsonl.gz")
        self.openings = [name for name, label in self.labels.items() if label["kind"] == "opening"]

    def remember(self, scope, names):
        for name in names:
            self.memory.extract(self.remembered[name], conversation_id=name, scope=scope)

    def first_task(self, scope, name):
        """The task of the first episode that is recalled for the named query, or None if there is none."""
        found = self.memory.recall(self.queries[name], scope=scope, k=1, any_outcome=True).episodes
        return self.tasks[found[0].conversation_id] if found else None

    def same_task_first(self):
        self.remember("all", self.remembered)
        hits = defaultdict(list)
        for name, label in self.labels.items():
            half = ("tuning", "held-out")[label["dialogue"] // 5 % 2]
            is_right = self.first_task("all", name) == label["task"]
            hits[half, label["kind"]].append(is_right)
            hits["all", label["kind"]].append(is_right)
        for half in ("tuning", "held-out", "all"):
            print(f"same task first, {half}:", ", ".join(f"{k} {mean(hits[half, k]):.3f}" for k in KINDS))

    def silence(self, absent):
        """How often recall finds nothing for a query from a domain that was left out of the memory."""
        scope = "without " + ", ".join(absent)
        self.remember(scope, [name for name, task in self.tasks.items() if domain(task) not in absent])
        strangers = [name for name in self.openings if domain(self.labels[name]["task"]) in absent]
        print(f"silent {scope}: {mean(self.first_task(scope, name) is None for name in strangers):.3f}")

    def small_stores(self, size):
        chance = random.Random(size)
        found = []
        silent = []
        for number in range(SMALL_STORES):
            scope = f"{size}-{number}"
            names = chance.sample(sorted(self.tasks), size)
            self.remember(scope, names)
            tasks = {self.tasks[name] for name in names}
            domains = set(map(domain, tasks))
            known = [name for name in self.openings if self.labels[name]["task"] in tasks]
            unknown = [name for name in self.openings if domain(self.labels[name]["task"]) not in domains]
            for name in chance.sample(known, min(len(known), 20)):
                found.append(self.first_task(scope, name) == self.labels[name]["task"])
            for name in chance.sample(unknown, min(len(unknown), 20)):
                silent.append(self.first_task(scope, name) is None)
        print(
            f"stores of {size}: same task first {mean(found):.3f}, silent on other domains {mean(silent):.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--embeddings", help="another embedding model")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as db,
        EpisodeManager("verbatim", db=db, embeddings=options.embeddings) as memory,
    ):
        study = Study(memory, options.data)
        study.same_task_first()
        for absent in ABSENT:
            study.silence(absent)
        for size in SMALL_SIZES:
            study.small_stores(size)


if __name__ == "__main__":
    main()
