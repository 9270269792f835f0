"""The batches that a provider has, and the conversations that are on their way through them."""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, bindparam, delete, func, insert, select, update

from extractor.records.batches import Enrolment, Exchange, ProviderBatch
from extractor.storage.batch_tables import batches, enrolments
from extractor.storage.rows import PAGE, Rows
from extractor.storage.tables import conversations

_column = enrolments.c
_GET = select(enrolments).where(_column.key == bindparam("key"))


class BatchRows(Rows):
    """The batches. A row lasts as long as the provider may have the batch or one of its files."""

    def all(self) -> list[ProviderBatch]:
        found = map(ProviderBatch.model_validate_json, self._connection.scalars(select(batches.c.record)))
        return sorted(found, key=lambda batch: batch.sent_at)

    def put(self, batch: ProviderBatch) -> None:
        values = {"state": batch.state, "record": batch.model_dump_json()}
        row = self._database.insert(batches).values(tag=batch.tag, **values)
        self._connection.execute(row.on_conflict_do_update(index_elements=["tag"], set_=values))

    def mark_collected(self, batch: ProviderBatch) -> bool:
        """False if another process has done so."""
        row = update(batches).where(batches.c.tag == batch.tag, batches.c.state != "collected")
        collected = row.values(state="collected", record=batch.model_dump_json())
        return self._connection.execute(collected).rowcount > 0

    def remove(self, tag: str) -> None:
        self._connection.execute(delete(batches).where(batches.c.tag == tag))


class EnrolmentRows(Rows):
    """Conversations in batches. One may be replaced at any time, so only a row that is as read changes."""

    def get(self, key: str) -> Enrolment | None:
        row = self._connection.execute(_GET, {"key": key}).first()
        return _enrolment(row) if row else None

    def enrol(self, new: Enrolment) -> Enrolment | None:
        """Returns the earlier enrolment. Progress is kept for the same transcript and recipe."""
        known = self.get(new.key)
        if known and (known.content_hash, known.recipe) == (new.content_hash, new.recipe):
            again = update(enrolments).where(_column.key == new.key)
            self._connection.execute(again.values(enrolled_at=new.enrolled_at, is_cancelled=False))
            return known
        if known:
            self.remove([new.key])
        self._connection.execute(insert(enrolments), new.model_dump() | {"exchanges": _dumped(new.exchanges)})
        return known

    def advance(self, seen: Enrolment, tag: str, request: Exchange) -> bool:
        """Put its next request in a batch. False if it has moved on."""
        exchanges = _dumped([*seen.exchanges, request])
        row = (
            update(enrolments)
            .where(*_is_as(seen))
            .values(batch=tag, exchanges=exchanges, rounds=seen.rounds + 1)
        )
        return self._connection.execute(row).rowcount > 0

    def bring_back(self, seen: Enrolment, exchanges: list[Exchange], *, is_cancelled: bool = False) -> None:
        values = {"exchanges": _dumped(exchanges), "rounds": len(exchanges), "is_cancelled": is_cancelled}
        self._connection.execute(update(enrolments).where(*_is_as(seen)).values(batch=None, **values))

    def remove_if_same(self, seen: Enrolment) -> bool:
        return self._connection.execute(delete(enrolments).where(*_is_as(seen))).rowcount > 0

    def remove(self, keys: Sequence[str]) -> None:
        self._connection.execute(delete(enrolments).where(_column.key.in_(keys)))

    def in_batch(self, tag: str) -> list[Enrolment]:
        return [
            _enrolment(row)
            for row in self._connection.execute(select(enrolments).where(_column.batch == tag))
        ]

    def waiting_page(self, recipe: str | None, has_begun: bool, after: Enrolment | None) -> list[Enrolment]:
        """Those that are in no batch now, in key order."""
        query = select(enrolments).where(
            _column.batch.is_(None),
            _column.rounds > 0 if has_begun else _column.rounds == 0,
            _column.key > (after.key if after else ""),
            *([_column.recipe == recipe] if recipe else []),
        )
        return [_enrolment(row) for row in self._connection.execute(query.order_by(_column.key).limit(PAGE))]

    def has_any(self) -> bool:
        return self._connection.scalar(select(_column.key).limit(1)) is not None

    def has_any_in(self, tag: str) -> bool:
        return self._connection.scalar(select(_column.key).where(_column.batch == tag).limit(1)) is not None

    def count(self, *, recipe: str | None = None, scope: str | None = None) -> int:
        query = select(func.count()).select_from(enrolments)
        if recipe:
            query = query.where(_column.recipe == recipe)
        if scope:
            query = query.join(conversations, conversations.c.key == _column.key).where(
                conversations.c.scope == scope
            )
        return self._connection.scalar(query) or 0


def _is_as(seen: Enrolment) -> list[ColumnElement[bool]]:
    return [
        _column.key == seen.key,
        _column.content_hash == seen.content_hash,
        _column.recipe == seen.recipe,
        _column.batch.is_not_distinct_from(seen.batch),
        _column.rounds == seen.rounds,
    ]


def _dumped(exchanges: Sequence[Exchange]) -> str:
    return json.dumps([exchange.model_dump() for exchange in exchanges])


def _enrolment(row: Row[Any]) -> Enrolment:
    return Enrolment.model_validate({**row._asdict(), "exchanges": json.loads(row.exchanges)})
