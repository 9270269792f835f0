"""Field types that every record shares."""

import hashlib
import math
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from extractor.errors import InputError, describe_invalid

DEFAULT_SCOPE = "default"
MAX_NESTING = 64
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Outcome = Literal["success", "partial", "failure", "unknown"]

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def utc_now() -> datetime:
    return datetime.now(UTC)


def as_utc(moment: datetime) -> datetime:
    """A time without a zone is taken as UTC."""
    try:
        return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)
    except OverflowError as error:
        raise ValueError("the time is out of range") from error


def microseconds(moment: datetime) -> int:
    return (moment - EPOCH) // timedelta(microseconds=1)


def digest(*parts: object) -> str:
    """A stable 128-bit hash of JSON values."""
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def _storable_text(value: Any) -> object:
    # Postgres refuses NUL, and UTF-8 cannot encode a lone surrogate. Plain ASCII is spared the search.
    is_sound = not isinstance(value, str) or (value.isascii() and "\0" not in value)
    return value if is_sound else _UNSTORABLE.sub("\ufffd", value)


def storable(value: object, depth: int = 0) -> Any:
    """A copy of `value` as plain JSON that both databases accept."""
    if depth > MAX_NESTING:
        raise ValueError(f"nested deeper than {MAX_NESTING} levels")
    match value:
        case str():
            return _storable_text(value)
        case None | bool():
            return value
        case int():
            return value if -(2**63) <= value < 2**63 else str(value)
        case float():
            return value if math.isfinite(value) else str(value)
        case Mapping():
            return {_storable_text(str(key)): storable(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [storable(item, depth + 1) for item in value]
        case set() | frozenset():
            return sorted((storable(item, depth + 1) for item in value), key=str)
        case BaseModel():
            return storable(value.model_dump(mode="json"), depth + 1)
        case date():
            return value.isoformat()
        case _:
            return _storable_text(str(value))


Text = Annotated[str, BeforeValidator(_storable_text)]
Name = Annotated[str, Field(min_length=1, max_length=512), BeforeValidator(_storable_text)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(lambda value: storable(value))]
Moment = Annotated[datetime, AfterValidator(as_utc)]


class Record(BaseModel):
    """The base of our data types: frozen, and never quoting its input in an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], /, **values: object) -> Model:
    """Build a record from a caller's arguments."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from None


class Link(Record):
    """Both ends are ids. A part of a task is `<task id>#plan`, `#<step number>` or `#result`."""

    source: Name
    kind: Literal["caused_by", "corrects", "summarises", "derived_from", "part_of", "supersedes"]
    target: Name
