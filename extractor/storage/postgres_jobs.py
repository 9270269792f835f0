"""Procrastinate's tables, which share a Postgres db with the catalog."""

from typing import Any

from sqlalchemy import inspect, text

from extractor.records import utc_now
from extractor.storage.rows import Rows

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
    "SELECT count(*) FROM procrastinate_workers "
    "WHERE last_heartbeat > now() - make_interval(secs => :seconds)"
)


class PostgresJobRows(Rows):
    """The questions that Procrastinate's own API does not answer."""

    @property
    def driver_connection(self) -> Any:
        """For Procrastinate to queue a job inside this transaction."""
        return self._connection.connection.driver_connection

    def install(self, schema: str) -> None:
        if not inspect(self._connection).has_table("procrastinate_jobs"):
            self._connection.exec_driver_sql(schema.replace("%", "%%"))

    def due_without_a_job(self, queue: str) -> list[str]:
        """Retries, requeues, and what a killed run left."""
        now = utc_now().replace(tzinfo=None)
        return list(self._connection.scalars(_WITHOUT_A_JOB, {"now": now, "queue": queue}))

    def workers_heard_within(self, seconds: float) -> int:
        return int(self._connection.scalar(_ALIVE, {"seconds": seconds}))
