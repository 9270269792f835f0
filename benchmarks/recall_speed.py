"""How fast `EpisodeManager.recall` is in one large scope, beside LangGraph's indexed store.

    python -m benchmarks.recall_speed                    10,000 and 100,000 episodes in a folder
    python -m benchmarks.recall_speed --json             100,000 alone; the last line is JSON
    python -m benchmarks.recall_speed --sizes 1000000 --keep FOLDER
    python -m benchmarks.recall_speed --postgres URL     beside PostgresStore, in new databases on that server

Timings include embedding with the real default model. They are CPU time for a folder, and elapsed time for
Postgres, whose work is done by the server. No text is asked twice.

text          one request, from the user who owns the episodes
agent's turn  the 20th turn of a stranger's conversation, rendered. As in an agent, the turns before it were
              recalled too, so only the last is new to the embedder
all new       the same with all 20 turns new

The store holds the same vectors, and searches by the last user message alone. Agreement is the share of the
top ten of a folder's full scan that recall also returns.
"""

import argparse
import itertools
import json
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from sqlalchemy import make_url

from benchmarks.recall_corpus import OWNER, Corpus, conversations, episode
from extractor import EpisodeManager
from extractor.pipeline.commit.committer import Change
from extractor.recall import candidates
from extractor.recall.embedding import DEFAULT_MODEL, load
from extractor.sharing import with_shared_copies

SIZES = (10_000, 100_000)
QUERIES = 60
TURNS = 20
KINDS = ("text", "agent's turn", "all new")
NAMESPACE = ("baseline",)


class Model:
    """The default model. While a system is filled, it hands out the corpus's vectors instead."""

    def __init__(self):
        self.batch = None

    def embed_documents(self, texts):
        return list(load(DEFAULT_MODEL)(texts)) if self.batch is None else self.batch

    def __call__(self, texts):
        return np.array(self.embed_documents(texts)).tolist()


class Ours:
    name = "EpisodeManager.recall"

    def __init__(self, folder, url=None):
        self.model = Model()
        self.memory = EpisodeManager("verbatim", db=url or folder / "db", embeddings=self.model)

    def fill(self, batches, is_written):
        """Through the commit's last step, since there are no conversations to extract."""
        parts = self.memory.components
        parts.index.embed([])  # The db measures its model now, on real texts.
        for numbers, requests, summaries, self.model.batch in batches:
            episodes = list(map(episode, numbers, requests, summaries, itertools.repeat(is_written)))
            episodes = with_shared_copies(episodes, [], lambda: None)
            entries = parts.index.prepare(episodes)
            with parts.catalog.write() as transaction:
                parts.committer.apply(transaction, Change(added=episodes), entries)
        self.model.batch = None

    def search(self, messages):
        if len(messages) == 1:
            return self.memory.recall(messages[0]["content"], user=OWNER).episodes
        return self.memory.recall(messages, user="stranger").as_prompt()

    def agreement(self, messages, size):
        def top_ten():
            return {
                hit.id for hit in self.memory.recall(messages, k=10, any_outcome=True, user=OWNER).episodes
            }

        found = top_ten()
        with patch.object(candidates, "SHORTLISTED", size):
            exact = top_ten()
        return len(found & exact), len(exact)


class Baseline:
    """LangGraph's own indexed store for this kind of db."""

    def __init__(self, folder, url=None):
        self.model = Model()
        index = {"dims": 384, "embed": self.model, "fields": ["text"]}
        if url:
            import psycopg
            from langgraph.store.postgres import PostgresStore

            connection = psycopg.connect(url, autocommit=True, row_factory=psycopg.rows.dict_row)
            self.store = PostgresStore(connection, index=index)
        elif hasattr(sqlite3.Connection, "enable_load_extension"):
            from langgraph.store.sqlite import SqliteStore

            self.store = SqliteStore(
                sqlite3.connect(folder / "baseline.sqlite", isolation_level=None), index=index
            )
        else:
            from langgraph.store.memory import InMemoryStore

            self.store = InMemoryStore(index=index)
        self.name = type(self.store).__name__
        self.is_kept = hasattr(self.store, "setup")
        if self.is_kept:
            self.store.setup()

    def fill(self, batches, is_written):
        from langgraph.store.base import PutOp

        for numbers, requests, _, self.model.batch in batches:
            # The number keeps the texts apart: a store embeds equal texts once.
            pairs = zip(numbers, requests, strict=True)
            self.store.batch([PutOp(NAMESPACE, str(n), {"text": f"{request} {n}"}) for n, request in pairs])
        self.model.batch = None

    def search(self, messages):
        return self.store.search(NAMESPACE, query=messages[-1]["content"], limit=2)


