"""`episodes serve` under load, over real HTTP.

    python benchmarks/http_load.py posts [--posts 2000] [--clients 32] [--db URL]
    python benchmarks/http_load.py pages [--episodes 100000] [--db URL]

`posts` kills the server with SIGKILL halfway and starts it again. Clients repeat only what was not answered,
so a lost 202 would show. It exits 1 unless every accepted conversation ends up stored exactly once.
`pages` times the review page over many episodes, which are inserted without embeddings.
Both use a temporary folder, unless --db names an empty Postgres database.
"""

import argparse
import http.client
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from urllib.parse import urlencode, urlsplit

from sqlalchemy import insert

from extractor import EpisodeManager
from extractor.records import Quote, Step, StoredEpisode, utc_now
from extractor.records.conversation import PROMPT_VERSION, Conversation
from extractor.records.filters import Cursor
from extractor.storage import tables
from extractor.storage.episodes import EPISODES, _row

PATIENCE_SECONDS = 600
REPEATS = 9
WORDS = (
    "my parcel order refund late charged twice address courier depot invoice password account label return "
    "damaged replacement voucher tracking delivery the was and please today sent checked customer asked for"
).split()


def sentence(chance: random.Random, length: int) -> str:
    return " ".join(chance.choices(WORDS, k=length)).capitalize() + "."


class Server:
    """An `episodes serve` process, which takes the same port when it is started again."""

    def __init__(self, db: str, *options: str) -> None:
        self._command = [sys.executable, "-m", "extractor", "serve", "--db", db, *options]
        self.port = 0
        self.start()

    def start(self) -> None:
        self._process = subprocess.Popen([*self._command, "--port", str(self.port)], stdout=subprocess.PIPE)
        with self._process.stdout as output:
            port = urlsplit(output.readline().decode().strip()).port
        if port is None:
            sys.exit("The server did not start.")
        self.port = port

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)


def post_all(server: Server, numbers: range, answered: list[float], repeated: set[int]) -> None:
    with closing(server.connect()) as connection:
        for number in numbers:
            chance = random.Random(number)
            deadline = time.monotonic() + PATIENCE_SECONDS
            turns = [{"role": role, "content": sentence(chance, 15)} for role in ("user", "assistant") * 3]
            body = json.dumps({"id": f"c{number}", "messages": turns})
            while True:
                started = time.monotonic()
                try:
                    connection.request(
                        "POST", "/v1/conversations", body, {"Content-Type": "application/json"}
                    )
                    response = connection.getresponse()
                    text = response.read()
                    break
                except (ConnectionError, http.client.HTTPException):
                    if started > deadline:
                        raise
                    repeated.add(number)
                    connection.close()
                    time.sleep(0.2)
            if response.status != 202:
                raise RuntimeError(f"Post {number} got {response.status}: {text!r}")
            answered.append(time.monotonic() - started)


def measure_posts(db: str, posts: int, clients: int) -> bool:
    answered: list[float] = []
    repeated: set[int] = set()
    with (
        closing(Server(db, "--model", "verbatim")) as server,
        EpisodeManager(db=db) as memory,
        ThreadPoolExecutor(clients) as pool,
    ):
        started = time.monotonic()
        jobs = [
            pool.submit(post_all, server, range(n, posts, clients), answered, repeated)
            for n in range(clients)
        ]
        while len(answered) < posts // 2 and not all(job.done() for job in jobs):
            time.sleep(0.01)
        server.kill()
        killed = time.monotonic()
        at_kill = memory.status()
        server.start()
        down = time.monotonic() - killed
        for job in jobs:
            job.result()
        posting = time.monotonic() - started
        while (status := memory.status()).pending or status.unpublished:
            if time.monotonic() > started + PATIENCE_SECONDS:
                break
            time.sleep(0.5)
        everything = time.monotonic() - started
        copies = Counter(episode.conversation_id for episode in memory.list())
        published = len(memory.store.search((EPISODES,), limit=2 * posts))
    lost = sum(copies[f"c{number}"] == 0 for number in range(posts))
    doubled = sum(count > 1 for count in copies.values())
    cuts = statistics.quantiles(answered, n=100)
    print(f"accepted    {len(answered):,} from {clients} clients in {posting:.1f} s, {down:.1f} s of it down")
    print(f"rate        {len(answered) / (posting - down):.0f} a second while up, with the worker extracting")
    print(f"latency     median {cuts[49] * 1000:.0f} ms, p95 {cuts[94] * 1000:.0f} ms")
    print(
        f"at the kill {at_kill.pending:,} pending, {at_kill.stored:,} stored; {len(repeated)} posts repeated"
    )
    print(f"in the end  {status.stored:,} stored and {published:,} in the store after {everything:.1f} s")
    print(f"            {lost} lost, {doubled} doubled, {status.failed} failed")
    return status.stored == published == posts and not lost and not doubled


