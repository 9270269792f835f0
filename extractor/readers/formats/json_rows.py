"""Tables in JSON."""

from collections.abc import Iterator
from functools import lru_cache

from extractor.readers.envelopes import CONTENT_KEYS
from extractor.readers.formats.base import JsonReader, JsonRecord
from extractor.readers.formats.columns import AmbiguousColumnsError, find_columns
from extractor.readers.formats.table import Table
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Item
from extractor.readers.values import Fields


class JsonRowReader(JsonReader):
    """Flat JSON objects that name their conversation, as a database or a data frame exports them."""

    name = "table"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._table: Table | None = None
        self._columns = lru_cache(maxsize=256)(lambda headings: find_columns(headings, options.columns))

    def recognises(self, fields: Fields) -> bool:
        fields = _with_text(fields)
        try:
            columns = self._columns(tuple(fields))
        except AmbiguousColumnsError:
            return True
        if not columns:
            return False
        values = list(fields.values())
        if any(isinstance(values[columns[part]], dict) for part in ("text", "speaker") if part in columns):
            return False
        is_grouped = "conversation" in columns or {"id", "reply_to"} <= columns.keys()
        if "text" in columns:
            return is_grouped or bool(self.options.columns)
        return all(
            isinstance(values[columns[part]], str)
            for part in ("prompt", "reply", "messages")
            if part in columns
        )

    def add(self, record: JsonRecord) -> Iterator[Item]:
        self._table = self._table or Table(self.options, spreadsheet=False)
        fields = _with_text(record.fields)
        columns = self._columns(tuple(fields)) or {}
        return self._table.add(
            record.origin, columns, list(fields), list(fields.values()), has_other_columns=False
        )

    def end_file(self, name: str) -> Iterator[Item]:
        if self._table:
            yield from self._table.conversations()
        self.close()

    def close(self) -> None:
        if self._table:
            self._table.close()
        self._table = None


def _with_text(fields: Fields) -> Fields:
    """A message that only calls a tool may leave its content out."""
    has_text = any(key in fields for key in CONTENT_KEYS)
    return {**fields, "content": None} if "tool_calls" in fields and not has_text else fields