def time_searches(ours, baseline, kind, baseline_queries, clock):
    """Interleaved, so that a busy machine slows both alike."""
    seconds = {ours.name: [], baseline.name: []}
    silent = 0
    asked = conversations(1 if kind == "text" else TURNS, seed=KINDS.index(kind))
    for at, messages in enumerate(itertools.islice(asked, QUERIES)):
        if kind == "agent's turn":
            for length in range(len(messages) - 6, len(messages), 2):
                ours.search(messages[:length])
        for system in (ours, baseline) if at % (QUERIES // baseline_queries) == 0 else (ours,):
            start = clock()
            found = system.search(messages)
            seconds[system.name].append(clock() - start)
            silent += not found
    if silent:
        print(f"  {silent} of the {QUERIES} queries ({kind}) found no relevant example.")
    return {
        name: {"median_ms": round(1000 * np.median(s), 1), "p95_ms": round(1000 * np.percentile(s, 95), 1)}
        for name, s in seconds.items()
    }


def cold_start(folder):
    """The CPU time of a new process, from its start to its first recall."""
    start = sum(os.times()[2:4])
    command = [sys.executable, "-m", __spec__.name, "--first-answer", str(folder)]
    peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"cold_start_s": round(sum(os.times()[2:4]) - start, 1), "peak_memory_mb": int(peak)}


def first_answer(folder):
    Ours(folder).search(next(conversations(1, seed=0)))
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage carries over the parent's peak.
        print(int(status.read_text().split("VmHWM:")[1].split()[0]) // 1024, flush=True)
    else:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20, flush=True)
    os._exit(0)  # Tearing down is no part of starting.


def run(size, folder, urls, is_written):
    print(f"{size:,} episodes", flush=True)
    ours, baseline = Ours(folder, urls[0]), Baseline(folder, urls[1])
    if not baseline.is_kept:
        print("  This Python's sqlite3 cannot load SqliteStore's vector extension. InMemoryStore stands in:")
        print(f"  it is slower, which flatters the ratios, and needs about {size * 12e-6:.1f} GB.")
    for system in (ours, baseline):
        filled = folder / f"{system.name}.filled"
        if not filled.exists() or (system is baseline and not baseline.is_kept):
            system.fill(Corpus(folder).batches(size), is_written)
            filled.touch()
        system.search(next(conversations(2, seed=9)))
    clock = time.perf_counter if urls[0] else time.process_time
    times = {kind: time_searches(ours, baseline, kind, 20 if size < 100_000 else 10, clock) for kind in KINDS}
    systems = {name: {kind: times[kind][name] for kind in KINDS} for name in (ours.name, baseline.name)}
    for name, row in systems.items():
        print(f"  {name:22}", *(f" {k} {row[k]['median_ms']} ms (p95 {row[k]['p95_ms']})" for k in KINDS))
    ratios = {
        k: round(t[baseline.name]["median_ms"] / t[ours.name]["median_ms"], 1) for k, t in times.items()
    }
    print(f"  against {baseline.name}: {', '.join(f'{ratio}x ({kind})' for kind, ratio in ratios.items())}")
    result = {"episodes": size, "baseline": baseline.name, "systems": systems}
    result |= {"speedup": ratios["text"], "conversation_speedup": ratios["agent's turn"]}
    if not urls[0]:
        asked = [
            messages for turns in (1, TURNS) for messages in itertools.islice(conversations(turns, 7), 15)
        ]
        agreed, exact = np.sum([ours.agreement(messages, size) for messages in asked], axis=0)
        result |= {"agreement": round(agreed / exact, 4), **cold_start(folder)}
        print(
            "  agreement {agreement}  cold start {cold_start_s} s  peak {peak_memory_mb} MB".format(**result)
        )
    ours.memory.close()
    return result


@contextmanager
def databases(server, name, is_kept):
    """The URLs of a database for each system, or Nones for a folder."""
    if server is None:
        yield None, None
        return
    import psycopg

    names = [f"recall_speed_{name}_{system}" for system in ("ours", "baseline")]
    with psycopg.connect(server, autocommit=True) as admin:
        existing = {row[0] for row in admin.execute("SELECT datname FROM pg_database")}
        created = [one for one in names if not (is_kept and one in existing)]
        for one in created:
            admin.execute(f"CREATE DATABASE {one}")
        try:
            yield [make_url(server).set(database=one).render_as_string(hide_password=False) for one in names]
        finally:
            for one in () if is_kept else created:
                admin.execute(f"DROP DATABASE {one} WITH (FORCE)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="100,000 episodes, and JSON as the last line")
    parser.add_argument("--sizes", type=int, nargs="+", help="other numbers of episodes")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the filled dbs for the next run")
    parser.add_argument("--postgres", metavar="URL", help="a server on which databases may be created")
    parser.add_argument(
        "--takeaways", action="store_true", help="episodes with takeaways, a dozen to a block"
    )
    parser.add_argument("--first-answer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_answer:
        first_answer(options.first_answer)
    for size in options.sizes or ([100_000] if options.json else SIZES):
        name = f"{size}{'_takeaways' * options.takeaways}"
        with (
            tempfile.TemporaryDirectory() as temporary,
            databases(options.postgres, name, bool(options.keep)) as urls,
        ):
            folder = (options.keep or Path(temporary)) / f"{name}{'_postgres' * bool(options.postgres)}"
            folder.mkdir(parents=True, exist_ok=True)
            result = run(size, folder, urls, options.takeaways)
        if options.json:
            print(json.dumps(result))


if __name__ == "__main__":
    main()
