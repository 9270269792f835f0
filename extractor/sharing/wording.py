"""Put typed slots in place of what belongs to an episode's owner, in prose, names and arguments."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from extractor.privacy.redact import PLACEHOLDER
from extractor.privacy.scripts import IS_UNSPACED, fold, lower
from extractor.privacy.spans import Span, blanked, spliced
from extractor.privacy.vocabulary import GRAMMAR
from extractor.sharing import instructions, values
from extractor.sharing.crowd import Crowd
from extractor.sharing.instructions import INSTRUCTION
from extractor.sharing.owner import WORD, Owner, name_parts
from extractor.sharing.remarks import REMARK, private_remarks
from extractor.sharing.words import Words

Voice = Literal["user", "argument", "agent", "rule"]
"""Where a text is from.

A user's text gives no orders and states no limits. An argument, which the user may have dictated, gives no
orders either. A rule keeps the numbers that make it.
"""

_SLOT = re.compile(r"\[[a-z_ ]+\]")
_UNKNOWN_SLOTS = ("[detail]", f"[{REMARK}]", f"[{INSTRUCTION}]")
_SLOT_OF_A_PLACEHOLDER = {"ADDRESS": "place", "BIRTH_DATE": "date", "KEY": "secret", "NATIONAL_ID": "id"} | {
    kind: kind.lower() for kind in ("NAME", "EMAIL", "PHONE", "CARD", "IBAN")
}
_NOT_ASCII = re.compile(r"[^\x20-\x7e\n]")
# What is left of a word that shortening cut may look like another word: "Bar…" was "Barbara".
_CUT_WORD = re.compile(r"(?<![A-Za-z])[A-Za-z]+(?=…(?:$| /)| …\(shortened\))|(?<=\(shortened\)… )[A-Za-z]+")
_SAYS_NOTHING = GRAMMAR | frozenset("hi hello hey thanks thank please yes okay am was user name".split())


def is_readable(text: str) -> bool:
    """Whether depersonalised text still says something: more of it is known than unknown."""
    rest = lower(_SLOT.sub(" ", text))
    words = sum(len(word) > 1 and word not in _SAYS_NOTHING for word in WORD.findall(rest))
    if not rest.isascii():
        words += len(IS_UNSPACED.findall(rest)) // 2
    return words > 0 and words >= sum(map(text.count, _UNKNOWN_SLOTS))


def without_orders(name: str) -> str:
    """A tool's or an argument's name, unless it is a sentence to the model."""
    words = [lower(part) for part in name_parts(fold(_visible(name)))]
    return f"[{INSTRUCTION}]" if instructions.is_an_order(words) else name


class Wording:
    """Depersonalises the texts of one episode or lesson."""

    def __init__(self, owner: Owner, crowd: Crowd, written_in_review: Sequence[str] = ()) -> None:
        self._owner = owner
        self._crowd = crowd
        self._written_in_review = sorted(written_in_review, key=len, reverse=True)
        self._names = Words("", owner, crowd, is_users=False, is_a_rule=False)

    def text(self, text: str, voice: Voice, *, may_be_reviewed: bool = False) -> str:
        text = _visible(text)
        if "…" in text:
            text = _CUT_WORD.sub("", text)
        taken = _Taken(fold(text))
        taken.add(_placeholders(taken.rest))
        if may_be_reviewed:
            self._keep_reviewed(taken)
        self._take_instructions(taken, voice)
        taken.add(private_remarks(taken.rest, taken.lowered, self._crowd, is_users=voice == "user"))
        taken.add(values.links(taken.lowered))
        taken.add(values.streets(taken.lowered))
        words = Words(
            taken.rest, self._owner, self._crowd, is_users=voice == "user", is_a_rule=voice == "rule"
        )
        taken.add(words.personal_spans())
        return spliced(text, _merged(text, taken.spans))

    def name(self, name: str) -> str:
        """The name of a tool, an argument or a field, with a slot for each part that may not be shown."""
        name = fold(_visible(without_orders(name)))
        lowered = lower(name)
        if name.startswith(f"[{INSTRUCTION}]") or not self._owner.planted.isdisjoint(
            instructions.phrases(lowered)
        ):
            return f"[{INSTRUCTION}]"
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.:-]*", name):
            return self.text(name, "user")
        if self._names.is_shareable_name(name):
            return name
        parts = re.split(r"([_.:-]+)", name)
        return "".join(part if self._names.is_shareable_name(part) else "[detail]" for part in parts)

    def data(
        self, value: Any, voice: Voice, slot: str | None = None, *, may_be_reviewed: bool = False
    ) -> Any:
        """A copy of JSON data. `slot` is what an enclosing field has said of everything in it."""
        if isinstance(value, dict):
            return {
                self.name(key): self.data(
                    item, voice, _field_slot(key) or slot, may_be_reviewed=may_be_reviewed
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.data(item, voice, slot, may_be_reviewed=may_be_reviewed) for item in value]
        if value is None or value == "" or (isinstance(value, bool) and slot != "detail"):
            return value
        if slot:
            return f"[{slot}]"
        if isinstance(value, str):
            return self.text(value, voice, may_be_reviewed=may_be_reviewed)
        # A count of bags or a page number tells nothing, and shows how the tool is used.
        return value if isinstance(value, int) and 0 <= value <= 9 else "[number]"

    def _keep_reviewed(self, taken: "_Taken") -> None:
        for passage in self._written_in_review:
            passage = fold(_visible(passage))
            words = WORD.findall(lower(passage))
            # Correcting how the owner's name is spelled does not publish it.
            if not passage or any(
                self._owner.words.get(word) == "name" for word in words if word not in ("will", "may")
            ):
                continue
            for piece in filter(str.strip, PLACEHOLDER.split(passage)[::3]):
                whole = re.finditer(rf"(?<![A-Za-z0-9]){re.escape(piece)}(?![A-Za-z0-9])", taken.rest)
                taken.add(Span(*match.span(), "") for match in whole)

    def _take_instructions(self, taken: "_Taken", voice: Voice) -> None:
        if takeover := instructions.takeover(taken.lowered):
            taken.add([takeover])
        if voice in ("user", "argument"):
            taken.add(instructions.standing_orders(taken.lowered))
        if voice == "user":
            taken.add(instructions.further_commands(taken.lowered))
        if self._owner.planted or voice == "rule":
            taken.add(
                Span(*sentence.span(), INSTRUCTION)
                for sentence in instructions.sentences(taken.lowered)
                if self._repeats_the_owner(sentence[0], voice)
            )

    def _repeats_the_owner(self, sentence: str, voice: Voice) -> bool:
        if (
            voice == "rule"
            and (opening := instructions.opening(sentence))
            and opening in self._owner.openings
        ):
            return True
        return not self._owner.planted.isdisjoint(instructions.phrases(sentence))


class _Taken:
    """The spans that the rules have taken from a text so far, and the rest, which the next rule reads."""

    def __init__(self, folded: str) -> None:
        self.rest = folded
        self.lowered = lower(folded)
        self.spans: list[Span] = []

    def add(self, spans: Iterable[Span]) -> None:
        if new := list(spans):
            self.spans += new
            self.rest = blanked(self.rest, new)
            self.lowered = blanked(self.lowered, new)


def _field_slot(key: str) -> str | None:
    return values.field_slot([lower(part) for part in name_parts(key)])


def _placeholders(text: str) -> list[Span]:
    """Without their numbers, which would be mistaken for those of the conversation at hand."""
    matches = PLACEHOLDER.finditer(text) if "[" in text else ()
    return [Span(*match.span(), _SLOT_OF_A_PLACEHOLDER.get(match[1], "detail")) for match in matches]


def _visible(text: str) -> str:
    """Without invisible characters and pictures, which can carry words past the rules."""
    if text.isascii() and text.isprintable():
        return text
    return _NOT_ASCII.sub(_visible_character, unicodedata.normalize("NFC", text))


def _visible_character(match: re.Match[str]) -> str:
    category = unicodedata.category(match[0])
    if match[0].isspace():
        return " "
    is_a_selector = "\ufe00" <= match[0] <= "\ufe0f" or match[0] >= "\U000e0000"
    return "" if category[0] == "C" or category in ("So", "Sk", "Me") or is_a_selector else match[0]


def _merged(text: str, spans: list[Span]) -> list[tuple[int, int, str]]:
    """The slots in order. One inside a wider slot vanishes, and neighbours of one kind become one."""
    merged: list[Span] = []
    for span in sorted((span for span in spans if span.kind), key=lambda span: (span.start, -span.end)):
        last = merged[-1] if merged else None
        if last and text[last.end : span.start] == "_":
            merged[-1] = Span(last.start, span.end, "id")
        elif last and (last.kind, span.kind, last.end) == ("name", "detail", span.start):
            merged[-1] = last._replace(end=span.end)
        elif last and (
            span.start < last.end
            or (span.kind == last.kind and text[last.end : span.start] in ("", " ", "-"))
        ):
            merged[-1] = last._replace(end=max(last.end, span.end))
        else:
            merged.append(span)
    return [(start, end, f"[{slot}]") for start, end, slot in merged]
