"""Dates and times as programs, spreadsheets and people write them."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from typing import Literal

from extractor.errors import InputError
from extractor.records.base import as_utc

DateOrder = Literal["dmy", "mdy"]

_NUMBER = re.compile(r"\d{1,20}(?:[.,]\d{1,12})?(?:[eE]\+?\d{1,2})?", re.ASCII)
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([./-]) ?(\d{1,2})\2 ?(?:\d{4}|\d\d)(?![\d:])", re.ASCII)
_TIME_ALONE = re.compile(r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d+)?\s*(?:[ap]\.?m\.?)?", re.IGNORECASE)
NO_VALUE = frozenset({"", "null", "none", "nan", "n/a", "#n/a", "-", "\\n"})
_ZONES = """UTC+0 GMT+0 Z+0 WET+0 BST+1 CET+1 CEST+2 EET+2 EEST+3 SGT+8 HKT+8 JST+9 KST+9 AEST+10 AEDT+11
    NZST+12 NZDT+13 EST-5 EDT-4 CST-6 CDT-5 MST-7 MDT-6 PST-8 PDT-7"""
_ZONE_HOURS = {name: int(hours) for name, hours in re.findall(r"([A-Z]+)(\S+)", _ZONES)}
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_UNREADABLE = "a time could not be read; write it like 2021-03-25T14:30:00Z"


class Dates:
    """Parses one file's times. A date such as 25/03/2021 settles the order of day and month for the rest."""

    def __init__(self, order: DateOrder | None = None, *, spreadsheet: bool = False) -> None:
        self._order = order
        self._spreadsheet = spreadsheet

    def learn(self, values: Iterable[object]) -> None:
        """Look ahead for a date that settles the order, so that it also holds for the dates before it."""
        for value in values:
            if self._order:
                return
            if isinstance(value, str) and (found := _DAY_AND_MONTH.search(value[:64])):
                self._order = _evident_order(found)

    def parse(self, value: object) -> datetime | None:
        """The time in UTC. None for an empty value, or one with no date, like an offset into a recording."""
        try:
            moment = self._parse(value)
            return moment and as_utc(moment)
        except InputError:
            raise
        except (ValueError, ArithmeticError, OSError) as error:
            raise InputError(_UNREADABLE) from error

    def _parse(self, value: object) -> datetime | None:
        match value:
            case None | datetime():
                return value
            case date():
                return datetime(value.year, value.month, value.day, tzinfo=UTC)
            case int() | float():
                return self._from_number(value)
            case str() if len(value) <= 100:
                return self._from_text(value.strip())
            case [int(seconds), int(nanoseconds)]:  # OpenTelemetry's JavaScript SDK
                return self._from_number(seconds + nanoseconds / 1e9)
            case {"$date": inner} | {"$numberLong": inner} | {"seconds": inner} | {"_seconds": inner}:
                return self._parse(inner)  # MongoDB, protobuf and Firestore
        raise InputError(_UNREADABLE)

    def _from_number(self, number: float) -> datetime | None:
        if self._spreadsheet and 25_569 <= number < 73_051:  # 1970 to 2099 as a count of days
            return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
        is_compact = 19_700_101 <= number <= 20_991_231 or 19_700_101e6 <= number <= 20_991_232e6
        if is_compact:  # 20210325, or 20210325143000
            digits = str(int(number))
            return datetime.fromisoformat(f"{digits[:8]}T{digits[8:] or '00'}")
        if not number >= 1e8:  # An offset in seconds, or NaN.
            return None
        per_second = next((unit for unit in (1, 10**3, 10**6) if number < 1e11 * unit), 10**9)
        return datetime.fromtimestamp(number / per_second, UTC)

    def _from_text(self, text: str) -> datetime | None:
        if _NUMBER.fullmatch(text):
            return self._from_number(int(text) if text.isdigit() else float(text.replace(",", ".")))
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            if text.lower() in (*NO_VALUE, "nat", "na", "unknown") or is_time_alone(text):
                return None
        return _parse_spelling(text, day_first=self._day_comes_first(text))

    def _day_comes_first(self, text: str) -> bool:
        if not (found := _DAY_AND_MONTH.search(text)):
            return False
        evident = _evident_order(found)
        self._order = self._order or evident
        if evident and evident != self._order:
            raise InputError(
                f"the date {found[0]} does not fit the order {self._order} of the other dates; "
                "correct it, or set --date-order"
            )
        if not self._order and int(found[1]) != int(found[3]):
            raise InputError(
                f"the date {found[0]} could have the day or the month first; "
                "say which with --date-order dmy or --date-order mdy"
            )
        return self._order == "dmy"


def is_time_alone(value: object) -> bool:
    return isinstance(value, str) and bool(_TIME_ALONE.fullmatch(value))


def _evident_order(found: re.Match[str]) -> DateOrder | None:
    left, right = int(found[1]), int(found[3])
    return "dmy" if left > 12 >= right else "mdy" if right > 12 >= left else None


def _parse_spelling(text: str, *, day_first: bool) -> datetime:
    from dateutil import parser

    # dateutil reads "GMT+2" the POSIX way, as two hours west; JavaScript and people mean east.
    text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)| \([A-Za-z ]+\)$", "", text)
    text = re.sub(r"^(\d{4})\s*[年.]\s*(\d\d?)\s*[月.]\s*(\d\d?)日?", r"\1-\2-\3 ", text)
    # Two defaults expose a missing year or month, which dateutil would take from today.
    one, other = (
        parser.parse(text, dayfirst=day_first, default=default, tzinfos=_zone_offset)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 1))  # noqa: DTZ001
    )
    if one != other:
        raise InputError("a date has no year or month; write it like 2021-03-25T14:30:00Z")
    return one


def _zone_offset(name: str | None, offset: int | None) -> int | None:
    if offset is not None or name is None:
        return offset
    if name not in _ZONE_HOURS:
        raise InputError(f"the time zone {name} is unknown or ambiguous; write it as an offset like +05:30")
    return _ZONE_HOURS[name] * 3600
