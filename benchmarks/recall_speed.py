"""How fast `EpisodeManager.recall` is in one large scope, beside LangGraph's indexed stores.

    python -m benchmarks.recall_speed                 10,000, 100,000 and 1,000,000 episodes
    python -m benchmarks.recall_speed --json          100,000 alone; the last line is JSON

Timings are CPU time and include embedding with the real default model. No text is asked twice.

text          one request, from the user who owns the episodes
agent's turn  the 20th turn of a stranger's conversation, rendered. As in an agent, the turns before it were
              recalled too, so only the last is new to the embedder
all new       the same with all 20 turns new

The stores hold the same vectors, and search by the last user message alone. Agreement is the share of the
exact top ten, from a full scan, that recall also returns.
"""

import os

# One thread for every system. It must be set before numpy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
import itertools
import json
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.recall_corpus import OWNER, Corpus, conversations, episode
from extractor.recall import block
from extractor.recall.embedding import DEFAULT_MODEL, Embedder
from extractor.recall.index import RecallIndex
from extractor.recall.space import measure
from extractor.storage.catalog import Catalog, database_at
from extractor.storage.episodes import EPISODES
from extractor.storage.index import SPACE_SETTING, entries

SIZES = (10_000, 100_000, 1_000_000)
QUERIES = 60
TURNS = 20
KINDS = ("text", "agent's turn", "all new")
IN_MEMORY_LIMIT = 200_000
"""`InMemoryStore` keeps a vector as 384 Python floats: 12 GB at a million."""


class Prepared:
    """Stands in for the model while a system is filled: it hands out the batch's vectors."""

    def __init__(self):
        self.model = Embedder(DEFAULT_MODEL)
        self.batch = None

    def embed(self, texts):
        return self.model.embed(texts) if self.batch is None else self.batch

    def __call__(self, texts):
        return self.embed(texts).tolist()


class Ours:
    name = "EpisodeManager.recall"

    def __init__(self, folder, size):
        from extractor import EpisodeManager

        self.folder = folder
        self.size = size
        self.memory = EpisodeManager("verbatim", db=folder / "db")

    def fill(self):
        """Only the index and the store, which are what recall reads."""
        with closing(Catalog(database_at(self.folder / "db"))) as catalog:
            index = RecallIndex(catalog, None)
            vectors = Prepared()
            space = measure(vectors.model)
            catalog.settle(SPACE_SETTING, space.model_dump())
            for numbers, requests, summaries, vectors.batch in Corpus(self.folder).batches(self.size):
                episodes = list(map(episode, numbers, requests, summaries))
                with catalog.write() as transaction:
                    index.add(transaction, entries.prepare(episodes, vectors, space, is_postgres=False))
                catalog.store.apply({(EPISODES, e.scope, e.id): e.model_dump(mode="json") for e in episodes})

    def search(self, messages):
        if len(messages) == 1:
            return self.memory.recall(messages[0]["content"], user=OWNER).episodes
        return self.memory.recall(messages, user="stranger").as_prompt()

    def agreement(self, messages):
        def top_ten():
            return {hit.id for hit in self.memory.recall(messages, k=10, any_outcome=True).episodes}

        found = top_ten()
        with patch.object(block, "SHORTLIST", self.size):
            exact = top_ten()
        return len(found & exact), len(exact)


class LangGraph:
    def __init__(self, folder, size):
        self.folder = folder
        self.size = size
        self.vectors = Prepared()
        self.store = self.open({"dims": 384, "embed": self.vectors, "fields": ["text"]})

    def fill(self):
        from langgraph.store.base import PutOp

        for ids, requests, _, vectors in Corpus(self.folder).batches(self.size):
            self.vectors.batch = vectors
            # The id keeps the texts apart: a store embeds equal texts once.
            values = [{"text": f"{request} {name}"} for name, request in zip(ids, requests, strict=True)]
            self.store.batch(
                [PutOp((EPISODES,), str(name), value) for name, value in zip(ids, values, strict=True)]
            )
        self.vectors.batch = None

    def search(self, messages):
        return self.store.search((EPISODES,), query=messages[-1]["content"], limit=2)


class Sqlite(LangGraph):
    name = "SqliteStore"

    def open(self, index):
        from langgraph.store.sqlite import SqliteStore

        connection = sqlite3.connect(self.folder / "baseline.sqlite", isolation_level=None)
        store = SqliteStore(connection, index=index)
        store.setup()
        return store


class InMemory(LangGraph):
    name = "InMemoryStore"

    def open(self, index):
        from langgraph.store.memory import InMemoryStore

        return InMemoryStore(index=index)


SYSTEMS = {system.name: system for system in (Ours, Sqlite, InMemory)}


