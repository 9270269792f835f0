"""Memory for a running agent, in any framework."""

import logging
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Required, Self, TypedDict, Unpack

from extractor.agents.advice import Advice, Budget
from extractor.agents.background import Background, logged
from extractor.agents.guidance import Guidance
from extractor.agents.history import History
from extractor.agents.hosting import warn_if_ephemeral
from extractor.agents.recording import Address, Recorder, Snapshot, Speakers
from extractor.agents.shown import Shown
from extractor.arguments import Messages, to_ids, to_period
from extractor.errors import InputError
from extractor.forking import ForkSafeLock
from extractor.manager import EpisodeManager
from extractor.recall.render import Format, checked
from extractor.recall.result import MAX_TOKENS
from extractor.recent import Recent
from extractor.records import DEFAULT_SCOPE
from extractor.records.conversation import part_id
from extractor.threads import DaemonPool, wait_async

# A turn that is still running has not gone quiet, however short `after` is.
MID_TURN_WAIT = timedelta(minutes=10)
REMEMBERED = 2000
READERS = 8

log = logging.getLogger(__name__)


class Whose(TypedDict, total=False):
    """Which conversation the messages belong to."""

    conversation_id: Required[str]
    scope: str
    user: str | None
    delegated_by: str | None
    """For a sub-agent: the conversation of the agent that gave it its task."""


@dataclass
class _Conversation:
    """What this process knows of one user's side of a conversation."""

    recorder: Recorder
    shown: Shown = field(default_factory=Shown)
    saw_turn_begin: bool | None = None
    """Whether this process saw the user's message that began the turn. None between turns."""
    was_late: bool = False
    """Recall has timed out in this turn. It is not tried again, so a stalled db delays a turn only once."""


class ConversationTracker:
    """Gives an agent memory in two calls: `before_model` ahead of each model call, and `after_turn`.

    One tracker serves any number of conversations, threads and tasks. If memory fails or takes longer
    than `timeout` seconds, it logs and the agent goes on.

    Args:
        k: How many examples the first block may hold.
        max_tokens: The most that the first block may take.
        format: `text` or `xml`. A small model sometimes copies the markup of `xml` into its answer.
        after: How long a conversation must be quiet before it is extracted.
        worker: Extract in this process. With False, run `episodes worker` elsewhere.
    """

    def __init__(
        self,
        memory: EpisodeManager,
        *,
        k: int = 2,
        max_tokens: int = MAX_TOKENS,
        format: Format = "text",
        after: timedelta | float = timedelta(minutes=10),
        worker: bool = True,
        timeout: float = 5.0,
    ) -> None:
        self._memory = memory
        self._budget = Budget(k, max_tokens, checked(format))
        self._after = to_period(after, "after") or timedelta()
        self._timeout = timeout
        self._readers = DaemonPool(READERS)
        self._background = Background(memory, worker, timeout)
        self._live: Recent[_Conversation] = Recent(REMEMBERED)
        self._speakers: Recent[Speakers] = Recent(REMEMBERED)
        self._opening = ForkSafeLock()
        warn_if_ephemeral(memory.components.catalog.location)

    def before_model(
        self, messages: Messages, *, start_over: bool = False, **whose: Unpack[Whose]
    ) -> Guidance:
        """Record the history so far, and return what to add to the prompt.

        `start_over` says that the user has edited their first message, so nothing stored still holds.
        """
        live = self._conversation(whose)
        history = History(messages)
        if advising := self._begin(live, history, start_over):
            wait([advising], self._timeout)
        return self._guidance(live, history, advising)

    async def abefore_model(
        self, messages: Messages, *, start_over: bool = False, **whose: Unpack[Whose]
    ) -> Guidance:
        """As `before_model`. It waits on threads of its own, never on the event loop's executor."""
        live = self._conversation(whose)
        history = History(messages)
        if advising := self._begin(live, history, start_over):
            await wait_async(advising, self._timeout)
        return self._guidance(live, history, advising)

    def after_turn(self, messages: Messages, **whose: Unpack[Whose]) -> None:
        """Record the history with the agent's answer. It is extracted once it has been quiet for `after`."""
        live = self._conversation(whose)
        if writing := self._finish(live, History(messages)):
            wait([writing], self._timeout)
            _note_if_slow(live, writing)

    async def aafter_turn(self, messages: Messages, **whose: Unpack[Whose]) -> None:
        """As `after_turn`."""
        live = self._conversation(whose)
        if writing := self._finish(live, History(messages)):
            await wait_async(writing, self._timeout)
            _note_if_slow(live, writing)

    def close(self) -> None:
        """Finish writing, and stop its threads and its worker. This also happens when the program exits."""
        self._background.close()
        self._readers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _conversation(self, whose: Whose) -> _Conversation:
        address = _address(whose)
        thread = (address.scope, address.conversation_id)
        with self._opening:
            speakers = self._speakers.get(thread) or self._speakers.put(thread, Speakers())
            known = self._live.get(address)
            return known or self._live.put(address, _Conversation(Recorder(self._memory, address, speakers)))

    def _begin(self, live: _Conversation, history: History, starts_over: bool) -> Future[Shown] | None:
        """Start recording and recalling. Recording cannot wait for the turn's end, which may never come."""
        with logged("Reading the history"):
            shown = Shown() if starts_over else live.shown.within(history)
            live.shown = shown
            if history.awaits_answer:
                live.was_late = False
            live.saw_turn_begin = history.awaits_answer or bool(live.saw_turn_begin)
            wait_for = max(self._after, MID_TURN_WAIT)
            live.recorder.add(Snapshot(history, wait_for, live.saw_turn_begin, starts_over))
            self._background.write(live.recorder, shown.episode_ids)
            if history and not live.was_late:
                advice = Advice(self._memory, self._budget, live.recorder.address, history)
                return self._readers.submit(lambda: advice.after(shown))
        return None

    def _guidance(self, live: _Conversation, history: History, advising: Future[Shown] | None) -> Guidance:
        if advising and advising.done():
            with logged("Recall"):
                live.shown = advising.result()
        elif advising:
            advising.cancel()
            live.was_late = True
            log.warning("Recall took over %g s, so this turn goes on without memory.", self._timeout)
        return live.shown.guidance(len(history))

    def _finish(self, live: _Conversation, history: History) -> Future[None] | None:
        """Start recording the finished turn, and return that write if it is worth waiting for."""
        live.recorder.add(Snapshot(history, self._after, live.saw_turn_begin is not False))
        live.saw_turn_begin = None
        writing = self._background.write(live.recorder, live.shown.episode_ids)
        return None if live.was_late else writing


def _address(whose: Whose) -> Address:
    if unknown := whose.keys() - Whose.__annotations__.keys():
        raise TypeError(f"Unexpected argument {min(unknown)!r}.")
    named = to_ids(**({"scope": DEFAULT_SCOPE} | whose))
    conversation_id = named.get("conversation_id")
    scope = named["scope"]
    if not conversation_id or not scope:
        # Falling back to a default would mix conversations, or tenants.
        raise InputError("A conversation_id is needed, and the scope must not be empty.")
    if parent := named.get("delegated_by"):
        conversation_id = part_id(parent, conversation_id)
    return Address(conversation_id, scope, named.get("user"), parent)


def _note_if_slow(live: _Conversation, writing: Future[None]) -> None:
    if not writing.done():
        conversation_id = live.recorder.address.conversation_id
        log.warning("Recording conversation %s is slow; it goes on in the background.", conversation_id)
