"""Reconcile the messages that a client sends with those that are stored: for `append` and for agents alike.

A client may send only its latest turn, its whole history, or a window of the last few turns; with ids,
without, or with fresh ones each time; with or without the tool calls, and with their results cleared.
Ids decide where they can, and the words elsewhere. In doubt, a message is new.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from extractor.pipeline.accept.likeness import MessageMatcher, ids_differ
from extractor.records import Message

CONVINCING_RUN = 3
"""People repeat a turn or an exchange. This many messages in a row are a history that was sent again."""
LONG_RUN = 16
"""Nobody repeats this many by chance, so no comparison looks further. That keeps the work linear."""
LOOKBACK = 8
"""How many stored messages a history may lack at one place, as after an answer was regenerated."""


@dataclass(frozen=True)
class Alignment:
    """How incoming messages relate to stored ones, by their places."""

    stored: Sequence[Message]
    incoming: Sequence[Message]
    new: list[int]
    twins: dict[int, int]
    """For each incoming message that is stored already, where it is. In the order of the incoming ones."""

    def pairs(self) -> Iterator[tuple[Message, Message]]:
        """Stored messages, each with the incoming one that says it again."""
        return ((self.stored[place], self.incoming[at]) for at, place in self.twins.items())

    def new_messages(self, own_from: int = 0) -> list[Message]:
        """Turns before `own_from` that were never stored may be another user's, and are left out."""
        new = set(self.new)
        own = []
        is_own_turn = False
        for at, message in enumerate(self.incoming):
            if at >= own_from or (at in self.twins and message.role != "system"):
                is_own_turn = True
            elif message.role == "user":
                is_own_turn = False
            if is_own_turn and at in new:
                own.append(message)
        return own

    def still_standing(self, is_same: MessageMatcher, redact: Callable[[Message], Message]) -> list[Message]:
        """The stored messages that a live history has not replaced, each as it now reads.

        Only message ids can show an edit or a regeneration.
        """
        named = {
            place: self.incoming[at]
            for at, place in self.twins.items()
            if (old := self.stored[place]).id and old.id == self.incoming[at].id and old.role != "system"
        }
        standing = list(self.stored[: self._end_of_branch()] if named else self.stored)
        for place, raw in named.items():
            old = self.stored[place]
            # Calls and results stay as they were first seen: a history only ever shortens or clears those.
            if place < len(standing) and old.role != "tool" and not old.tool_calls and not is_same(old, raw):
                standing[place] = redact(raw)
        return standing

    def _end_of_branch(self) -> int:
        """An edit or a regeneration leaves the stored messages after the last one that the history shares."""
        sent = next(at for at in reversed(self.twins) if self.incoming[at].role != "system")
        end = self.twins[sent] + 1
        left = [message.role for message in self.stored[end:] if message.role != "system"]
        instead = [message.role for message in self.incoming[sent + 1 :] if message.role != "system"]
        is_asked_again = not instead and self.incoming[sent].role != "assistant"
        # Anything else is a history that was trimmed to its first message and its latest ones.
        is_replaced = instead[-1:] == ["user"] and instead[:1] == left[:1]
        return end if left and (is_asked_again or is_replaced) else len(self.stored)


def align(
    stored: Sequence[Message], incoming: Sequence[Message], is_same: MessageMatcher, *, is_live: bool = False
) -> Alignment:
    """An agent's own history (`is_live`) may reword a message under its id. Elsewhere that is a new one."""
    by_id = _twins_by_id(stored, incoming, is_same, is_live)
    start = max(by_id, default=-1) + 1
    stored_start = max(by_id.values(), default=-1) + 1
    boundary = start + _count_resent(stored[stored_start:], incoming[start:], is_same)

    search = _TwinSearch(stored, is_same)
    new = []
    twins = {}
    cursor = len(stored)
    for at in reversed(range(len(incoming))):
        message = incoming[at]
        place = by_id.get(at)
        if place is None and (at < boundary or message.role == "system"):
            place = search.find(message, cursor)
        if place is not None:
            twins[at] = cursor = place
        elif at >= boundary or not search.is_shortened(message):
            new.append(at)
    return Alignment(stored, incoming, new[::-1], dict(reversed(twins.items())))


