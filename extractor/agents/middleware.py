"""One line that gives a `create_agent` agent memory: it recalls, and it records."""

import inspect
import json
import logging
import re
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.context import register_configure_hook
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.runtime import Runtime

from extractor.agents.deployment import warn_if_ephemeral
from extractor.agents.faults import logged
from extractor.agents.guidance import Guidance, with_note
from extractor.agents.history import TAIL
from extractor.agents.tracker import REMEMBERED, ConversationTracker, Whose
from extractor.errors import SetupError
from extractor.manager import EpisodeManager
from extractor.recall.render import Format
from extractor.recall.result import MAX_TOKENS
from extractor.recent import Recent
from extractor.records import DEFAULT_SCOPE
from extractor.text.injected import MARKERS

# These providers cache by content block. Elsewhere blocks gain nothing, and some servers refuse them.
_CLIENTS_WITH_BLOCKS = ("anthropic", "bedrock_converse")
# `HumanInTheLoopMiddleware` leaves the model's own call in the history. It keeps the reviewer's in the state
# until the next model call, or only in a notice before the result if it interrupts call by call.
_EDITS = "hitl_edited_tool_calls"
_NOTICE = re.compile(
    r"[^\n]{1,600} Executed instead: (\S+) with arguments (\{.*\})\.(?:\n\nTool response:\n?|$)"
)

log = logging.getLogger(__name__)


class _State(AgentState[Any]):
    episode_run: NotRequired[Annotated[str, UntrackedValue, PrivateStateAttr]]
    episode_holdout: NotRequired[Annotated[float, UntrackedValue, PrivateStateAttr]]
    episode_starts_over: NotRequired[Annotated[bool, UntrackedValue, PrivateStateAttr]]