def many_episodes(count: int) -> Iterator[StoredEpisode]:
    """Episodes from the past year, in no order. The first is retired, and alone mentions a zeppelin."""
    chance = random.Random(0)
    now = utc_now()
    for number in range(count):
        texts = [sentence(chance, 16) for _ in range(9)]
        yield StoredEpisode(
            id=f"{chance.getrandbits(64):016x}",
            conversation_id=f"c{number}",
            scope="default",
            user=f"u{number % 20_000}",
            content={
                "observation": texts[0] + " A zeppelin." * (number == 0),
                **dict(zip(("thoughts", "action", "result"), texts[1:], strict=False)),
            },
            outcome=chance.choices(("success", "partial", "failure", "unknown"), (6, 1, 2, 1))[0],
            state=chance.choices(("active", "flagged", "retired"), (97, 2, 1))[0] if number else "retired",
            usefulness=chance.uniform(-1, 1) * (number % 10 == 0),
            user_turns=texts[4:6],
            steps=[Step(message=2, kind="reply", text=text) for text in texts[6:]],
            evidence=[Quote(message=1, role="user", text=text) for text in texts[4:6]],
            occurred_at=now - timedelta(days=chance.uniform(0, 365)),
            recorded_at=now,
            model="generated",
            recipe="generated",
        )


def fill(db: str, count: int) -> StoredEpisode:
    """Insert the episodes, and return the hundredth oldest, whose page lies near the end of the list."""
    remaining = many_episodes(count)
    with EpisodeManager(db=db) as memory:
        database = memory.components.catalog.database
        while batch := list(itertools.islice(remaining, 5_000)):
            with database.write() as connection:
                connection.execute(insert(tables.episodes), [_row(episode) for episode in batch])
                connection.execute(insert(tables.conversations), [conversation_row(e) for e in batch])
        if database.is_postgres:
            # Autovacuum would do this within a minute, and the planner needs its statistics.
            with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                connection.exec_driver_sql("VACUUM ANALYZE")
        return memory.list(limit=1, offset=max(0, count - 100))[0]


def conversation_row(episode: StoredEpisode) -> dict[str, object]:
    times = dict.fromkeys(("occurred_at", "submitted_at", "due_at"), episode.occurred_at)
    known = Conversation(id=episode.conversation_id, scope=episode.scope, status="stored", **times)
    return known.model_dump(exclude={"id"}) | {
        "key": known.key,
        "conversation_id": known.id,
        "prompt_version": PROMPT_VERSION,
    }


def measure_pages(db: str, count: int) -> None:
    old = fill(db, count)
    lists = {
        "first page": {},
        "a page near the end": {"cursor": Cursor(old.occurred_at, old.id)},
        "flagged": {"state": "flagged"},
        "active failures": {"state": "active", "outcome": "failure"},
        "active, not approved": {"state": "active", "approved": "false"},
        "one conversation": {"conversation_id": "c7"},
        "one user": {"user": "u7"},
        "search, common words": {"search": "parcel refund"},
        "search, one retired match": {"search": "zeppelin"},
        "search, a word that is only a JSON key": {"search": "error"},
    }
    paths = {name: f"/episodes?{urlencode(query)}" for name, query in lists.items()}
    paths |= {"overview": "/", "review queue": "/review", "one episode": f"/episodes/{old.id}"}
    medians = {}
    print(f"{count:,} episodes of {len(old.model_dump_json()):,} bytes; the median of {REPEATS} requests")
    with closing(Server(db, "--no-worker")) as server, closing(server.connect()) as connection:
        for name, path in paths.items():
            times = []
            for _ in range(REPEATS):
                started = time.perf_counter()
                connection.request("GET", path)
                response = connection.getresponse()
                rows = response.read().count(b'<td class="situation">')
                times.append(time.perf_counter() - started)
                if response.status != 200:
                    sys.exit(f"{path} got {response.status}.")
            listed = f"{rows:5} rows" if name in lists else ""
            medians[name] = statistics.median(times)
            ratio = medians[name] / medians["first page"]
            print(f"{name:40}{medians[name] * 1000:7.0f} ms{ratio:6.1f} x the first page{listed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("posts", "pages"), nargs="?", default="posts")
    parser.add_argument("--posts", type=int, default=2_000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--db", help="An empty Postgres database. It is left filled.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db = options.db or folder
        with EpisodeManager(db=db) as memory:
            if memory.count(scope=None) or memory.status().pending:
                sys.exit("That db is not empty. Give the benchmark one of its own.")
        if options.what == "pages":
            measure_pages(db, options.episodes)
        elif not measure_posts(db, options.posts, options.clients):
            sys.exit(1)


if __name__ == "__main__":
    main()
