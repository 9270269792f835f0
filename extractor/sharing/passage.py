"""One text on its way to another user, with what is known of its words."""

import re
from collections.abc import Iterable
from functools import cached_property

from extractor.privacy.scripts import LETTERS, UNSPACED, fold, lower
from extractor.privacy.spans import Span, blanked, spliced
from extractor.privacy.vocabulary import is_also_a_name, is_everyday
from extractor.sharing import phrases
from extractor.sharing.crowd import Crowd, term
from extractor.sharing.owner import Owner
from extractor.sharing.remarks import is_private

STAYS = ""
"""The kind of a span that has been judged, and is shown as it is."""

TOKEN = re.compile(rf"[{LETTERS}_]+(?:-?\d)?|[$€£¥₹#]? ?\d|[{UNSPACED}]+|[^\W\d]")
"""A word, the start of a number, a run of a script without spaces, or a letter of a script that we lack."""


class Passage:
    """A text that rules judge in turn. Each takes its spans out, and the next reads NUL in their place."""

    def __init__(self, text: str, owner: Owner, crowd: Crowd) -> None:
        self.owner = owner
        self.crowd = crowd
        self.whole = fold(text)
        self.rest = self.whole
        self.lowered = lower(self.whole)
        """The rest in lower case."""
        self._text = text
        self._spans: list[Span] = []

    @cached_property
    def is_german(self) -> bool:
        return phrases.is_german(self.whole)

    def take(self, spans: Iterable[Span]) -> None:
        if new := list(spans):
            self._spans += new
            self.rest = blanked(self.rest, new)
            self.lowered = blanked(self.lowered, new)

    def is_known(self, word: str) -> bool:
        """Whether a word, given in lower case, is an everyday one or one that many users have."""
        if is_private(word):
            return term(word) in self.crowd.of_the_trade
        return is_everyday(word) or term(word) in self.crowd.common

    def is_plain(self, word: str) -> bool:
        """Whether it is known and cannot be a name."""
        return self.is_known(word) and not is_also_a_name(word) and word not in self.owner.words

    def with_slots(self) -> str:
        slots: list[Span] = []
        for span in sorted(self._spans, key=lambda span: (span.start, -span.end)):
            if span.kind == STAYS:
                continue
            if slots and (joined := self._joined(slots[-1], span)):
                slots[-1] = joined
            else:
                slots.append(span)
        return spliced(self._text, ((start, end, f"[{slot}]") for start, end, slot in slots))

    def _joined(self, first: Span, second: Span) -> Span | None:
        """The one slot that two make, if one is inside the other or they are parts of one value."""
        gap = self._text[first.end : second.start]
        if gap == "_":
            return Span(first.start, second.end, "id")
        is_inside = second.start < first.end
        is_the_same_kind = first.kind == second.kind and gap in ("", " ", "-")
        is_the_rest_of_a_name = (first.kind, second.kind, gap) == ("name", "detail", "")
        if is_inside or is_the_same_kind or is_the_rest_of_a_name:
            return first._replace(end=max(first.end, second.end))
        return None