class EpisodeMiddleware(AgentMiddleware[_State, Any]):
    """Gives a `create_agent` agent memory: it recalls before each model call, and records each turn.

    If memory fails or takes longer than `timeout` seconds, it logs and the agent goes on.

    Args:
        scope: A value, or a function of the runtime.
        user: A value, or a function of the runtime.
        use_runtime_store: Publish episodes to the store that the graph is given, as by a deployment.

    The other arguments, such as `holdout` and the filters, and the errors are those of `ConversationTracker`.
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
        **options: Any,
    ) -> None:
        super().__init__()
        self._memory = memory
        self._scope = scope
        self._user = user
        self._holdout = options.get("holdout", 0.0)
        self._uses_runtime_store = use_runtime_store
        options |= {"after": after, "worker": worker, "timeout": timeout}
        self._tracker = ConversationTracker(memory, k=k, max_tokens=max_tokens, format=format, **options)
        self._has_reported_loss = False
        self._last_calls: Recent[_CallObserver] = Recent(REMEMBERED)
        """The latest model call of each conversation."""
        self._runs: Recent[Whose] = Recent(REMEMBERED)
        """The conversation of each run that has reached the model."""
        self._replies: Recent[str] = Recent(REMEMBERED)
        """Without a thread id, a history that holds one of these replies continues its conversation."""

    def before_agent(self, state: _State, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Nothing is recorded yet, since a guard may still redact or block the input."""
        return {
            "episode_run": f"run-{uuid.uuid4().hex}",
            "episode_holdout": self._holdout,
            "episode_starts_over": _has_edited_first_message(state["messages"], runtime),
        }

    async def abefore_agent(self, state: _State, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """As `before_agent`."""
        return self.before_agent(state, runtime)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        """Record the history, and call the model with what memory has for it."""
        if not (whose := self._whose(request.state, request.runtime)):
            return handler(request)
        guidance = self._recall_step(request).invoke(whose)
        with self._watching(whose, guidance):
            return handler(_with_guidance(request, guidance))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        """As `wrap_model_call`."""
        if not (whose := self._whose(request.state, request.runtime)):
            return await handler(request)
        guidance = await self._recall_step(request).ainvoke(whose)
        with self._watching(whose, guidance):
            return await handler(_with_guidance(request, guidance))

    def after_agent(self, state: _State, runtime: Runtime[Any]) -> None:
        """Record the finished turn."""
        if whose := self._finished(state, runtime):
            self._tracker.after_turn(self._as_said(state, whose), **whose)

    async def aafter_agent(self, state: _State, runtime: Runtime[Any]) -> None:
        """As `after_agent`."""
        if whose := self._finished(state, runtime):
            await self._tracker.aafter_turn(self._as_said(state, whose), **whose)

    def close(self) -> None:
        """Finish writing, and stop its threads and its worker. This also happens when the program exits."""
        self._tracker.close()

    def _recall_step(self, request: ModelRequest[Any]) -> RunnableLambda[Whose, Guidance]:
        """A runnable, so that a trace shows recall's time and result apart from the model's."""
        state = request.state
        starts_over = bool(state.get("episode_starts_over")) and _is_first_turn(state["messages"])
        messages, tracker = _as_executed(state), self._tracker

        def recall(whose: Whose) -> Guidance:
            return tracker.before_model(messages, tools=request.tools, start_over=starts_over, **whose)

        async def arecall(whose: Whose) -> Guidance:
            return await tracker.abefore_model(messages, tools=request.tools, start_over=starts_over, **whose)

        return RunnableLambda(recall, arecall, name="recall_episodes")

    @contextmanager
    def _watching(self, whose: Whose, guidance: Guidance) -> Iterator[None]:
        observer = self._last_calls.put(tuple(whose.values()), _CallObserver())
        token = _observer.set(observer)
        try:
            yield
        except Exception:
            observer.has_answer = False
            raise
        finally:
            _observer.reset(token)
        if guidance.system and observer.had_block is False and not self._has_reported_loss:
            self._has_reported_loss = True
            log.error(
                "The recalled episodes did not reach the model, because a later middleware replaced the "
                "system prompt. Put EpisodeMiddleware after it in middleware=[...], or have it extend "
                "request.system_message."
            )

    def _as_said(self, state: _State, whose: Whose) -> list[AnyMessage]:
        """The history. If the model gave no answer, the last reply is a notice of a failed or capped run."""
        messages = _as_executed(state)
        call = self._last_calls.get(tuple(whose.values()))
        last = messages[-1] if messages else None
        if call and not call.has_answer and isinstance(last, AIMessage) and not last.tool_calls:
            messages[-1] = SystemMessage(last.text, id=last.id)
        return messages

    def _finished(self, state: _State, runtime: Runtime[Any]) -> Whose | None:
        """The conversation of a finished run. None if a guard ended it before the model saw its input."""
        run = state.get("episode_run")  # A run that was resumed after an interrupt has none.
        whose = self._runs.get(run) if run else self._whose(state, runtime)
        if whose is None and run:
            log.warning("A turn was not recorded, since it never reached the model, or its setup failed.")
        if whose and state["messages"] and not _thread_of(runtime):
            reply = (whose["scope"], whose["user"], state["messages"][-1].id)
            self._replies.put(reply, whose["conversation_id"])
        return whose

    def _whose(self, state: Mapping[str, Any], runtime: Runtime[Any]) -> Whose | None:
        run = state.get("episode_run")
        if run and (known := self._runs.get(run)):
            return known
        with logged("Setting up memory for this turn"):
            catalog = self._memory.components.catalog
            if getattr(runtime, "server_info", None):
                warn_if_ephemeral(catalog.location, is_served=True)
            if self._uses_runtime_store:
                if runtime.store is None:
                    raise SetupError("use_runtime_store needs a store. Pass store= to create_agent.")
                catalog.store.hand_over(runtime.store)
            whose = self._identify(state, runtime)
            return self._runs.put(run, whose) if run and whose else whose
        return None

    def _identify(self, state: Mapping[str, Any], runtime: Runtime[Any]) -> Whose | None:
        scope = _resolved("scope", self._scope, runtime)
        user = _resolved("user", self._user, runtime)
        if not scope:
            # Falling back to the default scope would mix tenants.
            raise SetupError("The scope= function returned nothing. Return the tenant's name on every run.")
        thread = _thread_of(runtime)
        if delegation := _delegation_of(runtime):
            parent = thread or state.get("episode_run") or delegation
            return Whose(conversation_id=delegation, scope=scope, user=user, delegated_by=parent)
        earlier = (
            self._replies.get((scope, user, m.id)) for m in reversed(state["messages"]) if m.type == "ai"
        )
        conversation_id = thread or next(filter(None, earlier), None) or state.get("episode_run")
        return Whose(conversation_id=conversation_id, scope=scope, user=user) if conversation_id else None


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


def _with_guidance(request: ModelRequest[Any], guidance: Guidance) -> ModelRequest[Any]:
    if guidance.system:
        request = request.override(system_message=_system_message(request, guidance))
    if guidance.notes:
        # An earlier middleware may have trimmed the request, so a note finds its message by id.
        history = request.state["messages"]
        notes = {history[at].id: note for at, note in guidance.notes.items() if history[at].id}
        noted = [with_note(m, notes[m.id]) if m.id in notes else m for m in request.messages]
        request = request.override(messages=noted)
    return request


def _system_message(request: ModelRequest[Any], guidance: Guidance) -> SystemMessage:
    own = request.system_message or SystemMessage("")
    client = str(getattr(request.model, "_llm_type", ""))
    block = {"type": "text", "text": guidance.system}
    content: Any
    if not isinstance(own.content, str):
        content = [*own.content, block]
    elif own.content and any(name in client for name in _CLIENTS_WITH_BLOCKS):
        content = [{"type": "text", "text": own.content}, block]
    else:
        content = guidance.added_to(own.content)
    return own.model_copy(update={"content": content})


class _CallObserver(BaseCallbackHandler):
    """Sees one call as the model does, inside every middleware."""

    run_inline = True
    ignore_chain = True

    def __init__(self) -> None:
        self.had_block: bool | None = None
        """None if no model was called, as when a middleware answers from a cache."""
        self.has_answer = True
        """False if the model failed, or asked for tools."""

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **details: Any
    ) -> None:
        first = (message.text for prompt in messages for message in prompt[:2])
        has_block = any(marker in text for text in first for marker, _ in MARKERS.values())
        self.had_block = self.had_block or has_block

    def on_llm_end(self, response: LLMResult, **details: Any) -> None:
        replies = (getattr(one, "message", None) for some in response.generations for one in some)
        self.has_answer = not any(getattr(reply, "tool_calls", None) for reply in replies)

    def on_llm_error(self, error: BaseException, **details: Any) -> None:
        self.has_answer = False


