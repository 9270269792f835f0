"""The batches that a provider has, and the conversations that are on their way through them."""

import json
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Column, select

from extractor.records.batches import Enrolment, Exchange, ProviderBatch
from extractor.storage.database import PAGE, Rows, where_given
from extractor.storage.tables import UtcTime, conversations, metadata

batches = sa.Table(
    "episode_batches",
    metadata,
    Column("tag", sa.Text, primary_key=True),
    Column("state", sa.Text, nullable=False),
    Column("record", sa.Text, nullable=False),
)

enrolments = sa.Table(
    "episode_enrolments",
    metadata,
    Column("key", sa.Text, primary_key=True),
    Column("content_hash", sa.Text, nullable=False),
    Column("recipe", sa.Text, nullable=False),
    Column("enrolled_at", UtcTime, nullable=False),
    Column("batch", sa.Text),
    Column("rounds", sa.Integer, nullable=False),
    Column("is_cancelled", sa.Boolean, nullable=False),
    Column("is_redo", sa.Boolean, nullable=False, server_default=sa.false()),
    Column("allowance", sa.Float),
    Column("is_capped", sa.Boolean, nullable=False, server_default=sa.false()),
    # The model's replies so far. They are about the conversation, and are erased with it.
    Column("exchanges", sa.Text, nullable=False),
    sa.Index("episode_enrolments_batch", "batch"),
)

_column = enrolments.c
_GET = select(enrolments).where(_column.key == sa.bindparam("key"))
_TERMS = {"enrolled_at", "is_redo", "is_cancelled", "allowance", "is_capped"}


class BatchRows(Rows):
    """The batches. A row lasts as long as the provider may have the batch or one of its files."""

    def all(self) -> list[ProviderBatch]:
        return sorted(self._records(ProviderBatch, select(batches.c.record)), key=lambda batch: batch.sent_at)

    def put(self, batch: ProviderBatch) -> None:
        self._put(batches, [{"tag": batch.tag, "state": batch.state, "record": batch.model_dump_json()}])

    def mark_collected(self, batch: ProviderBatch) -> bool:
        """False if another process has done so."""
        uncollected = (batches.c.tag == batch.tag, batches.c.state != "collected")
        return self._update(batches, *uncollected, state="collected", record=batch.model_dump_json()) > 0

    def remove(self, tag: str) -> None:
        self._remove(batches, batches.c.tag == tag)


class EnrolmentRows(Rows):
    """Conversations in batches. One may be replaced at any time, so only a row that is as read changes."""

    def get(self, key: str) -> Enrolment | None:
        row = self._connection.execute(_GET, {"key": key}).first()
        return _enrolment(row) if row else None

    def enrol(self, new: Enrolment) -> Enrolment | None:
        """Returns the earlier enrolment. Progress is kept for the same transcript and recipe."""
        known = self.get(new.key)
        if known and (known.content_hash, known.recipe) == (new.content_hash, new.recipe):
            self._update(enrolments, _column.key == new.key, **new.model_dump(include=_TERMS))
        else:
            self._put(enrolments, [new.model_dump() | {"exchanges": _dumped(new.exchanges)}])
        return known

    def advance(self, seen: Enrolment, tag: str, request: Exchange, most_cost: float) -> bool:
        """Put its next request in a batch. False if it has moved on."""
        allowance = None if seen.allowance is None else max(seen.allowance - most_cost, 0.0)
        exchanges = _dumped([*seen.exchanges, request])
        return self.change(seen, batch=tag, exchanges=exchanges, rounds=seen.rounds + 1, allowance=allowance)

    def bring_back(self, seen: Enrolment, exchanges: list[Exchange], *, is_cancelled: bool = False) -> None:
        dumped = _dumped(exchanges)
        self.change(seen, batch=None, exchanges=dumped, rounds=len(exchanges), is_cancelled=is_cancelled)

    def change(self, seen: Enrolment, /, **values: object) -> bool:
        return self._update(enrolments, *_is_as(seen), **values) > 0

    def share_out(self, recipe: str, dollars: float) -> None:
        """Divide what is left of a run's cost cap among the conversations that are still on their way."""
        unfunded = [_column.recipe == recipe, _column.allowance == 0, ~_column.is_capped]
        if count := self._count(enrolments, *unfunded):
            self._update(enrolments, *unfunded, allowance=dollars / count)

    def remove_if_same(self, seen: Enrolment) -> bool:
        return self._remove(enrolments, *_is_as(seen)) > 0

    def in_batch(self, tag: str) -> list[Enrolment]:
        query = select(enrolments).where(_column.batch == tag)
        return [_enrolment(row) for row in self._connection.execute(query)]

    def waiting_page(
        self, recipe: str | None, has_begun: bool | None, after: Enrolment | None
    ) -> list[Enrolment]:
        """Those whose next step is ours, in key order. None stands for any."""
        query = select(enrolments).where(
            _column.batch.is_(None),
            ~_column.is_capped,
            _column.key > (after.key if after else ""),
            *where_given(enrolments, recipe=recipe),
            *([] if has_begun is None else [(_column.rounds > 0) == has_begun]),
        )
        return [_enrolment(row) for row in self._connection.execute(query.order_by(_column.key).limit(PAGE))]

    def count(self, *, recipe: str | None = None, scope: str | None = None, batch: str | None = None) -> int:
        """Those on their way. A join would make SQLite walk all the scope's conversations."""
        its_scope = select(conversations.c.scope).where(conversations.c.key == _column.key).scalar_subquery()
        wanted = ((_column.recipe, recipe), (_column.batch, batch), (its_scope, scope))
        chosen = [column == value for column, value in wanted if value]
        return self._count(enrolments, ~_column.is_capped, *chosen)


def _is_as(seen: Enrolment) -> list[sa.ColumnElement[bool]]:
    return [
        _column.key == seen.key,
        _column.content_hash == seen.content_hash,
        _column.recipe == seen.recipe,
        _column.batch.is_not_distinct_from(seen.batch),
        _column.rounds == seen.rounds,
    ]


def _dumped(exchanges: Sequence[Exchange]) -> str:
    return json.dumps([exchange.model_dump() for exchange in exchanges])


def _enrolment(row: sa.Row[Any]) -> Enrolment:
    return Enrolment.model_validate({**row._asdict(), "exchanges": json.loads(row.exchanges)})