def systems_for(size, with_in_memory):
    systems = [Ours]
    if hasattr(sqlite3.Connection, "enable_load_extension"):
        systems.append(Sqlite)
    else:
        print("  SqliteStore is left out: this Python's sqlite3 cannot load the vector extension.")
        print("  It is the faster store, so the speedup against InMemoryStore alone is too flattering.")
    if not with_in_memory:
        return systems
    if size <= IN_MEMORY_LIMIT:
        systems.append(InMemory)
    else:
        print(f"  InMemoryStore is left out: it needs about {size * 384 * 32 / 1e9:.0f} GB at this size.")
    return systems


def time_searches(systems, kind, store_queries):
    """Interleaved, so that a busy machine slows all of them alike."""
    seconds = {system.name: [] for system in systems}
    silent = 0
    asked = conversations(1 if kind == "text" else TURNS, seed=KINDS.index(kind))
    for at, messages in enumerate(itertools.islice(asked, QUERIES)):
        if kind == "agent's turn":
            for length in range(len(messages) - 6, len(messages), 2):
                systems[0].search(messages[:length])
        for system in systems if at % (QUERIES // store_queries) == 0 else systems[:1]:
            start = time.process_time()
            found = system.search(messages)
            seconds[system.name].append(time.process_time() - start)
            silent += not found
    if silent:
        print(f"  {silent} of the {QUERIES} queries ({kind}) found no relevant example.")
    return {
        name: {"median_ms": round(1000 * np.median(s), 1), "p95_ms": round(1000 * np.percentile(s, 95), 1)}
        for name, s in seconds.items()
    }


def cold_start(name, folder, size):
    """The CPU time of a new process, from its start to its first answer."""
    start = sum(os.times()[2:4])
    command = [sys.executable, "-m", __spec__.name, "--first-answer", name, str(folder), "--sizes", str(size)]
    peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"cold_start_s": round(sum(os.times()[2:4]) - start, 1), "peak_memory_mb": int(peak)}


def first_answer(name, folder, size):
    system = SYSTEMS[name](Path(folder), size)
    if isinstance(system, InMemory):
        system.fill()
    system.search(next(conversations(1, seed=0)))
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage carries over the parent's peak.
        print(int(status.read_text().split("VmHWM:")[1].split()[0]) // 1024, flush=True)
    else:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20, flush=True)
    os._exit(0)  # Tearing down is no part of starting.


def run(size, folder, with_in_memory):
    print(f"{size:,} episodes")
    systems = [system(folder, size) for system in systems_for(size, with_in_memory)]
    for system in systems:
        filled = folder / f"{system.name}.filled"
        if isinstance(system, InMemory) or not filled.exists():
            system.fill()
            filled.touch()
        system.search(next(conversations(2, seed=9)))
    times = {kind: time_searches(systems, kind, 20 if size < 100_000 else 6) for kind in KINDS}
    asked = [messages for turns in (1, TURNS) for messages in itertools.islice(conversations(turns, 7), 15)]
    agreed, exact = np.sum([systems[0].agreement(messages) for messages in asked], axis=0)
    result = {"episodes": size, "agreement": round(agreed / exact, 4), "speedup": None, "systems": {}}
    for name in times["text"]:
        row = {kind: times[kind][name] for kind in KINDS} | cold_start(name, folder, size)
        result["systems"][name] = row
        shown = "  ".join(f"{kind} {row[kind]['median_ms']} ms (p95 {row[kind]['p95_ms']})" for kind in KINDS)
        print(f"  {name:22} {shown}  cold start {row['cold_start_s']} s  peak {row['peak_memory_mb']} MB")
    if stores := [system.name for system in systems[1:]]:
        faster = min(stores, key=lambda name: times["text"][name]["median_ms"])
        ratios = {
            kind: round(times[kind][faster]["median_ms"] / times[kind][Ours.name]["median_ms"], 1)
            for kind in KINDS
        }
        result |= {
            "baseline": faster,
            "speedup": ratios["text"],
            "conversation_speedup": ratios["agent's turn"],
        }
        print(f"  against {faster}: {', '.join(f'{ratio}x ({kind})' for kind, ratio in ratios.items())}")
    print(f"  agreement with exact search: {result['agreement']}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--json", action="store_true", help="100,000 episodes alone, and JSON as the last line"
    )
    parser.add_argument("--sizes", type=int, nargs="+", help="other numbers of episodes")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the filled dbs for the next run")
    parser.add_argument("--skip-in-memory", action="store_true", help="leave out the slower store")
    parser.add_argument("--first-answer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_answer:
        first_answer(*options.first_answer, options.sizes[0])
    for size in options.sizes or ([100_000] if options.json else SIZES):
        with tempfile.TemporaryDirectory() as temporary:
            folder = (options.keep or Path(temporary)) / str(size)
            folder.mkdir(parents=True, exist_ok=True)
            result = run(size, folder, not options.skip_in_memory)
        if options.json:
            print(json.dumps(result))


if __name__ == "__main__":
    main()
