"""Replace personal details with placeholders that stay the same throughout a conversation."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from extractor.errors import InputError
from extractor.privacy.labelled import KnownValues, labelled_values, parse_json, table_values
from extractor.privacy.patterns import DETAILS, compiled, same_value
from extractor.privacy.scripts import Span, fold, spliced
from extractor.privacy.secrets import SECRETS, is_password_field, quoted_password
from extractor.privacy.vocabulary import is_everyday
from extractor.records import Message

RedactFunction = Callable[[str], str | Iterable[Any]]
"""The user's own, which either rewrites a text or says where its details are."""
Redaction = bool | RedactFunction

PLACEHOLDER = re.compile(r"\[([A-Z][A-Z0-9_]{0,39})_([0-9]{1,9})\]")
"""Any numbered placeholder, such as `[EMAIL_1]`. The groups are its kind and its number."""

_PATTERNS = [*SECRETS, *DETAILS]
_QUICK_TESTS = {pattern.needs for pattern in _PATTERNS}
_ESCAPED_SPACE = re.compile(r"\\[nrt]")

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

_Mask = Callable[[str, str], str]
"""Takes a text and the name of the field that holds it, and gives the masked text."""


class Redactor:
    """Redacts one conversation or record. The user's function runs on each text after the built-in rules.

    It keeps each value only as its `fingerprint`, so that another process can go on from what was `saved`.
    """

    def __init__(
        self,
        redaction: Redaction = True,
        fingerprint: Callable[[str], str] = str,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        saved = saved or {}
        self._is_on = redaction is not False
        self._function = redaction if callable(redaction) else None
        self._fingerprint = fingerprint
        self._numbers: Counter[str] = Counter(saved.get("numbers", {}))
        self._placeholders: dict[str, str] = dict(saved.get("values", {}))
        self._known = KnownValues(fingerprint, saved)

    def saved(self) -> dict[str, Any]:
        """What it has learnt, as plain JSON; empty if it has masked nothing."""
        if not self._placeholders:
            return {}
        return {"numbers": dict(self._numbers), "values": dict(self._placeholders), **self._known.saved()}

    def stands_for(self, placeholder: str, value: str) -> bool | None:
        """Whether `value` has this placeholder; None if the placeholder's own value is not known."""
        identity = self._identity(_kind_of(placeholder), value)
        if placeholder in (self._placeholders.get(identity), self._known.placeholder(value)):
            return True
        return False if placeholder in self._placeholders.values() else None

    def continue_after(self, redacted: str) -> None:
        """Number new placeholders past those in earlier text, whose values are gone."""
        for kind, number in PLACEHOLDER.findall(redacted):
            self._numbers[kind] = max(self._numbers[kind], int(number))

    def remember(self, placeholder: str, value: str) -> None:
        """Give `value` the placeholder that it had in an earlier turn. Call this before `learn`."""
        kind = _kind_of(placeholder)
        self.continue_after(placeholder)
        self._placeholders.setdefault(self._identity(kind, value), placeholder)
        self._placeholder(kind, value)

    def learn(self, messages: Iterable[Message], metadata: object = None) -> None:
        """Find the labelled values first, so that they are masked in earlier turns too."""
        if not self._is_on:
            return
        found: list[tuple[str, str]] = []
        for message in messages:
            for call in message.tool_calls:
                found += labelled_values(call.arguments, call.name)
            if message.role == "tool":
                found += labelled_values(message.content, message.name or "")
            else:
                found += table_values(message.content)
        for kind, value in [*found, *labelled_values(metadata)]:
            self._known.add(kind, value, self._placeholder(kind, value))

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        if not self._is_on:
            return list(messages)
        known_before = len(self._known)
        redacted = [_masked_message(message, self.text) for message in messages]
        # A password or a detected name may also stand, unrecognised, in an earlier turn.
        return self.mask_learnt(redacted) if len(self._known) > known_before else redacted

    def mask_learnt(self, messages: Sequence[Message]) -> list[Message]:
        """Mask newly labelled values in messages that are redacted already.

        No other rule runs, nor the user's function. An unchanged message is returned as the same object.
        """
        masked = (_masked_message(message, lambda text, _: self._mask_known(text)) for message in messages)
        return [old if new == old else new for old, new in zip(messages, masked, strict=True)]

    def value(self, value: Any, key: str = "") -> Any:
        """A copy of JSON data with every key and text redacted."""
        return _masked_value(value, key, self.text) if self._is_on else value

    def text(self, text: str, key: str = "") -> str:
        """`key` is the field that holds the text; it can mark digits as a phone or an order number."""
        if not self._is_on or not text:
            return text
        if key and is_password_field(key) and quoted_password(text):
            return self._placeholder("KEY", text)
        text = self._mask_known(self._replace(text, _recognised(text, key)))
        if self._function is None:
            return text
        result = _run(self._function, text)
        if isinstance(result, str):
            return result
        return self._mask_known(self._replace(text, _outside_placeholders(text, result)))

    def _replace(self, text: str, spans: Iterable[Span]) -> str:
        numbered = ((start, end, self._placeholder(kind, text[start:end])) for start, end, kind in spans)
        return spliced(text, numbered)

    def _mask_known(self, text: str) -> str:
        if not self._known:
            return text
        # A name such as "Key" must not be found inside `[KEY_1]`.
        searched = PLACEHOLDER.sub(lambda match: "\0" * len(match[0]), fold(text))
        return spliced(text, self._known.find(searched))

    def _identity(self, kind: str, value: str) -> str:
        return self._fingerprint(f"{kind} {same_value(kind, value)}")

    def _placeholder(self, kind: str, value: str) -> str:
        identity = self._identity(kind, value)
        if identity not in self._placeholders:
            # "Okafor" shares the placeholder of "Inés Okafor".
            placeholder = self._known.placeholder(value) if kind != "KEY" else None
            if placeholder is None:
                self._numbers[kind] += 1
                placeholder = f"[{kind}_{self._numbers[kind]}]"
            self._placeholders[identity] = placeholder
        if _may_recur_unrecognised(kind, value):
            self._known.add(kind, value, self._placeholders[identity])
        return self._placeholders[identity]


def _kind_of(placeholder: str) -> str:
    return placeholder[1:].rpartition("_")[0]


def _may_recur_unrecognised(kind: str, value: str) -> bool:
    if kind == "KEY":
        return len(value) >= 6 and not is_everyday(value.lower())
    return kind in ("NAME", "ADDRESS", "BIRTH_DATE", "PHONE", "NATIONAL_ID") and len(value) > 1


def _recognised(text: str, key: str) -> list[Span]:
    lead = f"{key[-30:]}: " if key else ""
    # In a printed string, the n of a `\n` would pass for the first letter of what follows it.
    searched = _ESCAPED_SPACE.sub("\n ", fold(lead + text))
    passed = {test for test in _QUICK_TESTS if compiled(test).search(searched)}
    found: list[Span] = []
    for pattern in (pattern for pattern in _PATTERNS if pattern.needs in passed):
        if spans := [span for span in pattern.spans(searched) if span.start >= len(lead)]:
            found += [Span(start - len(lead), end - len(lead), kind) for start, end, kind in spans]
            # So that a later pattern finds nothing there.
            searched = spliced(searched, ((start, end, "\0" * (end - start)) for start, end, _ in spans))
    return list(_outside_placeholders(text, sorted(found))) if found else []


def _outside_placeholders(text: str, spans: Iterable[Span]) -> Iterator[Span]:
    """What is left of ordered spans without their overlaps, placeholders and outer spaces."""
    done = 0
    for start, end, kind in spans:
        start = max(start, done)
        nearby = PLACEHOLDER.finditer(text, max(0, start - 52), end + 52)
        taken = [match.span() for match in nearby if match.start() < end and match.end() > start]
        for stop, resume in [*taken, (end, end)]:
            piece = text[start:stop]
            if any(map(str.isalnum, piece)):
                yield Span(stop - len(piece.lstrip()), start + len(piece.rstrip()), kind)
            start = resume
        done = max(done, end)


def _masked_message(message: Message, mask: _Mask) -> Message:
    calls = [
        call.model_copy(update={"arguments": _masked_value(call.arguments, "", mask)})
        for call in message.tool_calls
    ]
    changes = {
        "content": _masked_document(message.content, "", mask),
        "reasoning": message.reasoning and mask(message.reasoning, ""),
        "name": message.name if message.role == "tool" else message.name and mask(message.name, ""),
        "tool_calls": calls,
    }
    return message.model_copy(update=changes)


def _masked_value(value: Any, key: str, mask: _Mask) -> Any:
    if isinstance(value, dict):
        return {mask(name, ""): _masked_value(value[name], _label(name, value), mask) for name in value}
    if isinstance(value, list):
        return [_masked_value(item, key, mask) for item in _masked_command(value, mask)]
    if isinstance(value, str):
        return _masked_document(value, key, mask)
    if isinstance(value, int) and value >= 1000:
        masked = mask(str(value), key)
        return value if masked == str(value) else masked
    return value


def _masked_command(items: list[Any], mask: _Mask) -> list[Any]:
    """A command may come as a list of its words, and only the flag before it says what a word is."""
    if not any(isinstance(item, str) and item.startswith("-") for item in items):
        return items
    words = [item if isinstance(item, str) and " " not in item else "_" for item in items]
    masked = mask(" ".join(words), "").split(" ")
    if len(masked) != len(words):
        return items
    return [item if new == word else new for item, word, new in zip(items, words, masked, strict=True)]


def _label(name: str, fields: dict[str, Any]) -> str:
    """In `{"name": "DB_PASSWORD", "value": ...}`, one field labels the other."""
    labels = map(fields.get, ("name", "Name", "key", "Key") if name in ("value", "Value") else ())
    return next((label for label in labels if isinstance(label, str)), name)


def _masked_document(text: str, key: str, mask: _Mask) -> str:
    # Inside JSON, escapes hide values from the patterns.
    if (data := parse_json(text)) is None:
        return mask(text, key)
    masked = _masked_value(data, key, mask)
    return text if masked == data else json.dumps(masked, ensure_ascii=False)


def _run(function: RedactFunction, text: str) -> str | list[Span]:
    """The rewritten text, or the spans in order with the longer of two that start together first."""
    try:
        result = function(text)
        if isinstance(result, Iterable) and not isinstance(result, str | bytes | dict):
            result = list(result)  # A generator raises only now.
    except Exception as error:
        problem = f"The redact function raised {type(error).__name__}, so nothing was stored."
        raise InputError(problem) from error
    if isinstance(result, str):
        return result
    if not isinstance(result, list):
        raise InputError(f"The redact function must return text or spans, not {type(result).__name__}.")
    return sorted((_span(item, len(text)) for item in result), key=lambda span: (span.start, -span.end))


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
