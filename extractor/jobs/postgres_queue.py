"""Procrastinate hands pending conversations to any number of machines."""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from datetime import datetime
from typing import Any

from extractor.errors import StorageError, needs_extra
from extractor.forking import renew_after_fork
from extractor.jobs.queue import POLL_SECONDS, Consumer
from extractor.records import utc_now
from extractor.records.conversation import Conversation
from extractor.storage.catalog import Catalog
from extractor.storage.database import SETUP_SECONDS
from extractor.storage.postgres_jobs import PostgresJobRows
from extractor.storage.transaction import Transaction
from extractor.threads import DaemonPool

with needs_extra("postgres", "A Postgres db"):
    import procrastinate
    import psycopg
    from procrastinate.exceptions import ConnectorException
    from procrastinate.schema import SchemaManager

QUEUE = "episodes"
TASK = "episodes.extract"
HEARTBEAT_SECONDS = 2
STALLED_SECONDS = 15
SWEEP_SECONDS = 2

log = logging.getLogger(__name__)


class PostgresQueue:
    """The queue of a Postgres db.

    Jobs take no Procrastinate lock: a delayed job would block a newer one, and a repeat is harmless.
    """

    def __init__(self, catalog: Catalog, conninfo: str) -> None:
        self._catalog = catalog
        self._conninfo = conninfo
        self._sender = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
        self.after_fork()
        renew_after_fork(self)
        self._is_installed = False

    def enqueue(self, transaction: Transaction, conversation: Conversation) -> None:
        later = conversation.due_at if conversation.due_at > utc_now() else None
        self._defer(transaction, [conversation.key], schedule_at=later)

    def after_fork(self) -> None:
        self._news = threading.Event()

    def wake(self) -> None:
        self._news.set()

    def workers(self) -> int:
        self.prepare()
        with self._catalog.read() as transaction:
            return transaction.rows(PostgresJobRows).workers_heard_within(STALLED_SECONDS)

    def serve(self, consumer: Consumer) -> None:
        self.prepare()
        try:
            # psycopg cannot use the event loop that Windows has by default.
            runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
            with DaemonPool(consumer.concurrency) as pool, runner:
                runner.run(self._serve(consumer, pool))
        except (ConnectorException, psycopg.Error) as error:
            raise StorageError(
                f"The job queue at {self._catalog} failed ({type(error).__name__})."
            ) from error

    async def _serve(self, consumer: Consumer, pool: DaemonPool) -> None:
        connector = procrastinate.PsycopgConnector(conninfo=self._conninfo, min_size=1, max_size=4)
        app = procrastinate.App(connector=connector)

        @app.task(name=TASK, queue=QUEUE)
        async def extract(key: str) -> None:
            await asyncio.wrap_future(pool.submit(functools.partial(consumer.run, key)))

        async with app.open_async():
            worker = asyncio.create_task(
                app.run_worker_async(
                    queues=[QUEUE],
                    concurrency=consumer.concurrency,
                    fetch_job_polling_interval=0.5,
                    shutdown_graceful_timeout=consumer.grace_seconds,
                    delete_jobs="always",
                    install_signal_handlers=False,
                    update_heartbeat_interval=HEARTBEAT_SECONDS,
                    stalled_worker_timeout=STALLED_SECONDS,
                )
            )
            try:
                await self._maintain(app, worker, consumer)
            finally:
                worker.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await worker
        if not consumer.stop.is_set():
            raise StorageError(f"The worker lost its connection to {self._catalog}.")

    async def _maintain(
        self, app: procrastinate.App, worker: "asyncio.Task[None]", consumer: Consumer
    ) -> None:
        next_sweep = 0.0
        while not consumer.stop.is_set() and not worker.done():
            if self._news.is_set() or time.monotonic() >= next_sweep:
                self._news.clear()
                await _recover_stalled(app)
                await asyncio.to_thread(self._sweep)
                next_sweep = time.monotonic() + SWEEP_SECONDS
            await asyncio.sleep(POLL_SECONDS / 2)

    def _sweep(self) -> None:
        """Queue a job for each due conversation that has none, such as a retry."""
        with self._catalog.database.lock("sweep", 0) as lease:
            if lease:
                with self._catalog.write() as transaction:
                    self._defer(transaction, transaction.rows(PostgresJobRows).due_without_a_job(QUEUE))

    def _defer(self, transaction: Transaction, keys: list[str], schedule_at: datetime | None = None) -> None:
        if not keys:
            return
        raw = transaction.rows(PostgresJobRows).driver_connection
        try:
            deferrer = self._sender.configure_task(TASK, queue=QUEUE, connection=raw, schedule_at=schedule_at)
            jobs: list[dict[str, Any]] = [{"key": key} for key in keys]
            deferrer.batch_defer(*jobs)
        except ConnectorException as error:
            raise StorageError(
                f"The job could not be queued at {self._catalog}; nothing was accepted."
            ) from error

    def prepare(self) -> None:
        if not self._is_installed:
            with self._catalog.database.lock("setup", SETUP_SECONDS), self._catalog.write() as transaction:
                transaction.rows(PostgresJobRows).install(SchemaManager.get_schema())
            self._is_installed = True


async def _recover_stalled(app: procrastinate.App) -> None:
    """Any worker frees the jobs of one that never came back."""
    for job in await app.job_manager.get_stalled_jobs(queue=QUEUE, seconds_since_heartbeat=STALLED_SECONDS):
        try:
            await app.job_manager.retry_job(job)
        except ConnectorException:
            log.debug("Job %s was recovered by another worker first.", job.id)
