"""The queue: the pending conversations, and on Postgres the tables of Procrastinate, which delivers them."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, and_, exists, func, inspect, or_, select, text
from sqlalchemy.exc import ProgrammingError

from extractor.records import utc_now
from extractor.records.conversation import Conversation
from extractor.storage.batches import enrolments
from extractor.storage.conversations import in_scope, to_conversation
from extractor.storage.database import Rows, where_given
from extractor.storage.tables import conversations

NEVER = datetime(9000, 1, 1, tzinfo=UTC)
"""When the conversations of a run with a cost cap are due, so that no worker spends what that run may not."""

_column = conversations.c
_IN_BATCHES = exists().where(
    enrolments.c.key == _column.key,
    enrolments.c.content_hash == _column.content_hash,
    ~enrolments.c.is_capped,
)
_IS_WAITING = and_(_column.status == "pending", ~_IN_BATCHES)
_IS_CAPPED = and_(_IS_WAITING, _column.due_at >= NEVER)
_IS_QUEUED = and_(_IS_WAITING, _column.due_at < NEVER)
# A pending conversation gets a reason when something has held it up.
_IS_DELAYED = and_(_IS_QUEUED, _column.reason.is_not(None))


class QueueRows(Rows):
    """The pending conversations."""

    def due(self, limit: int) -> list[str]:
        query = select(_column.key).where(_column.status == "pending", _column.due_at <= utc_now())
        return list(self._connection.scalars(query.order_by(_column.due_at).limit(limit)))

    def oldest(self, scope: str | None) -> datetime | None:
        query = select(func.min(_column.submitted_at)).where(_column.status == "pending", *in_scope(scope))
        oldest: datetime | None = self._connection.scalar(query)
        return oldest

    def delayed(self, scope: str | None, limit: int) -> list[Conversation]:
        """Those that have met a setback, the next to be tried first."""
        query = select(conversations).where(_IS_DELAYED, *in_scope(scope)).order_by(_column.due_at)
        return [to_conversation(row) for row in self._connection.execute(query.limit(limit))]

    def count_capped(self, scope: str | None) -> int:
        return self._count(conversations, _IS_CAPPED, *in_scope(scope))

    def end_delays(self, *chosen: ColumnElement[bool]) -> int:
        """Make delayed conversations due. Returns how many."""
        return self._make_due(_IS_DELAYED, *chosen)

    def retry(self, scope: str | None, conversation_id: str | None, capped: bool) -> int:
        """Make delayed and failed conversations due, and with `capped` those that a cost cap left."""
        chosen = in_scope(scope) + where_given(conversations, conversation_id=conversation_id)
        count = self.end_delays(*chosen)
        count += self._make_due(_column.status == "failed", *chosen, status="pending", attempts=0, crashes=0)
        if capped:
            count += self._make_due(_IS_CAPPED, *chosen, reason=None)
            # One with replies from a batch goes on in batches.
            enrolled = enrolments.c.is_capped & enrolments.c.key.in_(select(_column.key).where(*chosen))
            self._update(enrolments, enrolled, is_capped=False, allowance=None)
        return count

    def hurry(self, started: datetime, due_only: bool) -> bool:
        """Make due what a drain that began at `started` has to finish. False if nothing is left."""
        has_no_wait = or_(
            _column.due_at <= started, _column.attempts > 0, _column.due_at == _column.submitted_at
        )
        left = [_IS_QUEUED, has_no_wait if due_only else _column.submitted_at <= started]
        self._update(conversations, *left, _column.due_at > utc_now(), due_at=started)
        return self._connection.scalar(select(_column.key).where(*left).limit(1)) is not None

    def _make_due(self, *where: ColumnElement[bool], **values: object) -> int:
        return self._update(conversations, *where, due_at=utc_now(), **values)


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


class ProcrastinateRows(Rows):
    """What Procrastinate's own API does not do."""

    @property
    def driver_connection(self) -> Any:
        """For Procrastinate to queue a job inside this transaction."""
        return self._connection.connection.driver_connection

    def is_installed(self) -> bool:
        return inspect(self._connection).has_table("procrastinate_jobs")

    def execute(self, script: str) -> None:
        self._connection.exec_driver_sql(script.replace("%", "%%"))

    def migrate(self, migration: Path) -> None:
        """An application that uses Procrastinate in the same database may have applied it already."""
        try:
            with self._connection.begin_nested():
                self.execute(migration.read_text(encoding="utf-8"))
        except ProgrammingError as error:
            # What it creates is there, or what it drops is gone.
            if not type(error.orig).__name__.startswith(("Duplicate", "Undefined")):
                raise

    def due_without_a_job(self, queue: str) -> list[str]:
        """Retries, requeues, and what a killed run left."""
        now = utc_now().replace(tzinfo=None)
        return list(self._connection.scalars(_WITHOUT_A_JOB, {"now": now, "queue": queue}))

    def workers_heard_within(self, seconds: float) -> int:
        return int(self._connection.scalar(_ALIVE, {"seconds": seconds}))
