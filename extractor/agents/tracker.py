"""Memory for a running agent, in any framework."""

import contextvars
import functools
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Required, Self, TypedDict, Unpack

from extractor.agents.advice import Advisor
from extractor.agents.deployment import warn_if_ephemeral
from extractor.agents.faults import logged
from extractor.agents.guidance import Guidance, PromptState, shown_ids
from extractor.agents.history import History
from extractor.agents.recording import Participant, Recorder, Writers
from extractor.arguments import Messages, Where, to_filters, to_ids, to_period
from extractor.errors import InputError
from extractor.forking import ForkSafeLock
from extractor.llm.meter import estimate_tokens
from extractor.manager import EpisodeManager
from extractor.recall.recaller import check_k
from extractor.recall.render import Format, checked
from extractor.recall.result import MAX_TOKENS
from extractor.recent import Recent
from extractor.records import DEFAULT_SCOPE
from extractor.records.conversation import LiveHistory, part_id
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
    state: PromptState = field(default_factory=PromptState)
    saw_turn_begin: bool | None = None
    """Whether this process saw the user's message that began the turn. None between turns."""
    was_late: bool = False
    """Recall has timed out in this turn. It is not tried again, so a stalled db delays a turn only once."""


class ConversationTracker:
    """Gives an agent memory in two calls: `before_model` ahead of each model call, and `after_turn`.

    One tracker serves any number of conversations, threads and tasks. If memory fails or takes longer
    than `timeout` seconds, it logs and the agent goes on.

    Args:
        k: How many worked examples the first block may hold.
        max_tokens: The most that the first block may take.
        format: `text` or `xml`. A small model sometimes copies the markup of `xml` into its answer.
        after: How long a conversation must be quiet before it is extracted.
        worker: Extract in this process. With False, run `episodes worker` elsewhere.
        holdout: The share of users, or of conversations without one, that is shown nothing, so that
            `episodes impact` can compare them with the rest. They are still learnt from.
        proven_only: Only successes are examples.
        where: Recall's filters: `outcome`, `tags`, `metadata`, `since` and `until`. Each conversation is
            also stored with `metadata`, so one argument keeps a version of a policy to its own episodes.

    Raises:
        InputError: An argument is out of range, or a filter cannot be used.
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
        holdout: float = 0.0,
        proven_only: bool = False,
        **where: Unpack[Where],
    ) -> None:
        # A slip found only at the first recall would be logged, and the agent would run without memory.
        for name, count in (("k", k), ("max_tokens", max_tokens)):
            if not isinstance(count, int) or count < 0:
                raise InputError(f"{name} must be a whole number from 0 up, not {count!r}.")
        check_k(k)
        if not isinstance(holdout, int | float) or not 0 <= holdout <= 1:
            raise InputError(f"holdout must be a share from 0 to 1, such as 0.1, not {holdout!r}.")
        if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
            raise InputError(f"timeout must be a number of seconds above 0, up to a day, not {timeout!r}.")
        filters = to_filters(where, Where)
        where |= {"outcome": filters.outcomes, "tags": filters.tags}  # Each may have been an iterator.
        self._memory = memory
        self._options: dict[str, Any] = {"k": k, "proven_only": proven_only, "record": False, **where}
        self._max_tokens = max_tokens
        self._format = checked(format)
        self._metadata = filters.metadata
        self._holdout = holdout
        self._after = to_period(after, "after") or timedelta()
        self._timeout = timeout
        self._readers = DaemonPool(READERS)
        self._writers = Writers(memory, worker, timeout)
        self._live: Recent[_Conversation] = Recent(REMEMBERED)
        self._opening = ForkSafeLock()
        warn_if_ephemeral(memory.components.catalog.location)

    def before_model(
        self,
        messages: Messages,
        *,
        tools: Iterable[Any] | None = None,
        start_over: bool = False,
        **whose: Unpack[Whose],
    ) -> Guidance:
        """Record the history so far, and return what to add to the prompt.

        Args:
            messages: The whole history, in any shape that the readers know.
            tools: What the model is offered, as names, tool objects or the dicts that providers take. No
                other tool is then suggested.
            start_over: The user has edited their first message, so nothing stored still holds.
            whose: `conversation_id`, and optionally `scope`, `user` and `delegated_by`.

        Raises:
            InputError: `messages` or `tools` is no list, or the conversation's id or scope is empty.
        """
        live, history = self._conversation(whose), History(messages)
        if advising := self._begin(live, history, _names_of(tools), start_over):
            wait([advising], self._timeout)
        return self._guidance(live, history, advising)

    async def abefore_model(
        self,
        messages: Messages,
        *,
        tools: Iterable[Any] | None = None,
        start_over: bool = False,
        **whose: Unpack[Whose],
    ) -> Guidance:
        """As `before_model`. It waits on threads of its own, never on the event loop's executor."""
        live, history = self._conversation(whose), History(messages)
        if advising := self._begin(live, history, _names_of(tools), start_over):
            await wait_async(advising, self._timeout)
        return self._guidance(live, history, advising)

    def after_turn(self, messages: Messages, **whose: Unpack[Whose]) -> None:
        """Record the history with the agent's answer. It is extracted once it has been quiet for `after`.

        It takes `messages` and `whose` as `before_model` does, and raises the same.
        """
        if writing := self._finish(self._conversation(whose), History(messages)):
            wait([writing], self._timeout)

    async def aafter_turn(self, messages: Messages, **whose: Unpack[Whose]) -> None:
        """As `after_turn`."""
        if writing := self._finish(self._conversation(whose), History(messages)):
            await wait_async(writing, self._timeout)

    def close(self) -> None:
        """Finish writing, and stop its threads and its worker. This also happens when the program exits."""
        self._writers.close()
        self._readers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _conversation(self, whose: Whose) -> _Conversation:
        who = _participant(whose)
        with self._opening:
            return self._live.get(who) or self._live.put(
                who, _Conversation(Recorder(self._memory, who, self._metadata, self._holdout))
            )

    def _begin(
        self, live: _Conversation, history: History, tools: list[str] | None, starts_over: bool
    ) -> Future[PromptState] | None:
        """Start recording and recalling. Recording cannot wait for the turn's end, which may never come."""
        with logged("Reading the history"):
            live.state = PromptState() if starts_over else live.state.within(history)
            if history.awaits_answer:
                live.was_late = False
            live.saw_turn_begin = history.awaits_answer or bool(live.saw_turn_begin)
            known = LiveHistory(saw_turn_begin=live.saw_turn_begin, starts_over=starts_over)
            live.recorder.add_history(history, max(self._after, MID_TURN_WAIT), known)
            self._writers.write(live.recorder)
            if history and not live.was_late:
                advise = functools.partial(self._advise, live.recorder, live.state, history, tools)
                # In the caller's context, recall's span is a child of the caller's.
                return self._readers.submit(functools.partial(contextvars.copy_context().run, advise))
        return None

    def _advise(
        self, recorder: Recorder, state: PromptState, history: History, tools: list[str] | None
    ) -> PromptState:
        if recorder.arm().held_out:
            return state
        who = recorder.who
        own: dict[str, Any] = {"tools": tools, "conversation_id": recorder.conversation_id()}
        recall = functools.partial(self._memory.recall, scope=who.scope, user=who.user, **own | self._options)
        advisor = Advisor(self._memory, who, recall, history, tools or (), self._max_tokens, self._format)
        return advisor.after(state)

    def _guidance(
        self, live: _Conversation, history: History, advising: Future[PromptState] | None
    ) -> Guidance:
        if advising and advising.done():
            with logged("Recall"):
                live.state = state = advising.result()
                tokens = sum(estimate_tokens(passage.text) for passage in state.passages)
                if live.recorder.add_shown(shown_ids(state.sources), tokens):
                    self._writers.write(live.recorder)
        elif advising:
            advising.cancel()
            live.was_late = True
            log.warning("Recall took over %g s, so this turn goes on without memory.", self._timeout)
        return live.state.guidance(len(history))

    def _finish(self, live: _Conversation, history: History) -> Future[bool] | None:
        """Start recording the finished turn, and return that write if it is worth waiting for."""
        known = LiveHistory(saw_turn_begin=live.saw_turn_begin is not False)
        live.recorder.add_history(history, self._after, known)
        live.saw_turn_begin = None
        writing = self._writers.write(live.recorder)
        return None if live.was_late else writing


def _participant(whose: Whose) -> Participant:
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
    return Participant(conversation_id, scope, named.get("user"), parent)


def _names_of(tools: Iterable[Any] | None) -> list[str] | None:
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable | None):
        raise InputError(f"tools must be a list of tools or their names, not {type(tools).__name__}.")
    return None if tools is None else [name for tool in tools for name in _names_in(tool)]


def _names_in(tool: Any) -> list[str]:
    if isinstance(tool, str):
        return [tool]
    read: Any = tool.get if isinstance(tool, Mapping) else lambda key: getattr(tool, key, None)
    # Gemini declares several functions in one tool. OpenAI and Bedrock wrap each.
    if declared := read("function_declarations") or read("functionDeclarations"):
        return [name for one in declared for name in _names_in(one)]
    if not read("name") and (inner := read("function") or read("toolSpec")):
        return _names_in(inner)
    # A provider's built-in tool may have only a type.
    return [str(read("name") or read("__name__") or read("title") or read("type"))]
