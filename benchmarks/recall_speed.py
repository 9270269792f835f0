"""How fast `EpisodeManager.recall` is in one large scope, beside LangGraph's indexed stores.

    python benchmarks/recall_speed.py                 10,000, 100,000 and 1,000,000 episodes
    python benchmarks/recall_speed.py --json          100,000 alone; the last line is JSON

Every timing includes embedding the query with the real default model, and no text is asked twice. The
stores search by the last user message alone, which is the least they can do for a conversation.

The episodes are synthetic. Each vector is the real embedding of one of 1,000 requests, plus half that of one
of 120 circumstances, plus noise; the replies are made-up words with Zipf frequencies. All three systems get
the same vectors. Agreement is the share of the exact top ten, from a full scan, that recall also returns.
"""

import os

# One thread for every system. It must be set before numpy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
import itertools
import json
import random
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

from extractor.records import Step, StoredEpisode, utc_now
from extractor.search import RecallIndex, block, entries
from extractor.search.embedder import Embedder, unit
from extractor.search.onnx import DEFAULT_MODEL
from extractor.search.space import measure
from extractor.storage.backends import database_at
from extractor.storage.catalog import Catalog
from extractor.storage.episodes import EPISODES
from extractor.storage.index_rows import SPACE_SETTING

SIZES = (10_000, 100_000, 1_000_000)
BATCH = 2000
QUERIES = 60
TURNS = 20
IN_MEMORY_LIMIT = 200_000
"""`InMemoryStore` keeps a vector as 384 Python floats: 12 GB at a million."""


def listed(text):
    return [item.strip() for item in text.split(",")]


PRODUCTS = listed(
    """kettle, laptop, router, camera, bicycle, fridge, doorbell, scooter, printer, monitor, headset, oven,
    tablet, watch, speaker, drone, mattress, desk, treadmill, blender, projector, keyboard, thermostat, drill,
    lawnmower, heater, television, guitar, tent, stroller, toaster, phone, dishwasher, vacuum, lamp, sofa,
    microphone, console, telescope, freezer"""
)
PROBLEMS = listed(
    """arrived broken, never arrived, was charged twice, will not switch on, makes a loud noise, overheats,
    is missing a part, came in the wrong colour, needs a repair under warranty, leaks, smells of burning,
    went to the wrong address, has no manual, is cheaper elsewhere, was recalled, keeps restarting,
    is too large, needs installing, was stolen, is out of stock, has a scratch, should be returned,
    needs an invoice, was a gift I want to swap, shows an error code"""
)
PEOPLE = listed(
    "my mother, my landlord, a colleague, our school, my son, a neighbour, the club, my boss, a client, us"
)
NEEDS = listed(
    """before the weekend, for a wedding, for work, by tomorrow, for a trip abroad, for an exam, after a move,
    for a birthday, every morning, for a trade fair, this winter, in the workshop"""
)
REQUESTS = [f"My {product} {problem}." for product in PRODUCTS for problem in PROBLEMS]
CIRCUMSTANCES = [f"It is needed by {person} {need}." for person in PEOPLE for need in NEEDS]
WORDS = ["".join(parts) for parts in itertools.product(*["bdfgklmnprtvz", "aiou"] * 3)][::3]
REPLIES = ["I see. Which model is it?", "When did you first notice that?", "Let me check the order for you."]


class Corpus:
    """The same episodes and vectors in every process."""

    def __init__(self, folder):
        path = folder / "parts.npy"
        if not path.exists():
            np.save(path, Embedder(DEFAULT_MODEL).embed(REQUESTS + CIRCUMSTANCES))
        self.requests, self.circumstances = np.split(np.load(path), [len(REQUESTS)])

    def batches(self, size):
        """Episode ids, requests, replies and vectors."""
        for start in range(0, size, BATCH):
            chance, count = np.random.default_rng(start), min(BATCH, size - start)
            request = chance.integers(len(REQUESTS), size=count)
            detail = chance.integers(len(CIRCUMSTANCES), size=count)
            noise = unit(chance.standard_normal((count, self.requests.shape[1]), np.float32))
            words = (chance.zipf(1.2, (count, 40)) % len(WORDS)).tolist()
            yield (
                [f"episode-{number}" for number in range(start, start + count)],
                [f"{REQUESTS[r]} {CIRCUMSTANCES[d]}" for r, d in zip(request, detail, strict=True)],
                [f"{REPLIES[row[0] % 3]} {' '.join(WORDS[word] for word in row)}" for row in words],
                unit(self.requests[request] + 0.5 * self.circumstances[detail] + 0.5 * noise),
            )


