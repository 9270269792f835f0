"""Read a LangChain agent's run: whose task it is, and which calls really ran."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langgraph.config import get_config
from langgraph.runtime import Runtime

from extractor.agents.history import TAIL

# `HumanInTheLoopMiddleware` leaves the model's own call in the history. It keeps the reviewer's in the state
# until the next model call, or only in a notice before the result if it interrupts call by call.
_EDITS = "hitl_edited_tool_calls"
_NOTICE = re.compile(
    r"[^\n]{1,600} Executed instead: (\S+) with arguments (\{.*\})\.(?:\n\nTool response:\n?|$)"
)


def thread_of(runtime: Runtime[Any]) -> str | None:
    thread = runtime.execution_info and runtime.execution_info.thread_id
    return str(thread) if thread else None


def delegation_of(runtime: Runtime[Any]) -> str | None:
    """For an agent that a tool called, a name for that call. It has inherited the caller's thread id."""
    callers = runtime.execution_info.checkpoint_ns.split("|")[:-1] if runtime.execution_info else []
    if callers and ("lc_tool_call_id" in _metadata() or any(c.partition(":")[0] == "tools" for c in callers)):
        return "|".join(callers)
    return None


def has_edited_first_message(messages: Sequence[AnyMessage], runtime: Runtime[Any]) -> bool:
    """Whether the run starts from a checkpoint before the thread's first turn. Ask before any trimming."""
    # An agent inside another graph may be handed only the latest message.
    is_nested = runtime.execution_info is not None and "|" in runtime.execution_info.checkpoint_ns
    return not is_nested and bool(_metadata().get("checkpoint_id")) and is_first_turn(messages)


def is_first_turn(messages: Sequence[AnyMessage]) -> bool:
    return all(
        message.type in ("human", "system") and "lc_source" not in message.additional_kwargs
        for message in messages
    )


def as_executed(state: Mapping[str, Any]) -> list[AnyMessage]:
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
    if not (found := _NOTICE.match(text)):
        return None
    try:
        return found[1], json.loads(found[2]), text[found.end() :]
    except ValueError:
        return None


def _metadata() -> Mapping[str, Any]:
    try:
        return get_config().get("metadata", {})
    except RuntimeError:  # The middleware was called outside a graph.
        return {}