_observer: ContextVar[_CallObserver | None] = ContextVar("episodes_observer", default=None)
register_configure_hook(_observer, inheritable=True)


def _thread_of(runtime: Runtime[Any]) -> str | None:
    thread = runtime.execution_info and runtime.execution_info.thread_id
    return str(thread) if thread else None


def _delegation_of(runtime: Runtime[Any]) -> str | None:
    """For an agent that a tool called, a name for that call. It has inherited the caller's thread id."""
    callers = runtime.execution_info.checkpoint_ns.split("|")[:-1] if runtime.execution_info else []
    if callers and ("lc_tool_call_id" in _metadata() or any(c.partition(":")[0] == "tools" for c in callers)):
        return "|".join(callers)
    return None


def _has_edited_first_message(messages: Sequence[AnyMessage], runtime: Runtime[Any]) -> bool:
    """Whether the run starts from a checkpoint before the thread's first turn. Ask before any trimming."""
    # An agent inside another graph may be handed only the latest message.
    is_nested = runtime.execution_info is not None and "|" in runtime.execution_info.checkpoint_ns
    return not is_nested and bool(_metadata().get("checkpoint_id")) and _is_first_turn(messages)


def _is_first_turn(messages: Sequence[AnyMessage]) -> bool:
    return all(
        message.type in ("human", "system") and "lc_source" not in message.additional_kwargs
        for message in messages
    )


def _as_executed(state: Mapping[str, Any]) -> list[AnyMessage]:
    """The history with each call as a reviewer left it."""
    messages: list[AnyMessage] = list(state["messages"])
    edits = state.get(_EDITS) or {}
    results: dict[str | None, int] = {}
    for at in reversed(range(max(len(messages) - TAIL, 0), len(messages))):
        message = messages[at]
        if isinstance(message, ToolMessage):
            results[message.tool_call_id] = at
        elif isinstance(message, AIMessage) and message.tool_calls:
            calls = []
            for call in message.tool_calls:
                edit = edits.get(call["id"])
                if (place := results.pop(call["id"], None)) and (notice := _notice(messages[place])):
                    name, arguments, result = notice
                    # A tool's own output could imitate the notice, so that alone never names another tool.
                    if edit or name == call["name"]:
                        edit = edit or {"name": name, "args": arguments}
                        messages[place] = messages[place].model_copy(update={"content": result})
                calls.append(call | {"name": edit["name"], "args": edit["args"]} if edit else call)
            if calls != message.tool_calls:
                # A provider's own content blocks repeat the call as the model made it.
                messages[at] = AIMessage(message.text, tool_calls=calls, id=message.id, name=message.name)
            edits = {}
    return messages


def _notice(result: AnyMessage) -> tuple[str, dict[str, Any], str] | None:
    """If a result begins with the notice of an edit: the tool, its arguments, and the rest of the result."""
    text = str(result.text)
    if found := _NOTICE.match(text):
        with suppress(ValueError):
            return found[1], json.loads(found[2]), text[found.end() :]
    return None


def _metadata() -> Mapping[str, Any]:
    with suppress(RuntimeError):  # The middleware was called outside a graph.
        return get_config().get("metadata", {})
    return {}
