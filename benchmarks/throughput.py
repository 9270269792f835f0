"""Conversations a second beside the LangMem recipe, and `submit` latency. The provider takes 200 ms a call.

python -m benchmarks.throughput [--count 200] [--postgres URL]
"""

import argparse
import json
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
from langchain_groq import ChatGroq
from langgraph.store.memory import InMemoryStore
from langmem import ReflectionExecutor, create_memory_manager, create_memory_store_manager
from sqlalchemy import make_url

from benchmarks.common import chats, provider
from extractor import Episode, EpisodeManager
from tests.provider import MODEL

CONCURRENCY = 16
ROUNDS = 3


def per_second(logs, work):
    """Only `work` is timed, so that building a client or shutting one down counts against nobody."""
    started = time.perf_counter()
    work()
    return len(logs) / (time.perf_counter() - started)


def indexed_store(memory):
    """The fastest store, with the embedding model that we use."""
    return InMemoryStore(
        index={"dims": 384, "embed": lambda texts: memory.components.index.embed(texts).tolist()}
    )


def reflection_executor(memory, logs):
    store = indexed_store(memory)
    manager = create_memory_store_manager(
        ChatGroq(model=MODEL[5:]), schemas=[Episode], namespace=("episodes", "{thread_id}"), store=store
    )
    with ReflectionExecutor(manager, store=store) as executor:
        configs = [{"configurable": {"thread_id": log["id"]}} for log in logs]
        inputs = [{"messages": log["messages"]} for log in logs]
        rate = per_second(logs, lambda: [job.result() for job in list(map(executor.submit, inputs, configs))])
    assert len(store.search(("episodes",), limit=len(logs))) == len(logs)
    return rate


def concurrent_recipe(memory, logs):
    store, manager = (
        indexed_store(memory),
        create_memory_manager(ChatGroq(model=MODEL[5:]), schemas=[Episode]),
    )

    def one(log):
        (found,) = manager.invoke({"messages": log["messages"]})
        store.put(("episodes",), found.id, {"kind": "Episode", "content": found.content.model_dump()})

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        return per_second(logs, lambda: list(pool.map(one, logs)))


def ours(memory, logs):
    def work():
        assert memory.extract_many(logs).stored == len(logs)

    return per_second(logs, work)


def ours_in_background(memory, logs):
    def work():
        for log in logs:
            memory.submit(log["messages"], conversation_id=log["id"])
        assert memory.drain().stored == len(logs)

    return per_second(logs, work)


def milliseconds(action, items):
    times = []
    for item in items:
        started = time.perf_counter()
        action(item)
        times.append(1000 * (time.perf_counter() - started))
    return {
        "median_ms": round(statistics.median(times), 2),
        "p95_ms": round(statistics.quantiles(times, n=20)[-1], 2),
    }


def submit_latency(db):
    with EpisodeManager(db=db) as memory:
        return milliseconds(lambda log: memory.submit(log["messages"], conversation_id=log["id"]), chats(300))


def bare_insert_latency(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (record)")
        return milliseconds(
            lambda log: connection.execute("INSERT INTO t VALUES (?)", [json.dumps(log)]), chats(300)
        )


def postgres_workers(url, workers, count):
    """Four calls at once for each worker, timed over the middle of the run, when all have started."""
    with EpisodeManager(db=url) as memory:
        command = [sys.executable, "-m", "extractor", "worker", "--db", url, "--concurrency", "4"]
        running = [
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            for _ in range(workers)
        ]
        try:
            for start, size in ((0, 40), (40, count)):  # The first lot warms the workers up.
                while memory.status().workers < workers:
                    time.sleep(0.5)
                for log in chats(size, start):
                    memory.submit(log["messages"], conversation_id=log["id"], after=3)
                marks = []
                for share in (0.2, 0.9, 1):
                    while (done := memory.count() - start) < share * size:
                        time.sleep(0.1)
                    marks.append((done, time.perf_counter()))
            return round((marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1]), 1)
        finally:
            for process in running:
                process.terminate()
                process.wait()


def on_postgres(server, measure, *arguments):
    name = f"bench_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            return measure(
                make_url(server).set(database=name).render_as_string(hide_password=False), *arguments
            )
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--postgres", help="a server on which databases may be created")
    options = parser.parse_args()
    runners = {
        ours: options.count,
        ours_in_background: options.count,
        concurrent_recipe: options.count,
        reflection_executor: 12,
    }
    with provider(latency=0.2), tempfile.TemporaryDirectory() as folder:
        rates = {runner.__name__: [] for runner in runners}
        start = 0
        with EpisodeManager(MODEL, db=Path(folder, "db"), concurrency=CONCURRENCY) as memory:
            for round_ in range(ROUNDS + 1):  # Interleaved; the first round only warms up.
                for runner, count in runners.items():
                    logs = list(chats(count if round_ else 4, start := start + options.count))
                    rates[runner.__name__].append(runner(memory, logs))
        result = {name: round(statistics.median(values[1:]), 1) for name, values in rates.items()}
        for name in ("reflection_executor", "concurrent_recipe"):
            result[f"times_{name}"] = round(result["ours"] / result[name], 2)
        result["submit"] = submit_latency(Path(folder, "submit"))
        result["bare_sqlite_insert"] = bare_insert_latency(Path(folder, "bare.sqlite"))
        if options.postgres:
            result["submit_on_postgres"] = on_postgres(options.postgres, submit_latency)
            for workers in (1, 2):
                result[f"postgres_workers_{workers}"] = on_postgres(
                    options.postgres, postgres_workers, workers, options.count
                )
    print(json.dumps(result))


if __name__ == "__main__":
    main()
