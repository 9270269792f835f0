"""The plain rows that hang on conversations and episodes: how they are erased, exported and imported.

A new table of this kind is listed here, so that `forget`, `prune`, export and import reach it.
"""

import functools
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel, create_model
from sqlalchemy import ColumnElement, Table, exists, select, tuple_

from extractor.records.base import Moment, digest
from extractor.records.knowledge import is_lesson_id
from extractor.storage.arms import arms
from extractor.storage.batches import enrolments
from extractor.storage.database import PAGE, Rows, where_given
from extractor.storage.learning import contradictions
from extractor.storage.tables import UtcTime, conversations, episodes, tombstones, usage, uses
from extractor.storage.term_owners import term_owners

RowValues = dict[str, Any]

EXPORTED = {
    "tombstone": tombstones,
    "arm": arms,
    "contradiction": contradictions,
    "usage": usage,
    "use": uses,
}
"""By the `type` of their lines in an export."""

_OF_A_CONVERSATION = (arms.c.conversation_key, enrolments.c.key, uses.c.conversation_key)
_OF_AN_EPISODE = (contradictions.c.episode_id, term_owners.c.episode_id, uses.c.episode_id)


class DependentRows(Rows):
    """Each `remove_*` returns how many rows went. A `kind` is a key of `EXPORTED`."""

    def remove_of_conversations(self, keys: Sequence[str]) -> int:
        return sum(self._remove(column.table, column.in_(keys)) for column in _OF_A_CONVERSATION)

    def remove_of_episodes(self, ids: Sequence[str]) -> int:
        return sum(self._remove(column.table, column.in_(ids)) for column in _OF_AN_EPISODE)

    def remove_uses_of(self, user: str | None, scope: str | None) -> int:
        """What was shown is noted also where the conversation was never stored. None is every user."""
        return self._remove(uses, *where_given(uses, user=user), *_in_scope(uses, scope))

    def remove_orphaned_uses(self, before: datetime) -> int:
        is_stored = exists().where(conversations.c.key == uses.c.conversation_key)
        return self._remove(uses, uses.c.shown_at < before, ~is_stored)

    def hand_over_uses(self, key: str, user: str) -> None:
        self._update(uses, uses.c.conversation_key == key, uses.c.user.is_(None), user=user)

    def page(self, kind: str, scope: str | None, after: RowValues | None) -> list[RowValues]:
        table = EXPORTED[kind]
        order = list(table.primary_key)
        query = select(table).where(*_in_scope(table, scope)).order_by(*order).limit(PAGE)
        if after:
            query = query.where(tuple_(*order) > tuple(after[column.name] for column in order))
        return [row._asdict() for row in self._connection.execute(query)]

    def add_if_new(self, kind: str, row: RowValues) -> bool:
        """It is left out if the db has it already, or lacks what it belongs to."""
        table = EXPORTED[kind]
        name = row.get("episode_id", "")
        if name and not is_lesson_id(name) and not self._count(episodes, episodes.c.id == name):
            return False
        if table is arms and not self._count(conversations, conversations.c.key == row["conversation_key"]):
            return False
        identity = row if "seq" in table.c else table.primary_key.columns.keys()
        if self._count(table, *(table.c[name] == row[name] for name in identity)):
            return False
        self._connection.execute(table.insert(), row)
        return True


@functools.cache
def row_model(kind: str) -> type[BaseModel]:
    """The columns that travel. A serial number does not, since the other db gives its own."""
    fields: dict[str, Any] = {}
    for column in EXPORTED[kind].c:
        wanted: Any = Moment if isinstance(column.type, UtcTime) else column.type.python_type
        if column.name != "seq":
            fields[str(column.name)] = (wanted | None, None) if column.nullable else (wanted, ...)
    return create_model(kind, **fields)


def _in_scope(table: Table, scope: str | None) -> list[ColumnElement[bool]]:
    """A tombstone does not say whose it is, so every scope's export has them all."""
    if not scope or table is tombstones:
        return []
    if table is arms:
        return [arms.c.conversation_key.in_(select(conversations.c.key).filter_by(scope=scope))]
    return [usage.c.scope_digest == digest(scope) if table is usage else table.c.scope == scope]
