"""Reconcile the messages that a client sends with those that are stored: for `append` and for agents alike.

A client may send only its latest turn, its whole history, or a window of the last few turns; with ids,
without, or with fresh ones each time; with or without the tool calls, and with their results cleared.
Ids decide where they can, and the words elsewhere. In doubt, a message is new.
"""

import bisect
import functools
from collections import Counter, defaultdict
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
    calls = _call_ids(stored)
    new = []
    twins = {}
    cursor = len(stored)
    for at in reversed(range(len(incoming))):
        message = incoming[at]
        place = by_id.get(at)
        if place is None and (at < boundary or message.role == "system"):
            place = search.find(message, cursor)
        # An old call or result that has no twin was cleared by the client, unless its id is new too.
        is_cleared = message.role != "system" and not _is_spoken(message) and _call_ids([message]) <= calls
        if place is not None:
            twins[at] = cursor = place
        elif at >= boundary or not is_cleared:
            new.append(at)
    return Alignment(stored, incoming, new[::-1], dict(reversed(twins.items())))


def own_start(messages: Sequence[Message], is_shared: bool, others_ids: Collection[str]) -> int:
    """Where the turn begins that the user has just started. `others_ids` are of other users' messages."""
    turns = _places(messages, _is_question)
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
    def _by_key(self) -> dict[object, list[int]]:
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
            places = self._by_key.get(key, [])
            end = bisect.bisect_left(places, cursor)
            near = places[max(end - LONG_RUN, 0) : end][::-1] + places[end : end + LOOKBACK]
            for place in dict.fromkeys(near + places[:LOOKBACK]):
                if self._is_same.has_same_words(self._stored[place], message):
                    return place
        return None


def _search_keys(message: Message) -> list[object]:
    """Groups that hold a message's twin, the narrowest first. Redaction changes its text, never its kind."""
    calls: list[object] = [(message.role, name) for name in sorted(_call_ids([message]))]
    return [*calls, (message.role, "says", message.content), (message.role, bool(message.content))]


def _count_resent(stored: Sequence[Message], incoming: Sequence[Message], is_same: MessageMatcher) -> int:
    """How many of the first incoming messages are history. The plainest explanation wins."""
    # A client may have cleared its results, or dropped its calls too.
    kinds = (lambda m: m.role != "system", lambda m: m.role in ("user", "assistant"), _is_spoken)
    views = [
        _Overlap(stored, incoming, is_same, _places(stored, kind), _places(incoming, kind)) for kind in kinds
    ]
    for runs in (_Overlap.runs_to_the_end, _Overlap.runs_with_gaps, _Overlap.runs_that_branch):
        if count := max((view.length(runs(view)) for view in views if view.old and view.sent), default=0):
            return count
    return 0


