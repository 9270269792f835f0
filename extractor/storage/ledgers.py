"""The tables that an export copies row by row: tombstones, uses and usage."""

import functools
from datetime import datetime
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Column, select, tuple_

from extractor.storage import tables
from extractor.storage.rows import PAGE, Rows

LEDGERS = {"tombstone": tables.tombstones, "use": tables.uses, "usage": tables.usage}

_adapter = functools.cache(TypeAdapter)


class LedgerRows(Rows):
    """Rows of the table that `kind` names in `LEDGERS`. A row's `seq` is this db's own, and is not copied."""

    def page(self, kind: str, after: dict[str, Any] | None) -> list[dict[str, Any]]:
        table = LEDGERS[kind]
        order = list(table.primary_key)
        query = select(table).order_by(*order).limit(PAGE)
        if after:
            query = query.where(tuple_(*order) > tuple(after[column.name] for column in order))
        return [
            {str(name): value for name, value in row.items()}
            for row in self._connection.execute(query).mappings()
        ]

    def has(self, kind: str, row: dict[str, Any]) -> bool:
        table = LEDGERS[kind]
        identity = _copied(kind) if "seq" in table.c else list(table.primary_key)
        same = select(1).where(*(column == row[column.name] for column in identity))
        return self._connection.scalar(same.limit(1)) is not None

    def add(self, kind: str, row: dict[str, Any]) -> None:
        self._connection.execute(LEDGERS[kind].insert(), row)


def validated_row(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    row = {}
    for column in _copied(kind):
        value = fields.get(column.name)
        wanted: Any = datetime if isinstance(column.type, tables.UtcTime) else column.type.python_type
        row[column.name] = (
            None if value is None and column.nullable else _adapter(wanted).validate_python(value)
        )
    return row


def _copied(kind: str) -> list[Column[Any]]:
    return [column for column in LEDGERS[kind].c if column.name != "seq"]
