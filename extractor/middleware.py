"""One line that gives a `create_agent` agent memory: it recalls, and it records."""

import asyncio
import atexit
import logging
import threading
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import AnyMessage, SystemMessage
from langgraph.channels import UntrackedValue
from langgraph.runtime import Runtime

from extractor.arguments import to_period
from extractor.errors import ExtractorError
from extractor.jobs.worker import Worker
from extractor.manager import EpisodeManager
from extractor.recall.render import Format, checked
from extractor.recall.result import MAX_TOKENS
from extractor.recent import Recent
from extractor.records import DEFAULT_SCOPE
from extractor.threads import DaemonPool

# A turn that is still running has not gone quiet, however short `after` is.
MID_TURN_WAIT = timedelta(minutes=10)
REMEMBERED = 1000

log = logging.getLogger(__name__)


class _State(AgentState[Any]):
    episode_conversation: NotRequired[Annotated[str, UntrackedValue, PrivateStateAttr]]


class EpisodeMiddleware(AgentMiddleware[_State, Any]):
    """If memory fails or takes longer than `timeout` seconds, it logs and the agent goes on.

    Args:
        scope: A value, or a function of the runtime.
        user: Likewise.
        format: `text` or `xml`. A small model sometimes copies the markup of `xml` into its answer.
        after: How long a conversation must be quiet before it is extracted.
        worker: Extract in this process. With False, run `episodes worker` elsewhere.
    """

    state_schema = _State

    def __init__(
        self,
        memory: EpisodeManager,
        *,
        scope: str | Callable[[Runtime[Any]], str] = DEFAULT_SCOPE,
        user: str | Callable[[Runtime[Any]], str | None] | None = None,
        k: int = 2,
        max_tokens: int = MAX_TOKENS,
        format: Format = "text",
        after: timedelta | float = timedelta(minutes=10),
        worker: bool = True,
        timeout: float = 5.0,
    ) -> None:
        super().__init__()
        self._memory, self._scope, self._user = memory, scope, user
        self._k, self._max_tokens, self._timeout = k, max_tokens, timeout
        self._format = checked(format)
        self._after = to_period(after, "after") or timedelta()
        self._wants_worker = worker
        self._worker: Worker | None = None
        # One writer keeps a conversation's turns in order.
        self._readers, self._writer = DaemonPool(8), DaemonPool(1)
        self._backlog = threading.Semaphore(REMEMBERED)
        self._prompts: Recent[tuple[object, str] | None] = Recent(REMEMBERED)
        self._continued: Recent[str] = Recent(REMEMBERED)

    def before_agent(self, state: _State, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Recorded first, since summarisation may drop the input before the first model call."""
        if not (owner := self._owner(runtime)):
            return None
        # Without a thread id, a history that holds one of our replies continues that conversation.
        earlier = (self._continued.get((*owner, m.id)) for m in reversed(state["messages"]) if m.type == "ai")
        conversation = _thread(runtime) or next(filter(None, earlier), None) or f"run-{uuid.uuid4().hex}"
        self._prompts.put((*owner, conversation), None)
        self._record(state["messages"], conversation, owner, max(self._after, MID_TURN_WAIT))
        return {"episode_conversation": conversation}

    async def abefore_agent(self, state: _State, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return self.before_agent(state, runtime)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(self._with_memory(request))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await handler(await asyncio.to_thread(self._with_memory, request))

    def after_agent(self, state: _State, runtime: Runtime[Any]) -> None:
        conversation, owner = _thread(runtime) or state.get("episode_conversation"), self._owner(runtime)
        if not conversation or not owner:
            return
        if not _thread(runtime) and state["messages"]:
            self._continued.put((*owner, state["messages"][-1].id), conversation)
        recording = self._record(state["messages"], conversation, owner, self._after)
        if recording and wait([recording], self._timeout).not_done:
            log.warning("Recording conversation %s is slow; it goes on in the background.", conversation)

    async def aafter_agent(self, state: _State, runtime: Runtime[Any]) -> None:
        await asyncio.to_thread(self.after_agent, state, runtime)

    def close(self) -> None:
        """Stop the worker that it started. This also happens when the program exits."""
        wait([self._writer.submit(lambda: None)], self._timeout)
        worker, self._worker = self._worker, None
        atexit.unregister(self.close)
        if worker:
            _logged("The worker", worker.stop)

    def _with_memory(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        conversation = _thread(request.runtime) or str(request.state.get("episode_conversation", ""))
        if not conversation or not (owner := self._owner(request.runtime)):
            return request
        messages = request.state["messages"]
        # `after_agent` does not run after an error or an interrupt.
        self._record(messages, conversation, owner, max(self._after, MID_TURN_WAIT))
        if not (block := self._prompt(messages, conversation, owner)):
            return request
        own = request.system_message or SystemMessage("")
        if isinstance(own.content, str):
            content: Any = f"{own.content}\n\n{block}" if own.content else block
        else:
            content = [*own.content, {"type": "text", "text": block}]
        return request.override(system_message=own.model_copy(update={"content": content}))

    def _prompt(
        self, messages: Sequence[AnyMessage], conversation: str, owner: tuple[str, str | None]
    ) -> str:
        """Once for each user turn. A failure is remembered too, so that it delays the turn only once."""
        typed = (
            m.id for m in reversed(messages) if m.type == "human" and "lc_source" not in m.additional_kwargs
        )
        key, turn = (*owner, conversation), next(typed, None)
        if (known := self._prompts.get(key)) and turn in (None, known[0]):
            return known[1]

        def recall() -> str:
            found = self._memory.recall(
                messages, scope=owner[0], user=owner[1], k=self._k, conversation_id=conversation
            )
            return found.as_prompt(max_tokens=self._max_tokens, format=self._format)

        recalling = self._readers.submit(lambda: _logged("Recall", recall))
        if is_late := bool(wait([recalling], self._timeout).not_done):
            recalling.cancel()
            log.warning("Recall took over %g s, so this turn goes on without memory.", self._timeout)
        block = "" if is_late else recalling.result() or ""
        self._prompts.put(key, (turn, block))
        return block

    def _record(
        self,
        messages: Sequence[AnyMessage],
        conversation: str,
        owner: tuple[str, str | None],
        after: timedelta,
    ) -> "Future[None] | None":
        snapshot = list(messages)

        def submit() -> None:
            self._memory.submit(
                snapshot,
                conversation_id=conversation,
                scope=owner[0],
                user=owner[1],
                after=after,
                append=True,
            )

        def write() -> None:
            _logged(f"Recording conversation {conversation}", submit)
            self._backlog.release()
            if self._wants_worker:
                # Started at the first turn, not at import, when a web server may still fork.
                self._wants_worker = False
                atexit.register(self.close)
                self._worker = _logged("Starting the worker", self._memory.worker().start)

        if not self._backlog.acquire(blocking=False):
            log.error(
                "Memory is %d writes behind, so a turn of conversation %s was not recorded.",
                REMEMBERED,
                conversation,
            )
            return None
        return self._writer.submit(write)

    def _owner(self, runtime: Runtime[Any]) -> tuple[str, str | None] | None:
        def resolve() -> tuple[str, str | None]:
            scope, user = (
                given(runtime) if callable(given) else given for given in (self._scope, self._user)
            )
            if not scope:
                # Falling back to the default scope would mix tenants.
                raise ExtractorError("The scope function returned nothing.")
            return str(scope), None if user is None else str(user)

        owner: tuple[str, str | None] | None = _logged("Finding the scope and user", resolve)
        return owner


def _thread(runtime: Runtime[Any]) -> str | None:
    thread = runtime.execution_info and runtime.execution_info.thread_id
    return str(thread) if thread else None


def _logged(what: str, action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception as error:  # noqa: BLE001 - memory never takes the agent down
        # Only our own messages are known to hold no transcript text.
        cause = error if isinstance(error, ExtractorError) else type(error).__name__
        log.error("%s failed, and the agent goes on: %s", what, cause)
        return None
