"""Run the user's own function, which either rewrites a text or says where its details are."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from extractor.errors import InputError
from extractor.privacy.spans import Span

RedactFunction = Callable[[str], str | Iterable[Any]]

# What Presidio, spaCy and Hugging Face's models call the kinds that we number too.
_OUR_KINDS = {
    "PERSON": "NAME",
    "PER": "NAME",
    "EMAIL_ADDRESS": "EMAIL",
    "PHONE_NUMBER": "PHONE",
    "CREDIT_CARD": "CARD",
    "IBAN_CODE": "IBAN",
    "US_SSN": "NATIONAL_ID",
}
_KIND_FIELDS = ("kind", "entity_type", "entity_group", "label_", "label")


def run(function: RedactFunction, text: str) -> str | list[Span]:
    """The rewritten text, or the spans in order with the longer of two that start together first."""
    try:
        result = function(text)
        if isinstance(result, str):
            return result
        found = (
            list(result) if isinstance(result, Iterable) and not isinstance(result, bytes | dict) else None
        )
    except Exception as error:
        raise InputError(
            f"The redact function raised {type(error).__name__}, so nothing was stored."
        ) from error
    if found is None:
        raise InputError(f"The redact function must return text or spans, not {type(result).__name__}.")
    return sorted((_span(item, len(text)) for item in found), key=lambda span: (span.start, -span.end))


def _span(item: Any, length: int) -> Span:
    if isinstance(item, tuple | list) and len(item) == 3:
        start, end, kind = item
    else:
        # A spaCy entity counts `start` in tokens and `start_char` in characters.
        start = _field(item, "start_char", "start")
        end = _field(item, "end_char", "end")
        kind = _field(item, *_KIND_FIELDS)
    if not (hasattr(start, "__index__") and hasattr(end, "__index__") and isinstance(kind, str)):
        raise InputError(
            f"The redact function returned a {type(item).__name__} that is not a span, "
            "so nothing was stored. Return (start, end, kind) for each detail."
        )
    if not 0 <= start <= end <= length:
        raise InputError(
            f"The redact function returned the span {start} to {end} in a text of {length} characters, "
            "so nothing was stored. Count in characters from 0."
        )
    name = re.sub(r"[^A-Z0-9]+", "_", kind.upper()).lstrip("_0123456789")[:40].rstrip("_") or "DETAIL"
    return Span(int(start), int(end), _OUR_KINDS.get(name, name))


def _field(item: Any, *names: str) -> Any:
    values = (item.get(name) if isinstance(item, dict) else getattr(item, name, None) for name in names)
    return next((value for value in values if value is not None), None)
