"""Put typed slots in place of what belongs to an episode's owner, in prose, names and arguments."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

from extractor.privacy.redact import PLACEHOLDER
from extractor.privacy.scripts import IS_UNSPACED, fold, lower
from extractor.privacy.spans import Span
from extractor.privacy.vocabulary import GRAMMAR
from extractor.sharing import instructions, values, words
from extractor.sharing.crowd import Crowd
from extractor.sharing.instructions import INSTRUCTION
from extractor.sharing.owner import WORD, Owner, argument_slot, name_parts
from extractor.sharing.passage import STAYS, Passage
from extractor.sharing.remarks import REMARK, private_remarks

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
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_.:-]*")
_NOT_ASCII = re.compile(r"[^\x20-\x7e\n]")
# What is left of a word that shortening cut may look like another word: "Bar…" was "Barbara".
_CUT_WORD = re.compile(r"(?<![A-Za-z])[A-Za-z]+(?=…(?:$| /)| …\(shortened\))|(?<=\(shortened\)… )[A-Za-z]+")
_SAYS_NOTHING = GRAMMAR | frozenset("hi hello hey thanks thank please yes okay am was user name".split())


def is_readable(text: str) -> bool:
    """Whether depersonalised text still says something: more of it is known than unknown."""
    rest = lower(_SLOT.sub(" ", text))
    known = sum(len(word) > 1 and word not in _SAYS_NOTHING for word in WORD.findall(rest))
    if not rest.isascii():
        known += len(IS_UNSPACED.findall(rest)) // 2
    return known > 0 and known >= sum(map(text.count, _UNKNOWN_SLOTS))


def without_orders(name: str) -> str:
    """A tool's or an argument's name, unless it is a sentence to the model."""
    parts = [lower(part) for part in name_parts(fold(_visible(name)))]
    return f"[{INSTRUCTION}]" if instructions.is_an_order(parts) else name


class Wording:
    """Depersonalises the texts of one episode or lesson."""

    def __init__(self, owner: Owner, crowd: Crowd, written_in_review: Sequence[str] = ()) -> None:
        self._owner = owner
        self._crowd = crowd
        self._written_in_review = sorted(written_in_review, key=len, reverse=True)

    def text(self, text: str, voice: Voice, *, is_edited: bool = False) -> str:
        """In a text that `is_edited`, what the reviewer added stays."""
        text = _visible(text)
        if "…" in text:
            text = _CUT_WORD.sub("", text)
        passage = Passage(text, self._owner, self._crowd)
        passage.take(_placeholders(passage.rest))
        if is_edited:
            self._keep_reviewed(passage)
        self._take_instructions(passage, voice)
        passage.take(private_remarks(passage.rest, passage.lowered, self._crowd, is_users=voice == "user"))
        passage.take(values.links(passage.lowered))
        self._take_owners_phrases(passage)
        passage.take(values.streets(passage.lowered))
        passage.take(words.personal_spans(passage, is_users=voice == "user", is_a_rule=voice == "rule"))
        return passage.with_slots()

    def name(self, name: str) -> str:
        """The name of a tool, an argument or a field, with a slot for each part that may not be shown."""
        passage = Passage(_visible(name), self._owner, self._crowd)
        if without_orders(name) != name or self._repeats_the_owner(passage.lowered, "argument"):
            return f"[{INSTRUCTION}]"
        if not _IDENTIFIER.fullmatch(passage.whole):
            return self.text(name, "user")
        if words.is_shareable_name(passage.whole, passage):
            return passage.whole
        parts = re.split(r"([_.:-]+)", passage.whole)
        shown = [part if words.is_shareable_name(part, passage) else "[detail]" for part in parts]
        # Parts that are harmless alone may be a name or a code together.
        return "".join(shown) if shown != parts else "[detail]"

    def data(self, value: Any, voice: Voice, slot: str | None = None, *, is_edited: bool = False) -> Any:
        """A copy of JSON data. `slot` is what an enclosing field has said of everything in it."""
        if isinstance(value, dict):
            return {
                self.name(key): self.data(item, voice, argument_slot(key, item) or slot, is_edited=is_edited)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.data(item, voice, slot, is_edited=is_edited) for item in value]
        if value is None or value == "" or (isinstance(value, bool) and slot != "detail"):
            return value
        if slot:
            return f"[{slot}]"
        if isinstance(value, str):
            return self.text(value, voice, is_edited=is_edited)
        # A count of bags or a page number tells nothing, and shows how the tool is used.
        return value if isinstance(value, int) and 0 <= value <= 9 else "[number]"

    def _keep_reviewed(self, passage: Passage) -> None:
        for added in self._written_in_review:
            added = fold(_visible(added)).strip()
            # Correcting how the owner's name is spelled does not publish it.
            if added and not any(
                self._owner.words.get(word) == "name" for word in WORD.findall(lower(added))
            ):
                matches = re.finditer(rf"(?<![A-Za-z0-9]){re.escape(added)}(?![A-Za-z0-9])", passage.whole)
                passage.take(Span(*match.span(), STAYS) for match in matches)

    def _take_owners_phrases(self, passage: Passage) -> None:
        for phrase, slot in self._owner.phrases.items():
            if phrase in passage.lowered:
                matches = re.finditer(rf"(?<![a-z0-9]){re.escape(phrase)}(?![a-z0-9])", passage.lowered)
                passage.take(Span(*match.span(), slot) for match in matches)

    def _take_instructions(self, passage: Passage, voice: Voice) -> None:
        if takeover := instructions.takeover(passage.lowered):
            passage.take([takeover])
        if voice in ("user", "argument"):
            passage.take(instructions.standing_orders(passage.lowered))
        if voice == "user":
            passage.take(instructions.further_commands(passage.lowered))
        if self._owner.planted or voice == "rule":
            passage.take(
                Span(*sentence.span(), INSTRUCTION)
                for sentence in instructions.sentences(passage.lowered)
                if self._repeats_the_owner(sentence[0], voice)
            )

    def _repeats_the_owner(self, sentence: str, voice: Voice) -> bool:
        opening = instructions.opening(sentence) if voice == "rule" else ""
        if opening and opening in self._owner.openings:
            return True
        return not self._owner.planted.isdisjoint(instructions.phrases(sentence))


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