class Prepared:
    """Stands in for the model while a system is filled: it hands out the batch's vectors."""

    def __init__(self):
        self.model, self.batch = Embedder(DEFAULT_MODEL), None

    def embed(self, texts):
        return self.model.embed(texts) if self.batch is None else self.batch

    def __call__(self, texts):
        return self.embed(texts).tolist()


class Ours:
    name = "EpisodeManager.recall"

    def __init__(self, folder, size):
        from extractor import EpisodeManager

        self.folder, self.size = folder, size
        self.memory = EpisodeManager("verbatim", db=folder / "db")

    def fill(self):
        """Only the index and the store, which are what recall reads."""
        with closing(Catalog(database_at(self.folder / "db"))) as catalog:
            index, vectors, now = RecallIndex(catalog, None), Prepared(), utc_now()
            space = measure(vectors.model)
            catalog.settle(SPACE_SETTING, space.model_dump())
            for ids, requests, replies, vectors.batch in Corpus(self.folder).batches(self.size):
                episodes = [
                    StoredEpisode(
                        id=name,
                        conversation_id=name,
                        scope="default",
                        content={"observation": request, "action": reply, "result": "Settled."},
                        outcome=("success", "success", "unknown", "failure")[at % 4],
                        user_turns=[request],
                        steps=[Step(message=2, kind="reply", text=reply)],
                        occurred_at=now,
                        recorded_at=now,
                        model="verbatim",
                        recipe="benchmark",
                    )
                    for at, (name, request, reply) in enumerate(zip(ids, requests, replies, strict=True))
                ]
                with catalog.write() as transaction:
                    index.write(transaction, entries.prepare(episodes, vectors, space, is_postgres=False))
                catalog.store.apply({(EPISODES, e.scope, e.id): e.model_dump(mode="json") for e in episodes})

    def search(self, messages):
        return self.memory.recall(messages, k=2).episodes

    def agreement(self, messages):
        def top_ten():
            return {hit.id for hit in self.memory.recall(messages, k=10, any_outcome=True).episodes}

        found = top_ten()
        with patch.object(block, "SHORTLIST", self.size):
            exact = top_ten()
        return len(found & exact), len(exact)


