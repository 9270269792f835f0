"""Stored outcomes against each corpus's own labels.

python -m benchmarks.outcomes DATA [MODEL [CORPUS...]]

MODEL is a model's name (`verbatim` if left out), or `recorded` to replay the answers in `judged.jsonl.gz`.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.common import load
from extractor import EpisodeManager
from extractor.testing import ScriptedModel


def corpora(data):
    """Each corpus's conversations, with `truth` set to success or failure."""
    goals = json.loads((data / "star-labels.json").read_text())["outcomes"]
    runs = json.loads((data / "tau-labels.json").read_text())
    rewards = {name: "success" if run["reward"] else "failure" for name, run in runs.items()}
    return {
        "star": [row | {"truth": goals[row["id"]]} for row in load(data / "star-outcomes.jsonl.gz")],
        "tutoring": load(data / "chats.jsonl.gz"),
        "coding": load(data / "coding-runs.jsonl.gz"),
        "tau": [row | {"truth": rewards[row["id"]]} for row in load(data / "tau-runs.jsonl.gz")],
    }


def recorded_corpora(data):
    rows = load(data / "judged.jsonl.gz")
    prefixes = {"tutoring": "tutoring-", "coding": "coding-", "tau": "airline-"}
    parts = {name: [row for row in rows if row["id"].startswith(prefix)] for name, prefix in prefixes.items()}
    return parts | {"all": rows}


def extracted(rows, model):
    """Each row's label with its stored episodes."""
    current = {}
    if model == "recorded":
        model = ScriptedModel(lambda _: current["answer"])
    with tempfile.TemporaryDirectory() as folder, EpisodeManager(model, db=folder) as memory:
        for row in rows:
            current.update(row)
            yield row["truth"], memory.extract(row["messages"], conversation_id=row["id"]).episodes


def score(results):
    """An `unknown` outcome counts as wrong, whatever the label."""

    def share(label, holds):
        """The share of conversations with this label (any, for None) whose outcomes pass `holds`."""
        found = [{e.outcome for e in episodes} for truth, episodes in results if label in (truth, None)]
        return sum(map(holds, found)) / len(found)

    kept = share("success", lambda outcomes: "success" in outcomes)
    caught = share("failure", lambda outcomes: bool(outcomes & {"failure", "partial"}))
    return {
        "conversations": len(results),
        "balanced_accuracy": round((kept + caught) / 2, 2),
        "failures_stored_as_successes": round(share("failure", lambda outcomes: outcomes == {"success"}), 2),
        "unknown": round(share(None, lambda outcomes: outcomes <= {"unknown"}), 2),
        "flagged": sum(e.state == "flagged" for _, episodes in results for e in episodes),
    }


def main():
    data = Path(sys.argv[1])
    model = sys.argv[2] if sys.argv[2:] else "verbatim"
    available = recorded_corpora(data) if model == "recorded" else corpora(data)
    for name in sys.argv[3:] or available:
        results = list(extracted(available[name], model))
        print(json.dumps({"corpus": name, "model": model} | score(results)), flush=True)


if __name__ == "__main__":
    main()
