"""Does recall offer the step that really came next?

    python -m benchmarks.recall_moments DATA_FOLDER

DATA_FOLDER holds STAR (github.com/RasaHQ/STAR) as `star-memory.jsonl.gz` to remember,
`star-actions.jsonl.gz` with each of its messages' actions, and `star-moments.jsonl.gz` with beginnings of
other dialogues and the `action` that followed. It also holds tau-bench's airline runs
(github.com/sierra-research/tau-bench) as `tau-runs.jsonl.gz`, with each one's task and reward in
`tau-labels.json`. The passed runs are split into three folds by task. The weights in `recall/next_steps.py`
were chosen on these same data.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.common import load
from extractor import EpisodeManager
from extractor.llm.meter import estimate_tokens

FOLDS = 3


def remember(memory, scope, conversations):
    records = ({"id": one["id"], "messages": one["messages"], "outcome": "success"} for one in conversations)
    memory.extract_many(records, scope=scope)


def star(memory, data):
    remember(memory, "star", load(data / "star-memory.jsonl.gz"))
    (actions,) = load(data / "star-actions.jsonl.gz")
    rows = []
    for moment in load(data / "star-moments.jsonl.gz"):
        found = memory.recall(moment["messages"], scope="star")
        offered = [actions[step.conversation_id][step.message - 1] for step in found.next_steps]
        rows.append(
            {
                "first": offered[:1] == [moment["action"]],
                "among_three": moment["action"] in offered,
                "silent": not offered,
                "block_tokens": estimate_tokens(found.as_prompt()),
                "note_tokens": estimate_tokens(found.as_note()),
            }
        )
    return {name: round(mean(row[name] for row in rows), 3) for name in rows[0]}


def tau(memory, data):
    labels = json.loads((data / "tau-labels.json").read_text())
    passed = [run for run in load(data / "tau-runs.jsonl.gz") if labels[run["id"]]["reward"] == 1]
    right = []
    for fold in range(FOLDS):
        held_out = [run for run in passed if labels[run["id"]]["task"] % FOLDS == fold]
        remember(memory, f"tau{fold}", [run for run in passed if run not in held_out])
        for run in held_out:
            for at, message in enumerate(run["messages"]):
                if calls := message.get("tool_calls"):
                    found = memory.recall(run["messages"][:at], scope=f"tau{fold}")
                    tools = [step.tool for step in found.next_steps if step.tool]
                    right.append(tools[:1] == [calls[0]["function"]["name"]])
    return {"next_tool": round(mean(right), 3), "calls": len(right)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder, EpisodeManager("verbatim", db=folder) as memory:
        print(json.dumps({"star": star(memory, data), "tau": tau(memory, data)}))


if __name__ == "__main__":
    main()