class LangGraph:
    def __init__(self, folder, size):
        self.folder, self.size, self.vectors = folder, size, Prepared()
        self.store = self.open({"dims": 384, "embed": self.vectors, "fields": ["text"]})

    def fill(self):
        from langgraph.store.base import PutOp

        for ids, requests, _, vectors in Corpus(self.folder).batches(self.size):
            self.vectors.batch = vectors
            # The id keeps the texts apart: a store embeds equal texts once.
            values = [{"text": f"{request} {name}"} for name, request in zip(ids, requests, strict=True)]
            self.store.batch(
                [PutOp((EPISODES,), name, value) for name, value in zip(ids, values, strict=True)]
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


def conversations(turns, seed):
    """Endless conversations of `turns` user turns, in which no user turn ever comes again."""
    chance, said = random.Random(seed), set()
    while True:
        messages, product, problem = [], chance.choice(PRODUCTS), chance.choice(PROBLEMS)
        while len(messages) < 2 * turns:
            if chance.random() < 0.1:
                product, problem = chance.choice(PRODUCTS), chance.choice(PROBLEMS)
            person, need = chance.choice(PEOPLE), chance.choice(NEEDS)
            text = f"{'The' if turns == 1 else 'That'} {product} for {person} {problem}, it's wanted {need}"
            if text not in said:
                said.add(text)
                reply = " ".join([chance.choice(REPLIES), *chance.sample(WORDS[:200], 6)])
                messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        yield messages[:-1]


def systems_for(size):
    systems = [Ours]
    if hasattr(sqlite3.Connection, "enable_load_extension"):
        systems.append(Sqlite)
    else:
        print("  SqliteStore is left out: this Python's sqlite3 cannot load the vector extension.")
        print("  It is the faster store, so the speedup against InMemoryStore alone is too flattering.")
    if size <= IN_MEMORY_LIMIT:
        systems.append(InMemory)
    else:
        print(f"  InMemoryStore is left out: it needs about {size * 384 * 32 / 1e9:.0f} GB at this size.")
    return systems


def time_searches(systems, turns, store_queries):
    """Interleaved, so that a busy machine slows all of them alike."""
    seconds, silent = {system.name: [] for system in systems}, 0
    for at, messages in enumerate(itertools.islice(conversations(turns, seed=turns), QUERIES)):
        for system in systems if at % (QUERIES // store_queries) == 0 else systems[:1]:
            start = time.perf_counter()
            found = system.search(messages)
            seconds[system.name].append(time.perf_counter() - start)
            silent += not found
    if silent:
        print(f"  {silent} of the {QUERIES} queries of {turns} turns found no relevant example.")
    return {
        name: {"median_ms": round(1000 * np.median(s), 1), "p95_ms": round(1000 * np.percentile(s, 95), 1)}
        for name, s in seconds.items()
    }


def cold_start(name, folder, size):
    """A new process, from its start to its first answer."""
    start = time.perf_counter()
    command = [sys.executable, __file__, "--first-answer", name, str(folder), "--sizes", str(size)]
    peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"cold_start_s": round(time.perf_counter() - start, 1), "peak_memory_mb": int(peak)}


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


def run(size, folder):
    print(f"{size:,} episodes")
    systems = [system(folder, size) for system in systems_for(size)]
    for system in systems:
        system.fill()
        system.search([{"role": "user", "content": "Is my kettle under warranty?"}])
    store_queries = 20 if size < 100_000 else 6
    text, conversation = (
        time_searches(systems, 1, store_queries),
        time_searches(systems, TURNS, store_queries),
    )
    asked = [messages for turns in (1, TURNS) for messages in itertools.islice(conversations(turns, 7), 50)]
    agreed, exact = np.sum([systems[0].agreement(messages) for messages in asked], axis=0)
    result = {"episodes": size, "agreement": round(agreed / exact, 4), "speedup": None, "systems": {}}
    for name in text:
        row = {"text": text[name], "conversation": conversation[name], **cold_start(name, folder, size)}
        result["systems"][name] = row
        times = [
            f"{t['median_ms']:8.1f} ms (p95 {t['p95_ms']:8.1f})" for t in (text[name], conversation[name])
        ]
        print(
            f"  {name:22} text {times[0]}  {TURNS} turns {times[1]}  "
            f"cold start {row['cold_start_s']} s  peak {row['peak_memory_mb']} MB"
        )
    if stores := [system.name for system in systems[1:]]:
        result["baseline"] = faster = min(stores, key=lambda name: text[name]["median_ms"])
        for field, times in (("speedup", text), ("conversation_speedup", conversation)):
            result[field] = round(times[faster]["median_ms"] / times[Ours.name]["median_ms"], 1)
        print(
            f"  against {faster}: {result['speedup']}x for text, {result['conversation_speedup']}x for turns"
        )
    print(f"  agreement with exact search: {result['agreement']}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--json", action="store_true", help="100,000 episodes alone, and JSON as the last line"
    )
    parser.add_argument("--sizes", type=int, nargs="+", help="other numbers of episodes")
    parser.add_argument("--first-answer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_answer:
        first_answer(*options.first_answer, options.sizes[0])
    for size in options.sizes or ([100_000] if options.json else SIZES):
        with tempfile.TemporaryDirectory() as folder:
            result = run(size, Path(folder))
        if options.json:
            print(json.dumps(result))


if __name__ == "__main__":
    main()
