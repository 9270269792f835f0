"""Find which of the messages that a client sends are new.

A client may send only its latest turn, its whole history, or a window of the last few turns; with ids,
without, or with fresh ones each time; and with or without the tool calls.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from extractor.records import Message

IsSame = Callable[[Message, Message], bool]
"""Takes a stored message, then an incoming one."""

CONVINCING_RUN = 3
"""People repeat a turn or an exchange. This many messages in a row are a history that was sent again."""
LOOKBACK = 8
"""How many stored messages a history may lack at one place, as after an answer was regenerated."""


@dataclass(frozen=True)
class Alignment:
    """How incoming messages relate to stored ones."""

    new: list[Message]
    twins: list[tuple[Message, Message]]
    """Stored messages, each with the incoming one that says it again."""


def align(stored: Sequence[Message], incoming: Sequence[Message], is_same: IsSame) -> Alignment:
    places = {message.id: at for at, message in enumerate(stored) if message.id}
    known = [at for at, message in enumerate(incoming) if message.id in places]
    start = known[-1] + 1 if known else 0
    stored_start = max((places[incoming[at].id or ""] + 1 for at in known), default=0)
    boundary = start + _count_resent(stored[stored_start:], incoming[start:], is_same)

    new = []
    twins = []
    cursor = len(stored)
    for at in reversed(range(len(incoming))):
        message = incoming[at]
        place = places.get(message.id or "")
        if place is None and (at < boundary or message.role == "system"):
            # Nearest first: a twin is nearly always just before the last one found.
            order = (n % len(stored) for n in range(cursor - 1, cursor - 1 - len(stored), -1))
            place = next((n for n in order if is_same(stored[n], message)), None)
        if place is not None:
            twins.append((stored[place], message))
            cursor = place
        elif at >= boundary or _is_spoken(message) or message.role == "system":
            # An old tool result that looks new is one that the client has shortened.
            new.append(message)
    return Alignment(new[::-1], twins[::-1])


def _count_resent(stored: Sequence[Message], incoming: Sequence[Message], is_same: IsSame) -> int:
    """How many of the first incoming messages are history."""
    counts = [0]
    for is_compared in (_is_not_system, _is_spoken):
        old = [at for at, message in enumerate(stored) if is_compared(message)]
        sent = [at for at, message in enumerate(incoming) if is_compared(message)]
        overlap = _Overlap([stored[at] for at in old], [incoming[at] for at in sent], is_same)
        found = overlap.at_the_end() or overlap.before_the_end()
        if found is None:
            continue
        count = sent[found.last_incoming] + 1
        count += _common_run(stored[old[found.last_stored] + 1 :], incoming[count:], is_same)
        is_all_stored = found.last_stored == found.last_incoming == len(old) - 1
        if count < len(incoming) or found.last_incoming + 1 >= CONVINCING_RUN or is_all_stored:
            counts.append(count)
    return max(counts)


@dataclass(frozen=True)
class _End:
    last_stored: int
    last_incoming: int


@dataclass(frozen=True)
class _Overlap:
    stored: Sequence[Message]
    incoming: Sequence[Message]
    is_same: IsSame

    def at_the_end(self) -> _End | None:
        """Where the incoming messages reach the last stored one."""
        last = len(self.stored) - 1
        if last < 0:
            return None
        # A whole history is the likeliest; after it, the longest overlap.
        candidates = sorted(range(len(self.incoming)), key=lambda at: (at != last, -at))
        exact = (at for at in candidates if at <= last and self._is_suffix(at + 1))
        loose = (at for at in candidates if self._is_convincing(at))
        found = next(itertools.chain(exact, loose), None)
        return None if found is None else _End(last, found)

    def before_the_end(self) -> _End | None:
        """Where they leave the stored ones: the client has changed a late turn, or sends an old request."""
        starts = range(len(self.stored)) if self.incoming else ()
        for start in (at for at in starts if self.is_same(self.stored[at], self.incoming[0])):
            run = _common_run(self.stored[start:], self.incoming, self.is_same)
            if run >= (CONVINCING_RUN if start else CONVINCING_RUN - 1):
                return _End(start + run - 1, run - 1)
        return None

    def _is_suffix(self, count: int) -> bool:
        return all(
            self.is_same(self.stored[-back], self.incoming[count - back]) for back in range(1, count + 1)
        )

    def _is_convincing(self, end: int) -> bool:
        place = len(self.stored) - 1
        if end + 1 < CONVINCING_RUN or not self.is_same(self.stored[place], self.incoming[end]):
            return False
        for message in reversed(self.incoming[end + 1 - CONVINCING_RUN : end]):
            earlier = reversed(range(max(place - LOOKBACK, 0), place))
            place = next((at for at in earlier if self.is_same(self.stored[at], message)), -1)
        return place >= 0


def _common_run(stored: Sequence[Message], incoming: Sequence[Message], is_same: IsSame) -> int:
    pairs = enumerate(zip(stored, incoming, strict=False))
    return next((at for at, pair in pairs if not is_same(*pair)), min(len(stored), len(incoming)))


def _is_not_system(message: Message) -> bool:
    return message.role != "system"


def _is_spoken(message: Message) -> bool:
    return message.role in ("user", "assistant") and bool(message.content)
