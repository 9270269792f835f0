"""One line that gives a `create_agent` agent memory: it recalls, and it records."""

import inspect
import uuid
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langgraph.channels import UntrackedValue
from langgraph.runtime import Runtime

from extractor.agents.background import logged
from extractor.agents.hosting import warn_if_ephemeral
from extractor.agents.langchain_prompts import DeliveryCheck, with_guidance
from extractor.agents.langchain_runs import (
    as_executed,
    delegation_of,
    has_edited_first_message,
    is_first_turn,
    thread_of,
)
from extractor.agents.tracker import REMEMBERED, ConversationTracker, Whose
from extractor.errors import SetupError
from extractor.manager import EpisodeManager
from extractor.recall.render import Format
from extractor.recall.result import MAX_TOKENS
from extractor.recent import Recent
from extractor.records import DEFAULT_SCOPE


class _State(AgentState[Any]):
    episode_run: NotRequired[Annotated[str, UntrackedValue, PrivateStateAttr]]
    episode_starts_over: NotRequired[Annotated[bool, UntrackedValue, PrivateStateAttr]]


class EpisodeMiddleware(AgentMiddleware[_State, Any]):
    """Gives a `create_agent` agent memory: it recalls before each model call, and records each turn.

    If memory fails or takes longer than `timeout` seconds, it logs and the agent goes on.

    Args:
        scope: A value, or a function of the runtime.
        user: A value, or a function of the runtime.
        format: `text` or `xml`. A small model sometimes copies the markup of `xml` into its answer.
        after: How long a conversation must be quiet before it is extracted.
        worker: Extract in this process. With False, run `episodes worker` elsewhere.
        use_runtime_store: Publish episodes to the store that the graph is given, as by a deployment.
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
        use_runtime_store: bool = False,
    ) -> None:
        super().__init__()
        self._memory = memory
        self._scope = scope
        self._user = user
        self._uses_runtime_store = use_runtime_store
        self._tracker = ConversationTracker(
            memory, k=k, max_tokens=max_tokens, format=format, after=after, worker=worker, timeout=timeout
        )
        self._delivery = DeliveryCheck()
        self._runs: Recent[Whose] = Recent(REMEMBERED)
        """The conversation of each run that has reached the model."""
        self._replies: Recent[str] = Recent(REMEMBERED)
        """Without a thread id, a history that holds one of these replies continues its conversation."""

    def before_agent(self, state: _State, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Nothing is recorded yet, since a guard may still redact or block the input."""
        return {
            "episode_run": f"run-{uuid.uuid4().hex}",
            "episode_starts_over": has_edited_first_message(state["messages"], runtime),
        }

    async def abefore_agent(self, state: _State, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return self.before_agent(state, runtime)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        if not (whose := self._whose(request.state, request.runtime)):
            return handler(request)
        messages = as_executed(request.state)
        guidance = self._tracker.before_model(messages, start_over=_starts_over(request.state), **whose)
        with self._delivery.of(guidance):
            return handler(with_guidance(request, guidance))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        if not (whose := self._whose(request.state, request.runtime)):
            return await handler(request)
        messages = as_executed(request.state)
        starts_over = _starts_over(request.state)
        guidance = await self._tracker.abefore_model(messages, start_over=starts_over, **whose)
        with self._delivery.of(guidance):
            return await handler(with_guidance(request, guidance))

    def after_agent(self, state: _State, runtime: Runtime[Any]) -> None:
        if whose := self._finished(state, runtime):
            self._tracker.after_turn(as_executed(state), **whose)

    async def aafter_agent(self, state: _State, runtime: Runtime[Any]) -> None:
        if whose := self._finished(state, runtime):
            await self._tracker.aafter_turn(as_executed(state), **whose)

    def close(self) -> None:
        """Finish writing, and stop its threads and its worker. This also happens when the program exits."""
        self._tracker.close()

    def _finished(self, state: _State, runtime: Runtime[Any]) -> Whose | None:
        """The conversation of a finished run. None if a guard ended it before the model saw its input."""
        run = state.get("episode_run")  # A run that was resumed after an interrupt has none.
        whose = self._runs.get(run) if run else self._whose(state, runtime)
        if whose and state["messages"] and not thread_of(runtime):
            reply = (whose["scope"], whose["user"], state["messages"][-1].id)
            self._replies.put(reply, whose["conversation_id"])
        return whose

    def _whose(self, state: Mapping[str, Any], runtime: Runtime[Any]) -> Whose | None:
        run = state.get("episode_run")
        if run and (known := self._runs.get(run)):
            return known
        with logged("Setting up memory for this turn"):
            self._connect(runtime)
            whose = self._identify(state, runtime)
            return self._runs.put(run, whose) if run and whose else whose
        return None

    def _identify(self, state: Mapping[str, Any], runtime: Runtime[Any]) -> Whose | None:
        scope = _resolved("scope", self._scope, runtime)
        user = _resolved("user", self._user, runtime)
        if not scope:
            # Falling back to the default scope would mix tenants.
            raise SetupError("The scope= function returned nothing. Return the tenant's name on every run.")
        thread = thread_of(runtime)
        if delegation := delegation_of(runtime):
            parent = thread or state.get("episode_run") or delegation
            return Whose(conversation_id=delegation, scope=scope, user=user, delegated_by=parent)
        earlier = (
            self._replies.get((scope, user, m.id)) for m in reversed(state["messages"]) if m.type == "ai"
        )
        conversation_id = thread or next(filter(None, earlier), None) or state.get("episode_run")
        return Whose(conversation_id=conversation_id, scope=scope, user=user) if conversation_id else None

    def _connect(self, runtime: Runtime[Any]) -> None:
        if getattr(runtime, "server_info", None):
            warn_if_ephemeral(self._memory.components.catalog.location, is_served=True)
        if not self._uses_runtime_store:
            return
        if runtime.store is None:
            raise SetupError(
                "use_runtime_store is on, but the graph has no store. Pass store= to create_agent."
            )
        self._memory.components.catalog.store.hand_over(runtime.store)


def _starts_over(state: Mapping[str, Any]) -> bool:
    return bool(state.get("episode_starts_over")) and is_first_turn(state["messages"])


def _resolved(name: str, given: object, runtime: Runtime[Any]) -> str | None:
    if inspect.iscoroutinefunction(given):
        raise SetupError(f"The {name}= function is async. Make it a plain function of the runtime.")
    try:
        value = given(runtime) if callable(given) else given
    except Exception as error:
        # The error comes from the user's code. Its message may hold anything, so only its type is told.
        remedy = (
            "runtime.context is None: pass context= to every invoke, also when resuming after an interrupt"
            if runtime.context is None
            else f"It is called with the runtime, whose context is a {type(runtime.context).__name__}: "
            "check that it reads a field that every run's context has"
        )
        raise SetupError(
            f"The {name}= function raised {type(error).__name__}, so this run has no memory. {remedy}."
        ) from error
    return None if value is None else str(value)
