"""Replace personal details with placeholders that stay the same throughout a conversation."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from extractor.errors import InputError
from extractor.privacy.labelled import labelled_values, parse_json, spellings
from extractor.privacy.patterns import PATTERNS, Pattern, is_reference, same_value
from extractor.records import Message
from extractor.records.base import storable

Redaction = bool | Callable[[str], str]

PLACEHOLDER = re.compile(r"\[([A-Z][A-Z0-9_]{0,39})_([0-9]{1,9})\]")
"""Any numbered placeholder, such as `[EMAIL_1]`. The groups are its kind and its number."""

_LABELLED_KINDS = ("NAME", "ADDRESS", "BIRTH_DATE")
_WORD = re.compile(r"[^\W_]+")
_MONTH_IN_A_DATE = re.compile(r"(?:April|May|June|August) (?:\d|I\b|we\b)")
# Names that are also everyday words are masked only with their capital.
_EVERYDAY = frozenset(
    "art bell best bill black brown case chase cook day dawn early frank grace grant gray green "
    "hall hill hope "
    "hunt king lane long love mark may new page park pat price read rich rob rose sue summer ward white will "
    "wood young an do he so van de la le user customer guest test".split()
)


class Redactor:
    """For one conversation or record. A callable runs after the built-in rules, on every text."""

    def __init__(self, redaction: Redaction = True) -> None:
        self._is_on = redaction is not False
        self._custom = redaction if callable(redaction) else None
        self._numbers: Counter[str] = Counter()
        self._placeholders: dict[tuple[str, str], str] = {}
        self._known: dict[str, str] = {}
        self._lengths: dict[str, set[int]] = {}

    @property
    def has_learnt(self) -> bool:
        return bool(self._known)

    def continue_after(self, redacted: str) -> None:
        """Number new placeholders past those in earlier text, whose values are gone."""
        for kind, number in PLACEHOLDER.findall(redacted):
            self._numbers[kind] = max(self._numbers[kind], int(number))

    def learn(self, messages: Iterable[Message], metadata: object = None) -> None:
        """Find the labelled values first, so that they are masked in earlier turns too."""
        if not self._is_on:
            return
        sources: list[tuple[Any, str]] = []
        for message in messages:
            sources += [(call.arguments, call.name) for call in message.tool_calls]
            if message.role == "tool":
                sources.append((message.content, message.name or ""))
        for data, context in [*sources, (metadata, "")]:
            for kind, value in labelled_values(data, context):
                self._know(kind, value, self._known.get(value.lower()) or self._placeholder(kind, value))

    def remember(self, placeholder: str, value: str) -> None:
        """Give `value` the placeholder that it had in an earlier turn. Call this before `learn`."""
        match = PLACEHOLDER.fullmatch(placeholder)
        if match is None:
            raise ValueError("Expected a numbered placeholder, such as [EMAIL_1].")
        kind = match[1]
        self.continue_after(placeholder)
        self._placeholders.setdefault((kind, same_value(kind, value)), placeholder)
        if kind in _LABELLED_KINDS:
            self._know(kind, value, placeholder)

    def mask_learnt(self, messages: Sequence[Message]) -> list[Message]:
        """Mask newly labelled values in messages that are redacted already.

        No other rule runs, nor the user's function. An unchanged message is returned as the same object.
        """
        if not self._known:
            return list(messages)
        masker = _LearntOnly(self)
        masked = masker.messages(messages)
        return [old if new == old else new for old, new in zip(messages, masked, strict=True)]

    def _know(self, kind: str, value: str, placeholder: str) -> None:
        for form in spellings(kind, value):
            if word := _WORD.search(form):
                form = form[word.start() :]
                self._known.setdefault(form.lower(), placeholder)
                self._lengths.setdefault(word[0].lower(), set()).add(len(form))

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        return [self._message(message) for message in messages] if self._is_on else list(messages)

    def value(self, value: Any, key: str = "") -> Any:
        """A copy of JSON data with every key and text redacted."""
        if not self._is_on:
            return value
        if isinstance(value, dict):
            return {self.text(name): self.value(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, key) for item in value]
        if isinstance(value, str):
            return self._document(value, key)
        if isinstance(value, int) and (value >= 10**6 or str(value) in self._known):
            masked = self.text(str(value), key)
            return value if masked == str(value) else masked
        return value

    def text(self, text: str, key: str = "") -> str:
        """`key` is the field that holds the text; it can mark digits as a phone or an order number."""
        if not self._is_on or not text:
            return text
        lead = f"{key[-30:]}: " if key else ""
        for pattern in PATTERNS:
            if pattern.needs.search(lead + text):
                text = self._apply(pattern, lead, text)
        if self._known:
            text = self._mask_known(text)
        return self._run_custom(text) if self._custom else text

    def _message(self, message: Message) -> Message:
        calls = [
            call.model_copy(update={"arguments": self.value(call.arguments)}) for call in message.tool_calls
        ]
        changes = {
            "content": self._document(message.content),
            "reasoning": message.reasoning and self.text(message.reasoning),
            "name": message.name if message.role == "tool" else message.name and self.text(message.name),
            "tool_calls": calls,
        }
        return message.model_copy(update=changes)

    def _document(self, text: str, key: str = "") -> str:
        # Inside JSON, escapes hide values from the patterns.
        if (data := parse_json(text)) is None:
            return self.text(text, key)
        try:
            data = storable(data)
        except ValueError:
            return self.text(text, key)
        redacted = self.value(data, key)
        return text if redacted == data else json.dumps(redacted, ensure_ascii=False)

    def _apply(self, pattern: Pattern, lead: str, text: str) -> str:
        whole, pieces, done = lead + text, [], len(lead)
        for match in pattern.regex.finditer(whole):
            start, end = match.span("value" if "value" in pattern.regex.groupindex else 0)
            end = start + pattern.length(whole[start:end])
            is_number = pattern.kind in ("CARD", "PHONE", "NATIONAL_ID") and whole[start] != "+"
            if end > start >= done and not (is_number and is_reference(whole[max(0, start - 40) : start])):
                pieces += [whole[done:start], self._placeholder(pattern.kind, whole[start:end])]
                done = end
        return "".join([*pieces, whole[done:]])

    def _mask_known(self, text: str) -> str:
        """Looked up by first word: one regex of every value crawls on a result that lists thousands."""
        pieces, done = [], 0
        for word in _WORD.finditer(text):
            start = word.start()
            if start < done or word[0].lower() not in self._lengths:
                continue
            if start and (placeholder := PLACEHOLDER.match(text, start - 1)):
                pieces.append(text[done : placeholder.end()])
                done = placeholder.end()
                continue
            for length in sorted(self._lengths[word[0].lower()], reverse=True):
                found = text[start : start + length]
                is_everyday = found in _EVERYDAY or (found.isalpha() and _MONTH_IN_A_DATE.match(text, start))
                if found.lower() in self._known and not is_everyday and not _WORD.match(text, start + length):
                    pieces += [text[done:start], self._known[found.lower()]]
                    done = start + length
                    break
        return "".join([*pieces, text[done:]])

    def _placeholder(self, kind: str, value: str) -> str:
        identity = kind, same_value(kind, value)
        if identity not in self._placeholders:
            self._numbers[kind] += 1
            self._placeholders[identity] = f"[{kind}_{self._numbers[kind]}]"
        return self._placeholders[identity]

    def _run_custom(self, text: str) -> str:
        assert self._custom
        try:
            result = self._custom(text)
        except Exception as error:
            raise InputError(
                f"The redact function raised {type(error).__name__}, so nothing was stored."
            ) from error
        if not isinstance(result, str):
            raise InputError(f"The redact function must return text, not {type(result).__name__}.")
        return result


class _LearntOnly(Redactor):
    """Walks messages as a redactor does, but masks only what another redactor has learnt."""

    def __init__(self, source: Redactor) -> None:
        super().__init__()
        self._known = source._known
        self._lengths = source._lengths

    def text(self, text: str, key: str = "") -> str:
        return self._mask_known(text)
