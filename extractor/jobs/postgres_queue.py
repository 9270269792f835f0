"""Procrastinate hands pending conversations to any number of machines."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import datetime
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from extractor.errors import StorageError, needs_extra
from extractor.jobs.attempt import Job
from extractor.jobs.queue import GRACE_SECONDS, POLL_SECONDS, JobQueue
from extractor.records import utc_now
from extractor.records.conversation import Conversation
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.database import SETUP_SECONDS
from extractor.storage.queue import ProcrastinateRows
from extractor.threads import DaemonPool

with needs_extra("postgres", "A Postgres db"):
    import procrastinate
    from procrastinate.exceptions import ConnectorException
    from procrastinate.schema import SchemaManager

QUEUE = "episodes"
TASK = "episodes.extract"
HEARTBEAT_SECONDS = 2
STALLED_SECONDS = 15
SWEEP_SECONDS = 1

MIGRATED_SETTING = "procrastinate_migration"
"""The name of the last of Procrastinate's migrations that the db has had."""
_OLDEST_SUPPORTED = "03.04.00_50_post_add_retry_failed_job_procedure.sql"


class PostgresQueue(JobQueue):
    """The queue of a Postgres db.

    Jobs take no Procrastinate lock: a delayed job would block a newer one, and a repeat is harmless.
    """

    def __init__(self, catalog: Catalog, conninfo: str) -> None:
        super().__init__(catalog)
        self._conninfo = conninfo
        self._sender = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
        self._is_prepared = False

    def prepare(self) -> None:
        """Create Procrastinate's tables, or migrate them to its installed version. It does neither itself."""
        if self._is_prepared:
            return
        migrations = sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql"))
        with self._catalog.database.lock("setup", SETUP_SECONDS), self._catalog.write() as transaction:
            rows = transaction.rows(ProcrastinateRows)
            if not rows.is_installed():
                rows.execute(SchemaManager.get_schema())
                transaction.settings.put(MIGRATED_SETTING, migrations[-1].name)
            applied = transaction.settings.get(MIGRATED_SETTING) or _OLDEST_SUPPORTED
            for migration in migrations:
                if migration.name > applied:
                    rows.migrate(migration)
                    transaction.settings.put(MIGRATED_SETTING, migration.name)
        self._is_prepared = True

    def enqueue(self, transaction: Transaction, conversation: Conversation) -> None:
        later = conversation.due_at if conversation.due_at > utc_now() else None
        self._defer(transaction, [conversation.key], schedule_at=later)

    def workers(self) -> int:
        self.prepare()
        with self._catalog.read() as transaction:
            return transaction.rows(ProcrastinateRows).workers_heard_within(STALLED_SECONDS)

    @contextlib.contextmanager
    def consume(self, concurrency: int, stop: threading.Event) -> Iterator[Iterator[Job | None]]:
        """Procrastinate's worker runs on a thread of its own. It holds each job until that is settled."""
        self.prepare()
        inbox: SimpleQueue[Job] = SimpleQueue()
        held: set[Job] = set()
        leave = threading.Event()

        async def hand_over(key: str) -> None:
            job = Job(key, is_queued=True)
            held.add(job)
            if not leave.is_set():
                inbox.put(job)
                await asyncio.wrap_future(job.settled)
            held.remove(job)

        def serve() -> None:
            # psycopg cannot use the event loop that Windows has by default.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self._run_worker(hand_over, concurrency, leave))

        with DaemonPool(1) as pool:
            serving = pool.submit(serve)
        try:
            yield self._deliveries(inbox, stop, serving)
        finally:
            leave.set()
            for job in held.copy():
                job.release()  # If it is still due, the next sweep queues it again.
            wait([serving], GRACE_SECONDS)

    def _deliveries(
        self, inbox: SimpleQueue[Job], stop: threading.Event, serving: Future[None]
    ) -> Iterator[Job | None]:
        while not stop.is_set():
            if serving.done():
                cause = serving.exception()
                what = type(cause).__name__ if cause else "the connection was lost"
                raise StorageError(f"The job queue at {self._catalog} failed ({what}).") from cause
            try:
                yield inbox.get(timeout=POLL_SECONDS / 4)
            except Empty:
                yield None

    async def _run_worker(self, task: Callable[..., Any], concurrency: int, leave: threading.Event) -> None:
        connector = procrastinate.PsycopgConnector(conninfo=self._conninfo, min_size=1, max_size=4)
        app = procrastinate.App(connector=connector)
        app.task(name=TASK, queue=QUEUE)(task)
        async with app.open_async():
            worker = asyncio.create_task(
                app.run_worker_async(
                    queues=[QUEUE],
                    concurrency=concurrency,
                    fetch_job_polling_interval=0.5,
                    shutdown_graceful_timeout=GRACE_SECONDS,
                    delete_jobs="always",
                    install_signal_handlers=False,
                    update_heartbeat_interval=HEARTBEAT_SECONDS,
                    stalled_worker_timeout=STALLED_SECONDS,
                )
            )
            try:
                while not leave.is_set() and not worker.done():
                    await _recover_stalled(app)
                    await asyncio.to_thread(self._sweep)
                    await asyncio.to_thread(leave.wait, SWEEP_SECONDS)
            finally:
                worker.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await worker

    def _sweep(self) -> None:
        """Queue a job for each due conversation that has none, such as a retry."""
        with self._catalog.database.lock("sweep", 0) as lease, self._catalog.write() as transaction:
            if lease and (keys := transaction.rows(ProcrastinateRows).due_without_a_job(QUEUE)):
                self._defer(transaction, keys)

    def _defer(self, transaction: Transaction, keys: list[str], schedule_at: datetime | None = None) -> None:
        raw = transaction.rows(ProcrastinateRows).driver_connection
        try:
            deferrer = self._sender.configure_task(TASK, queue=QUEUE, connection=raw, schedule_at=schedule_at)
            jobs: list[dict[str, Any]] = [{"key": key} for key in keys]
            deferrer.batch_defer(*jobs)
        except ConnectorException as error:
            raise StorageError(f"No job could be queued at {self._catalog}; nothing was accepted.") from error


async def _recover_stalled(app: procrastinate.App) -> None:
    """Any worker frees the jobs of one that never came back."""
    for job in await app.job_manager.get_stalled_jobs(queue=QUEUE, seconds_since_heartbeat=STALLED_SECONDS):
        with contextlib.suppress(ConnectorException):  # Another worker was first.
            await app.job_manager.retry_job(job)
