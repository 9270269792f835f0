"""One row of a table, and the order of a conversation's rows."""

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta

from extractor.errors import InputError
from extractor.readers.problems import Origin
from extractor.readers.times import Dates, is_time_alone
from extractor.readers.values import as_flag, as_name, as_word

_ID_PARTS = ("conversation", "id", "reply_to", "speaker", "user", "scope", "order")
_FORMATTED_NUMBER = re.compile(r"\d+\.0+|\d{1,3}(?:[, \xa0\u202f]\d{3})+(?:\.0+)?")
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d{1,10}E\+\d\d")
_NO_VALUE = frozenset({"null", "none", "nan", "n/a", "#n/a", "-", "\\n"})


@dataclass(slots=True)
class Row:
    """A row's cells, by the part that each plays, such as `text` or `speaker`."""

    origin: Origin
    cells: dict[str, object]
    at: datetime | None = None
    user_id: str | None = None
    """The conversation's owner if a user wrote this row; an agent's row may hold the agent's id."""

    def name(self, part: str) -> str | None:
        return as_name(self.cells.get(part))

    @property
    def speaker(self) -> str:
        return as_word(self.name("speaker") or self.name("role"))

    @property
    def is_private(self) -> bool:
        private = self.cells.get("private")
        is_note = as_word(private).startswith(("note", "private", "internal"))
        return is_note or bool(as_flag(private)) or as_flag(self.cells.get("public")) is False


def clean_cell(part: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip()
    if part not in ("text", "prompt", "reply") and text.lower() in _NO_VALUE:
        return None
    if part in ("conversation", "reply_to") and _ROUNDED_NUMBER.fullmatch(text):
        raise InputError(f"a spreadsheet has rounded the id to {text}; export that column as text")
    if part in _ID_PARTS and _FORMATTED_NUMBER.fullmatch(text):
        return re.sub(r"\D", "", text.partition(".")[0])
    return text


def moment_of(row: Row, dates: Dates) -> object:
    """One value from a time column, a date column, or the two together."""
    day = row.cells.get("date")
    clock = row.cells.get("time")
    clock = clock.isoformat() if isinstance(clock, time) else clock
    if isinstance(clock, timedelta):  # an offset into a recording
        return day
    if is_time_alone(clock) and (midnight := dates.parse(day)):
        return f"{midnight.date()} {clock}"
    return dates.parse(clock) or day


def in_order(rows: list[Row]) -> list[Row]:
    positions = [row.name("order") or "" for row in rows]
    is_numbered = all(position.isdecimal() and len(position) < 20 for position in positions)
    if is_numbered and len(set(positions)) == len(rows):
        return sorted(rows, key=lambda row: int(row.name("order") or 0))
    times = [row.at.timestamp() for row in rows if row.at]
    if len(set(times)) < 2:
        return _replies_after_parents(rows)
    if times == sorted(times, reverse=True):  # Newest first: rows of the same minute are reversed too.
        rows = rows[::-1]
    keyed = []
    latest = min(times)  # A row without a time stays after the row before it.
    for row in _replies_after_parents(rows):
        latest = row.at.timestamp() if row.at else latest
        keyed.append((latest, row))
    return [row for _, row in sorted(keyed, key=lambda pair: pair[0])]


def _replies_after_parents(rows: list[Row]) -> list[Row]:
    unplaced = dict(enumerate(rows))
    index_of = {name: index for index, row in enumerate(rows) if (name := row.name("id"))}
    ordered: list[Row] = []
    for start in range(len(rows)):
        ancestry = []
        index = start
        while row := unplaced.pop(index, None):
            ancestry.append(row)
            index = index_of.get(row.name("reply_to") or "", -1)
        ordered += reversed(ancestry)
    return ordered
