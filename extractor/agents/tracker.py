"""Memory for a running agent, in any framework."""

import contextvars
import functools
import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Required, Self, TypedDict, Unpack

from extractor.agents.advice import Advice, Originals
from extractor.agents.guidance import Additions, Guidance, episode_ids
from extractor.agents.history import History
from extractor.agents.recording import Address, Recorder, Snapshot, Writers, logged
from extractor.arguments import Messages, Where, to_filters, to_ids, to_period
from extractor.errors import InputError
from extractor.forking import ForkSafeLock
from extractor.llm.meter import estimate_tokens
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

# Cloud Run, Lambda, ECS, Heroku, Fly, Render, Railway and Kubernetes.
_PLATFORM_VARIABLES = (
    "K_SERVICE",
    "AWS_LAMBDA_FUNCTION_NAME",
    "ECS_CONTAINER_METADATA_URI_V4",
    "DYNO",
    "FLY_APP_NAME",
    "RENDER",
    "RAILWAY_ENVIRONMENT_NAME",
    "KUBERNETES_SERVICE_HOST",
)
_CONTAINER_FILES = (Path("/.dockerenv"), Path("/run/.containerenv"))
_SILENCER = "EPISODES_DB_IS_DURABLE"

log = logging.getLogger(__name__)

_checked_dbs: set[tuple[str, bool]] = set()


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
    added: Additions = field(default_factory=Additions)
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
        if not isinstance(holdout, int | float) or not 0 <= holdout <= 1:
            raise InputError(f"holdout must be a share from 0 to 1, such as 0.1, not {holdout!r}.")
        if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
            raise InputError(f"timeout must be a number of seconds above 0, up to a day, not {timeout!r}.")
        filters = to_filters(where, Where)
        where |= {"outcome": filters.outcomes, "tags": filters.tags}  # Each may have been an iterator.
        self._memory = memory
        self._recall_options: dict[str, Any] = {"k": k, "proven_only": proven_only, "record": False, **where}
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
        self._writers.close()
        self._readers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _conversation(self, whose: Whose) -> _Conversation:
        address = _address(whose)
        with self._opening:
            return self._live.get(address) or self._live.put(
                address, _Conversation(Recorder(self._memory, address, self._metadata, self._holdout))
            )

    def _begin(
        self, live: _Conversation, history: History, tools: list[str] | None, starts_over: bool
    ) -> Future[Additions] | None:
        """Start recording and recalling. Recording cannot wait for the turn's end, which may never come."""
        with logged("Reading the history"):
            live.added = Additions() if starts_over else live.added.within(history)
            if history.awaits_answer:
                live.was_late = False
            live.saw_turn_begin = history.awaits_answer or bool(live.saw_turn_begin)
            wait_for = max(self._after, MID_TURN_WAIT)
            live.recorder.add(Snapshot(history, wait_for, live.saw_turn_begin, starts_over))
            self._writers.write(live.recorder)
            if history and not live.was_late:
                advise = functools.partial(self._advise, live.recorder, live.added, history, tools)
                # In the caller's context, recall's span is a child of the caller's.
                return self._readers.submit(functools.partial(contextvars.copy_context().run, advise))
        return None

    def _advise(
        self, recorder: Recorder, added: Additions, history: History, tools: list[str] | None
    ) -> Additions:
        if recorder.arm().held_out:
            return added
        scope, user = recorder.address.scope, recorder.address.user
        recall = functools.partial(
            self._memory.recall,
            scope=scope,
            user=user,
            conversation_id=recorder.conversation_id(),
            tools=tools,
            **self._recall_options,
        )
        originals = Originals(self._memory, scope, user)
        return Advice(recall, originals, history, self._max_tokens, self._format).after(added)

    def _guidance(
        self, live: _Conversation, history: History, advising: Future[Additions] | None
    ) -> Guidance:
        if advising and advising.done():
            with logged("Recall"):
                live.added = added = advising.result()
                tokens = sum(estimate_tokens(passage.text) for passage in added.passages)
                if live.recorder.note_shown(episode_ids(added.sources), tokens):
                    self._writers.write(live.recorder)
        elif advising:
            advising.cancel()
            live.was_late = True
            log.warning("Recall took over %g s, so this turn goes on without memory.", self._timeout)
        return live.added.guidance(len(history))

    def _finish(self, live: _Conversation, history: History) -> Future[None] | None:
        """Start recording the finished turn, and return that write if it is worth waiting for."""
        live.recorder.add(Snapshot(history, self._after, live.saw_turn_begin is not False))
        live.saw_turn_begin = None
        writing = self._writers.write(live.recorder)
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


def _names_of(tools: Iterable[Any] | None) -> list[str] | None:
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable | None):
        raise InputError(f"tools must be a list of tools or their names, not {type(tools).__name__}.")

    def name_of(tool: Any) -> str:
        if isinstance(tool, Mapping):
            # A provider's built-in tool may have only a type. Bedrock wraps its own in `toolSpec`.
            spec = tool.get("function") or tool.get("toolSpec") or tool
            return str(spec.get("name") or spec.get("title") or spec.get("type"))
        return str(getattr(tool, "name", None) or getattr(tool, "__name__", tool))

    return None if tools is None else [name_of(tool) for tool in tools]


def _note_if_slow(live: _Conversation, writing: Future[None]) -> None:
    if not writing.done():
        thread = live.recorder.address.thread
        log.warning("Recording conversation %s is slow; it goes on in the background.", thread)


def warn_if_ephemeral(location: str, *, is_served: bool = False) -> Future[None] | None:
    """Warn once of a db that a redeployment would lose. `is_served`: a LangGraph server runs the agent."""
    if "://" in location or (location, is_served) in _checked_dbs or os.environ.get(_SILENCER):
        return None
    _checked_dbs.add((location, is_served))
    # On another thread, since `langgraph dev` refuses file access from its event loop.
    with DaemonPool(1) as pool:
        return pool.submit(lambda: _warn_if_forgetful(location, is_served))


def _warn_if_forgetful(location: str, is_served: bool) -> None:
    folder = Path(location)
    if host := _forgetful_host(folder, is_served):
        _checked_dbs.add((location, True))
        log.warning(
            "The memory at %s is a local folder, which %s loses when it is replaced. Pass a "
            "postgresql:// URL or a folder on a mounted volume as db=. If this one does last, set %s=1.",
            folder,
            host,
            _SILENCER,
        )


def _forgetful_host(folder: Path, is_served: bool) -> str | None:
    is_temporary = folder.is_relative_to(tempfile.gettempdir())
    is_on_volume = not is_temporary and any(map(os.path.ismount, [folder, *folder.parents][:-1]))
    is_hosted = any(map(os.environ.get, _PLATFORM_VARIABLES))
    is_contained = any(file.exists() for file in _CONTAINER_FILES)
    if is_served and not (is_on_volume and (is_hosted or is_contained)):
        return "a LangGraph deployment"
    # Away from a hosting platform, a temporary folder is chosen on purpose, as by a test.
    if not is_on_volume and (is_hosted or (is_contained and not is_temporary)):
        return "this container"
    return None
