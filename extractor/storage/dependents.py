"""Erase and copy the rows of every table that is marked `Dependent`, whichever module defines it."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import JSON, Column, ColumnElement, MetaData, Table, delete, exists, select, tuple_

from extractor.records.base import digest
from extractor.storage import tables
from extractor.storage.database import PAGE, Rows
from extractor.storage.tables import Dependent

RowValues = dict[str, Any]

# They import a driver or LangGraph, and define no table.
_SLOW_MODULES = ("folder_store", "postgres_store")

_adapter = functools.cache(TypeAdapter)


@functools.cache
def all_tables() -> MetaData:
    """A process that only forgets has not imported every module that has a table, so this does."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name not in _SLOW_MODULES:
            importlib.import_module(f"{__package__}.{module.name}")
    return tables.metadata


@functools.cache
def exported_tables() -> dict[str, tuple[Table, Dependent]]:
    """By the `type` of their lines."""
    return {dependent.exported_as: (table, dependent) for table, dependent in _all() if dependent.exported_as}


class DependentRows(Rows):
    """Each `remove_*` returns how many rows went. A `kind` is a key of `exported_tables()`."""

    def remove_of_conversations(self, keys: Sequence[str]) -> int:
        return sum(self._remove(t, t.c[d.conversation].in_(keys)) for t, d in _all() if d.conversation)

    def remove_of_episodes(self, ids: Sequence[str]) -> int:
        return sum(self._remove(t, t.c[d.episode].in_(ids)) for t, d in _all() if d.episode)

    def remove_of_owner(self, scope: str | None, user: str | None) -> int:
        """None stands for every scope, or every user."""
        count = 0
        for table, dependent in _all():
            asked = ((dependent.scope, scope), (dependent.user, user))
            named = [(name, value) for name, value in asked if value]
            if named and all(name for name, _ in named):
                count += self._remove(table, *(table.c[str(name)] == value for name, value in named))
        return count

    def remove_orphans(self, before: datetime) -> int:
        """The old rows that no stored conversation leads to."""
        count = 0
        for table, dependent in _all():
            if dependent.time:
                where = [table.c[dependent.time] < before]
                if dependent.conversation:
                    key = table.c[dependent.conversation]
                    where.append(~exists().where(tables.conversations.c.key == key))
                count += self._remove(table, *where)
        return count

    def hand_over(self, key: str, user: str) -> None:
        """Give a conversation's ownerless rows to the user who has signed in."""
        for table, of in _all():
            if of.conversation and of.user:
                ownerless = table.update().where(table.c[of.conversation] == key, table.c[of.user].is_(None))
                self._connection.execute(ownerless.values({of.user: user}))

    def page(self, kind: str, scope: str | None, after: RowValues | None) -> list[RowValues]:
        table, dependent = exported_tables()[kind]
        order = list(table.primary_key)
        query = select(table).order_by(*order).limit(PAGE)
        if scope:
            query = query.where(*_in_scope(table, dependent, scope))
        if after:
            query = query.where(tuple_(*order) > tuple(after[column.name] for column in order))
        rows = self._connection.execute(query).mappings()
        return [{str(name): value for name, value in row.items()} for row in rows]

    def add_if_new(self, kind: str, row: RowValues) -> bool:
        table, _ = exported_tables()[kind]
        identity = _copied(table) if "seq" in table.c else list(table.primary_key)
        same = [column == row[column.name] for column in identity if column.name in row]
        if self._connection.scalar(select(1).where(*same).limit(1)):
            return False
        self._connection.execute(table.insert(), row)
        return True

    def _remove(self, table: Table, *where: ColumnElement[bool]) -> int:
        return self._connection.execute(delete(table).where(*where)).rowcount


def validated_row(kind: str, fields: RowValues) -> RowValues:
    """Raises pydantic's `ValidationError`. A column that an older export lacks gets its default."""
    row = {}
    for column in _copied(exported_tables()[kind][0]):
        value = fields.get(column.name)
        if value is None and column.server_default is not None:
            continue
        if isinstance(column.type, JSON) or (value is None and column.nullable):
            row[column.name] = value
        else:
            wanted: Any = datetime if isinstance(column.type, tables.UtcTime) else column.type.python_type
            row[column.name] = _adapter(wanted).validate_python(value)
    return row


def _all() -> Iterator[tuple[Table, Dependent]]:
    """In one order, so that two transactions cannot deadlock."""
    for _, table in sorted(all_tables().tables.items()):
        if dependent := table.info.get("dependent"):
            yield table, dependent


def _in_scope(table: Table, dependent: Dependent, scope: str) -> list[ColumnElement[bool]]:
    if dependent.scope:
        return [table.c[dependent.scope] == scope]
    if "scope_digest" in table.c:
        return [table.c.scope_digest == digest(scope)]
    for name, parent in (
        (dependent.conversation, tables.conversations.c.key),
        (dependent.episode, tables.episodes.c.id),
    ):
        if name:
            return [table.c[name].in_(select(parent).where(parent.table.c.scope == scope))]
    return []


def _copied(table: Table) -> list[Column[Any]]:
    return [column for column in table.c if column.name != "seq"]