def own_start(messages: Sequence[Message], is_shared: bool, others_ids: Collection[str]) -> int:
    """Where the turn begins that the user has just started. `others_ids` are of other users' messages."""
    turns = [at for at, message in enumerate(messages) if message.role == "user"]
    if not turns:
        # A summary may hold what others said.
        return next((at for at, m in enumerate(messages) if m.role != "system"), len(messages))
    start = turns.pop()
    if messages[start].id in others_ids:
        return len(messages)
    while not is_shared and turns and turns[-1] == start - 1:
        start = turns.pop()
    return start


def _twins_by_id(
    stored: Sequence[Message], incoming: Sequence[Message], is_same: MessageMatcher, is_live: bool
) -> dict[int, int]:
    places = defaultdict(list)
    for place, message in enumerate(stored):
        if message.id:
            places[message.id].append(place)

    def is_twin(old: Message, raw: Message) -> bool:
        if old.role != raw.role:
            return old.role == "system"  # A notice in place of an answer is stored as one.
        if is_live or is_same.custom or raw.role == "system":
            return True
        # Some clients number the messages of each request from one.
        return is_same(old, raw) or bool(_call_ids([old]) & _call_ids([raw]))

    twins = {}
    for at, message in enumerate(incoming):
        latest_first = places.get(message.id or "", [])[: -LONG_RUN - 1 : -1]
        if (place := next((p for p in latest_first if is_twin(stored[p], message)), -1)) >= 0:
            twins[at] = place
    return twins


class _TwinSearch:
    """Finds the stored form of a message that is known to be history."""

    def __init__(self, stored: Sequence[Message], is_same: MessageMatcher) -> None:
        self._stored = stored
        self._is_same = is_same

    @functools.cached_property
    def _call_ids(self) -> set[str]:
        return _call_ids(self._stored)

    @functools.cached_property
    def _places(self) -> dict[object, list[int]]:
        places = defaultdict(list)
        for place, message in enumerate(self._stored):
            for key in _search_keys(message):
                places[key].append(place)
        return places

    def find(self, message: Message, cursor: int) -> int | None:
        """Nearest first: a twin is nearly always just before the last one found, or else at the start."""
        if cursor and self._is_same(self._stored[cursor - 1], message):
            return cursor - 1
        for key in _search_keys(message):
            places = self._places.get(key, [])
            end = bisect.bisect_left(places, cursor)
            near = places[max(end - LONG_RUN, 0) : end][::-1] + places[end : end + LOOKBACK]
            for place in dict.fromkeys(near + places[:LOOKBACK]):
                if self._is_same.has_same_words(self._stored[place], message):
                    return place
        return None

    def is_shortened(self, message: Message) -> bool:
        """An old call or result that looks new has been cleared by the client, unless its id is new too."""
        return message.role != "system" and not _is_spoken(message) and _call_ids([message]) <= self._call_ids


def _search_keys(message: Message) -> list[object]:
    """Groups that hold a message's twin, the narrowest first. Redaction changes its text, never its kind."""
    calls: list[object] = [(message.role, name) for name in sorted(_call_ids([message]))]
    return [*calls, (message.role, "says", message.content), (message.role, bool(message.content))]


def _count_resent(stored: Sequence[Message], incoming: Sequence[Message], is_same: MessageMatcher) -> int:
    """How many of the first incoming messages are history."""
    # A client may have cleared its results, or dropped its calls too.
    views = (_is_not_system, _is_said_or_called, _is_spoken)
    return max(_Overlap(stored, incoming, is_same, is_compared).length() for is_compared in views)


