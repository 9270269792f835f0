"""What a thousand tau-bench runs cost with the plain LangMem recipe, with direct calls, and in a batch.

python -m benchmarks.cost DATA

The real clients talk to a loopback server. It counts four characters of a request as a token, and it
reports the same assumed output for every call, since no model writes here.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from langchain_core.embeddings import DeterministicFakeEmbedding

from benchmarks.common import load
from benchmarks.langmem_recipe import request_sizes
from extractor import EpisodeManager
from extractor.llm.meter import price
from tests.llm.batch_server import BatchProvider
from tests.provider import MODEL

ASSUMED_OUTPUT_TOKENS = 400


def with_the_recipe(runs, server):
    sizes = request_sizes(runs, server)
    return len(sizes), sum(sizes), sum(price(MODEL, size, ASSUMED_OUTPUT_TOKENS) for size in sizes)


def with_episodes(runs, batch):
    logs = [{"id": run["id"], "messages": run["messages"]} for run in runs]
    embeddings = DeterministicFakeEmbedding(size=16)
    with tempfile.TemporaryDirectory() as db, EpisodeManager(MODEL, db=db, embeddings=embeddings) as memory:
        done = memory.extract_many(logs, batch=batch)
    assert done.stored == len(runs)
    return done.calls, done.input_tokens, done.cost


def main():
    runs = load(Path(sys.argv[1], "tau-runs.jsonl.gz"))
    with BatchProvider() as server:
        server.output_tokens = ASSUMED_OUTPUT_TOKENS
        os.environ.update(server.environment)
        measured = {
            "recipe": with_the_recipe(runs, server),
            "direct": with_episodes(runs, batch=False),
            "batch": with_episodes(runs, batch=True),
        }
    scale = 1000 / len(runs)
    for way, (calls, tokens, cost) in measured.items():
        figures = {"calls": calls * scale, "input_tokens": tokens * scale, "dollars": round(cost * scale, 3)}
        print(json.dumps({"way": way, **figures}))


if __name__ == "__main__":
    main()