@dataclass(frozen=True)
class _Overlap:
    """The start of the incoming messages that repeats stored ones, comparing only some kinds of message.

    Each `runs_*` yields where such a run can end, the likeliest first, as places in `old` and `sent`.
    """

    stored: Sequence[Message]
    incoming: Sequence[Message]
    is_same: MessageMatcher
    old: list[int]
    """The places of the stored messages that are compared."""
    sent: list[int]

    def runs_to_the_end(self) -> Iterator[tuple[int, int]]:
        """A whole history, or else the longest window of it."""
        last = len(self.old) - 1
        for at in reversed(range(min(len(self.sent), len(self.old)))):
            if all(self._match(last - back, at - back) for back in range(min(at + 1, LONG_RUN))):
                yield last, at

    def runs_with_gaps(self) -> Iterator[tuple[int, int]]:
        """The client has left out or summarised some messages, but has the last few in their order."""
        last = len(self.old) - 1
        for at in reversed(range(CONVINCING_RUN - 1, len(self.sent))):
            # To find that nothing is new takes more: a new turn may well end as the last one did.
            is_everything = at == len(self.sent) - 1
            if not self._match(last, at) or (is_everything and len(_places(self.incoming, _is_question)) < 2):
                continue
            place = last
            for sent in range(at - 1, at - CONVINCING_RUN, -1):
                earlier = reversed(range(max(place - (1 if is_everything else LOOKBACK), 0), place))
                place = next((old for old in earlier if self._match(old, sent)), -1)
            if place >= 0:
                yield last, at

    def runs_that_branch(self) -> Iterator[tuple[int, int]]:
        """The client has changed a late turn, or sends an old request again.

        A new turn may well begin as an old one did, so a run must be long, reach a turn or name a result.
        """
        results = Counter(message.tool_call_id for message in self.stored if message.tool_call_id)
        for start in range(len(self.old)):
            most = min(len(self.old) - start, len(self.sent))
            run = next((n for n in range(most) if not self._match(start + n, n)), most)
            # From the first stored message on, it is enough that a further turn follows.
            later = [self.incoming[at] for at in self.sent[1 : run if start else run + 1]]
            is_named = any(results[message.tool_call_id or ""] == 1 for message in later[: run - 1])
            is_telling = run >= LONG_RUN or is_named or any(map(_is_question, later))
            if is_telling and run >= (CONVINCING_RUN if start else CONVINCING_RUN - 1):
                yield start + run - 1, run - 1
                return

    def length(self, runs: Iterator[tuple[int, int]]) -> int:
        """How many incoming messages the first run covers that is history, and no mere repeat."""
        questions = _places(self.incoming, _is_question)
        with_cleared_results = 0
        for old, sent in runs:
            stored_end, end = self._run_on(self.old[old] + 1, self.sent[sent] + 1)
            is_convincing = sent + 1 >= CONVINCING_RUN or (
                old == sent == len(self.old) - 1 and end == stored_end
            )
            is_everything = end == len(self.incoming)
            was, now = _last_turn(self.stored, stored_end), _last_turn(self.incoming, end)
            has_new_call = bool(_call_ids(was)) and not _call_ids(now[-len(was) :]) <= _call_ids(was)
            has_new_result = self._has_new_result(was, now)
            has_new_id = ids_differ(was[-1].id, now[-1].id)
            turns = bisect.bisect_left(questions, end)
            if turns < len(questions):
                # A further turn follows, and some clients give their history fresh ids each time. They
                # keep the ids of calls, though, and mostly send more than the last turn.
                is_lone = turns <= 1 and (
                    has_new_call if _call_ids(was) else has_new_id and stored_end > len(was)
                )
                is_another = is_lone or (has_new_call and has_new_result)
            else:
                is_another = has_new_call or (turns <= 1 and has_new_id)
            if is_another or (is_everything and not is_convincing):
                continue
            if not (is_everything and has_new_result):
                return end
            if turns > 1 or end >= LONG_RUN:
                with_cleared_results = end
        return with_cleared_results

    def _match(self, old: int, sent: int) -> bool:
        return self.is_same(self.stored[self.old[old]], self.incoming[self.sent[sent]])

    def _run_on(self, stored_end: int, end: int) -> tuple[int, int]:
        """Past the messages that follow alike on both sides. A result may have been cleared."""
        while stored_end < len(self.stored) and end < len(self.incoming):
            old, raw = self.stored[stored_end], self.incoming[end]
            is_result = old.role == raw.role == "tool" and not ids_differ(old.tool_call_id, raw.tool_call_id)
            if not (is_result or self.is_same(old, raw)):
                break
            stored_end, end = stored_end + 1, end + 1
        return stored_end, end

    def _has_new_result(self, was: Sequence[Message], now: Sequence[Message]) -> bool:
        old, sent = ([message for message in turn if message.role == "tool"] for turn in (was, now))
        return bool(old) and not all(any(self.is_same.has_same_words(a, b) for a in old) for b in sent)


def _places(messages: Sequence[Message], is_wanted: Callable[[Message], bool]) -> list[int]:
    return [at for at, message in enumerate(messages) if is_wanted(message)]


def _last_turn(messages: Sequence[Message], end: int) -> Sequence[Message]:
    latest = messages[max(end - LONG_RUN, 0) : end]
    return latest[max(_places(latest, _is_question), default=0) :]


def _call_ids(messages: Sequence[Message]) -> set[str]:
    return {name for m in messages for name in (m.tool_call_id, *(call.id for call in m.tool_calls)) if name}


def _is_question(message: Message) -> bool:
    return message.role == "user"


def _is_spoken(message: Message) -> bool:
    return message.role in ("user", "assistant") and bool(message.content)
