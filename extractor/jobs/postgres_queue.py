"""Procrastinate hands pending conversations to any number of machines."""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, inspect, text

from extractor.errors import StorageError, needs_extra
from extractor.jobs.queue import POLL_SECONDS, Shift
from extractor.records import utc_now
from extractor.records.conversation import Conversation
from extractor.storage.database import Database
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

# Due conversations with no job under way or ready: retries, requeues, and what a killed batch left.
_WITHOUT_A_JOB = text("""
    SELECT c.key FROM episode_conversations c
    WHERE c.status = 'pending' AND c.due_at <= :now AND NOT EXISTS (
        SELECT FROM procrastinate_jobs j
        WHERE j.queue_name = :queue AND j.args ->> 'key' = c.key
          AND (j.status = 'doing' OR j.status = 'todo' AND coalesce(j.scheduled_at, now()) <= now() + '1s')
    )
    ORDER BY c.due_at LIMIT 2000
""")
_ALIVE = text(
    "SELECT count(*) FROM procrastinate_workers WHERE last_heartbeat > now() - "
    "make_interval(secs => :seconds)"
)

log = logging.getLogger(__name__)


class PostgresQueue:
    """Jobs take no Procrastinate lock: a delayed job would block a newer one, and commits check versions."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._sender = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
        self._news = threading.Event()
        self._is_installed = False

    def enqueue(self, connection: Connection, conversation: Conversation) -> None:
        later = conversation.due_at if conversation.due_at > utc_now() else None
        self._defer(connection, [conversation.key], schedule_at=later)

    def wake(self) -> None:
        self._news.set()

    def workers(self) -> int:
        self.prepare()
        with self._database.read() as connection:
            return int(connection.scalar(_ALIVE, {"seconds": STALLED_SECONDS}))

    def serve(self, shift: Shift) -> None:
        self.prepare()
        try:
            with DaemonPool(shift.concurrency) as pool:
                asyncio.run(self._serve(shift, pool))
        except (ConnectorException, psycopg.Error) as error:
            raise StorageError(
                f"The job queue at {self._database} failed ({type(error).__name__})."
            ) from error

    async def _serve(self, shift: Shift, pool: DaemonPool) -> None:
        connector = procrastinate.PsycopgConnector(conninfo=self._database.conninfo, min_size=1, max_size=4)
        app = procrastinate.App(connector=connector)

        @app.task(name=TASK, queue=QUEUE)
        async def extract(key: str) -> None:
            await asyncio.wrap_future(pool.submit(functools.partial(shift.run, key)))

        async with app.open_async():
            worker = asyncio.create_task(
                app.run_worker_async(
                    queues=[QUEUE],
                    concurrency=shift.concurrency,
                    fetch_job_polling_interval=0.5,
                    shutdown_graceful_timeout=shift.grace_seconds,
                    delete_jobs="always",
                    install_signal_handlers=False,
                    update_heartbeat_interval=HEARTBEAT_SECONDS,
                    stalled_worker_timeout=STALLED_SECONDS,
                )
            )
            try:
                await self._maintain(app, worker, shift)
            finally:
                worker.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await worker
        if not shift.stop.is_set():
            raise StorageError(f"The worker lost its connection to {self._database}.")

    async def _maintain(self, app: procrastinate.App, worker: "asyncio.Task[None]", shift: Shift) -> None:
        next_sweep = 0.0
        while not shift.stop.is_set() and not worker.done():
            if self._news.is_set() or time.monotonic() >= next_sweep:
                self._news.clear()
                await _recover_stalled(app)
                await asyncio.to_thread(self._sweep)
                next_sweep = time.monotonic() + SWEEP_SECONDS
            await asyncio.sleep(POLL_SECONDS / 2)

    def _sweep(self) -> None:
        with self._database.lock("sweep", wait=False) as held:
            if held:
                with self._database.write() as connection:
                    now = utc_now().replace(tzinfo=None)
                    self._defer(
                        connection, list(connection.scalars(_WITHOUT_A_JOB, {"now": now, "queue": QUEUE}))
                    )

    def _defer(self, connection: Connection, keys: list[str], schedule_at: datetime | None = None) -> None:
        if not keys:
            return
        raw = connection.connection.driver_connection
        try:
            deferrer = self._sender.configure_task(TASK, queue=QUEUE, connection=raw, schedule_at=schedule_at)
            jobs: list[dict[str, Any]] = [{"key": key} for key in keys]
            deferrer.batch_defer(*jobs)
        except ConnectorException as error:
            raise StorageError(
                f"The job could not be queued at {self._database}; nothing was accepted."
            ) from error

    def prepare(self) -> None:
        if not self._is_installed:
            with self._database.lock("setup"), self._database.write() as connection:
                if not inspect(connection).has_table("procrastinate_jobs"):
                    connection.exec_driver_sql(SchemaManager.get_schema().replace("%", "%%"))
            self._is_installed = True


async def _recover_stalled(app: procrastinate.App) -> None:
    """Any worker frees the jobs of one that never came back."""
    for job in await app.job_manager.get_stalled_jobs(queue=QUEUE, seconds_since_heartbeat=STALLED_SECONDS):
        try:
            await app.job_manager.retry_job(job)
        except ConnectorException:
            log.debug("Job %s was recovered by another worker first.", job.id)