class _Overlap:
    """The start of the incoming messages that repeats stored ones, comparing only some kinds of message."""

    def __init__(
        self,
        stored: Sequence[Message],
        incoming: Sequence[Message],
        is_same: MessageMatcher,
        is_compared: Callable[[Message], bool],
    ) -> None:
        self._stored = stored
        self._incoming = incoming
        self._is_same = is_same
        self._old = [at for at, message in enumerate(stored) if is_compared(message)]
        self._sent = [at for at, message in enumerate(incoming) if is_compared(message)]
        self._questions = [at for at, message in enumerate(incoming) if message.role == "user"]

    def length(self) -> int:
        if not self._old or not self._sent:
            return 0
        with_cleared_results = 0
        for old, sent in self._ends():
            stored_end, end = self._run_on(self._old[old] + 1, self._sent[sent] + 1)
            is_convincing = sent + 1 >= CONVINCING_RUN or old == sent == len(self._old) - 1
            is_everything = end == len(self._incoming)
            if is_everything and not is_convincing:
                continue
            was, now = _last_turn(self._stored, stored_end), _last_turn(self._incoming, end)
            has_new_call = bool(_call_ids(was)) and not _call_ids(now[-len(was) :]) <= _call_ids(was)
            has_new_result = self._has_new_result(was, now)
            questions = bisect.bisect_left(self._questions, end)
            is_long = questions > 1 or end >= LONG_RUN
            # The overlap's last turn may only have the same words as the stored one, and be another.
            if questions < len(self._questions):
                # A further turn follows, and some clients give their history fresh ids each time.
                is_another = has_new_call and has_new_result
            else:
                is_another = has_new_call or (not is_long and ids_differ(was[-1].id, now[-1].id))
            if is_another:
                continue
            if not (is_everything and has_new_result):
                return end
            if is_long:
                with_cleared_results = end
        return with_cleared_results

    def _ends(self) -> Iterator[tuple[int, int]]:
        """Where a run of the compared messages can end, on each side. The likeliest comes first."""
        last = len(self._old) - 1
        # A whole history is the likeliest; after it, the longest overlap.
        ends = sorted(range(len(self._sent)), key=lambda at: (at != last, -at))
        for at in ends:
            if at <= last and all(
                self._match(last - back, at - back) for back in range(min(at + 1, LONG_RUN))
            ):
                yield last, at
        yield from ((last, at) for at in ends if self._match(last, at) and self._has_convincing_run(at))
        # The client has changed a late turn, or sends an old request again.
        for start in range(len(self._old)):
            most = min(len(self._old) - start, len(self._sent))
            run = next((n for n in range(most) if not self._match(start + n, n)), most)
            if run >= (CONVINCING_RUN if start else CONVINCING_RUN - 1):
                yield start + run - 1, run - 1
                return

    def _match(self, old: int, sent: int) -> bool:
        return self._is_same(self._stored[self._old[old]], self._incoming[self._sent[sent]])

    def _has_convincing_run(self, end: int) -> bool:
        """Whether the messages before this one were stored shortly before the last, in the same order."""
        place = len(self._old) - 1 if end + 1 >= CONVINCING_RUN else -1
        for sent in range(end - 1, end - CONVINCING_RUN, -1):
            earlier = reversed(range(max(place - LOOKBACK, 0), place))
            place = next((old for old in earlier if self._match(old, sent)), -1)
        return place >= 0

    def _run_on(self, stored_end: int, end: int) -> tuple[int, int]:
        """Past the messages that follow alike on both sides. A result may have been cleared."""
        while stored_end < len(self._stored) and end < len(self._incoming):
            old, raw = self._stored[stored_end], self._incoming[end]
            is_result = old.role == raw.role == "tool" and not ids_differ(old.tool_call_id, raw.tool_call_id)
            if not (is_result or self._is_same(old, raw)):
                break
            stored_end, end = stored_end + 1, end + 1
        return stored_end, end

    def _has_new_result(self, was: Sequence[Message], now: Sequence[Message]) -> bool:
        old, sent = ([message for message in turn if message.role == "tool"] for turn in (was, now))
        return bool(old) and not all(any(self._is_same.has_same_words(a, b) for a in old) for b in sent)


def _last_turn(messages: Sequence[Message], end: int) -> Sequence[Message]:
    latest = messages[max(end - LONG_RUN, 0) : end]
    return latest[max((at for at, message in enumerate(latest) if message.role == "user"), default=0) :]


def _call_ids(messages: Sequence[Message]) -> set[str]:
    return {name for m in messages for name in (m.tool_call_id, *(call.id for call in m.tool_calls)) if name}


def _is_not_system(message: Message) -> bool:
    return message.role != "system"


def _is_said_or_called(message: Message) -> bool:
    return message.role in ("user", "assistant")


def _is_spoken(message: Message) -> bool:
    return _is_said_or_called(message) and bool(message.content)
