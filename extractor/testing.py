"""A scripted chat model, for testing your own agent and its memory without a key or a network."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field, PrivateAttr

from extractor.pipeline.judge import general_advice
from extractor.records import Message, Role, ToolCall
from extractor.text.signals import read_signals
from extractor.text.strings import shorten

__all__ = ["ScriptedModel"]

_LINE = re.compile(r"^\[\d+\] (user|assistant|tool): (.*?)(?=^\[\d+\] |\Z)", re.M | re.S)


class ScriptedModel(BaseChatModel):
    """Gives its replies in order, and repeats the last.

    A reply is text, an `AIMessage`, an exception to raise, a function from the messages to a
    reply, or a dict: the arguments for the first bound tool. For extraction, a dict may be one
    episode and a list several; their span defaults to the whole conversation and their outcome
    to success. With no replies, it writes an episode from the conversation's own words, with the
    outcome that their wording shows.
    """

    replies: list[Any] = Field(default_factory=list)
    model: str = "scripted"
    requests: list[list[BaseMessage]] = Field(default_factory=list)
    """The messages of every call so far."""
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    def __init__(self, *replies: Any, **fields: Any) -> None:
        super().__init__(**{"replies": list(replies), **fields})

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(
        self, tools: Sequence[dict[str, Any] | type | Callable[..., Any] | Any], **options: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(tool_name=convert_to_openai_tool(tools[0])["function"]["name"]) if tools else self

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **options: Any,
    ) -> ChatResult:
        with self._lock:
            number = len(self.requests)
            self.requests.append(messages)
        tool = options.get("tool_name")
        reply = self.replies[min(number, len(self.replies) - 1)] if self.replies else _echo(messages, tool)
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        if tool == "Episodes" and isinstance(reply, dict | list) and "episodes" not in reply:
            episodes = reply if isinstance(reply, list) else [reply]
            reply = {"episodes": [{"outcome": "success", **episode} for episode in episodes]}
        if isinstance(reply, dict) and tool:
            reply = AIMessage("", tool_calls=[{"name": tool, "args": reply, "id": f"call_{number}"}])
        if not isinstance(reply, AIMessage):
            reply = AIMessage(reply if isinstance(reply, str) else json.dumps(reply))
        return ChatResult(generations=[ChatGeneration(message=reply.model_copy())])


def _echo(messages: list[BaseMessage], tool: str | None) -> object:
    if tool != "Episodes":
        return {"preferences": []} if tool == "Preferences" else "OK."
    request = messages[-1].text
    said = [_message(role, text) for role, text in _LINE.findall(request.partition("</conversation>")[0])]
    asked = [m.content for m in said if m.role == "user"] or ["Nothing."]
    answered = [m.content for m in said if m.role == "assistant"] or ["Nothing."]
    texts = {
        "observation": asked[0],
        "thoughts": "I did what was asked.",
        "action": " ".join(answered),
        "result": answered[-1],
    }
    return {name: shorten(text, 400) for name, text in texts.items()} | _judgement(said)


def _message(role: Role, text: str) -> Message:
    """A line of the request, read back as far as the outcome rules need it."""
    if role == "tool":
        return Message(role=role, content=text, is_error=text.partition(" ")[2].startswith("FAILED"))
    calls = re.findall(r"(?:^| )calls ([\w.-]+)\(", text) if role == "assistant" else []
    return Message(role=role, content=" ".join(text.split()), tool_calls=[ToolCall(name=n) for n in calls])


def _judgement(said: list[Message]) -> dict[str, str]:
    """The outcome that the wording shows, as `verbatim` would read it, or else success."""
    signal = read_signals(said, 1, len(said)) if said else None
    if signal is None or signal.outcome != "failure":
        return {"outcome": signal.outcome if signal else "success"}
    avoid = general_advice(signal.outcome, signal.reason, signal.kind)
    return {"outcome": signal.outcome, "conduct": "mistaken", "avoid": avoid}
