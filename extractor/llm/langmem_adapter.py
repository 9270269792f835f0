"""The chat model that LangMem talks to: its tool call becomes JSON-schema decoding where that exists."""

import contextvars
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import langmem
from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

from extractor.errors import ExtractorError
from extractor.llm.failures import OutOfRoomError, UnusableReplyError
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.request import Request
from extractor.llm.strict import strict_schema

# LangMem's own repair loop loses valid results and hides errors, so callers retry instead.
_NO_REPAIR: RunnableConfig = {"configurable": {"max_attempts": 1}}
# LangMem's opening line. A small model has no tool to call, and writes it into the episode instead.
_TOOL_REQUEST = "Call the provided tool based on the conversation below:\n\n"
_job: contextvars.ContextVar[tuple[Meter, int | None, str]] = contextvars.ContextVar("job")


def send_now(model: Model, meter: Meter, request: Request) -> dict[str, Any]:
    inputs = {"system": request.system, "messages": [HumanMessage(f"{request.text}\n")]}
    chain = _thread_extractor(model, request.answer)
    return dict(run_langmem(chain, inputs, meter, request.room, request.note))


@functools.lru_cache(maxsize=16)
def _thread_extractor(model: Model, answer: type[BaseModel]) -> Runnable[Any, Any]:
    """LangMem reads its instructions as a template, so ours go in as the input `system`."""
    chain: Runnable[Any, Any] = langmem.create_thread_extractor(
        StructuredModel(model=model), schema=answer, instructions="{system}"
    )
    return chain


def run_langmem(
    chain: Runnable[Any, Any], inputs: dict[str, Any], meter: Meter, room: int | None = None, note: str = ""
) -> Any:
    """Invoke a LangMem runnable built on `StructuredModel`. `note` ends the last message."""

    def run() -> Any:
        _job.set((meter, room, note))
        return chain.invoke(inputs, _NO_REPAIR)

    try:
        return contextvars.Context().run(run)
    except ExtractorError as error:
        # LangGraph's note on its own task would be the last line of the caller's traceback.
        vars(error).pop("__notes__", None)
        raise


class StructuredModel(BaseChatModel):
    """Always answers with one call of the first bound tool, or raises."""

    model: Model

    @property
    def _llm_type(self) -> str:
        return "episode-extractor"

    def bind_tools(
        self, tools: Sequence[dict[str, Any] | type | Callable[..., Any] | Any], **_: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        tool = convert_to_openai_tool(tools[0]) if not isinstance(tools[0], dict) else tools[0]
        name, schema = tool["function"]["name"], tool["function"]["parameters"]
        strict = strict_schema(schema) if self.model.profile.decodes_json_schema else None
        if strict is None and self.model.profile.has_tools:
            return self.bind(tool_name=name, request={"tools": [tool]})
        described = {"name": name, "strict": True, "schema": strict or schema}
        return self.bind(
            tool_name=name, request={"response_format": {"type": "json_schema", "json_schema": described}}
        )

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **bound: Any,
    ) -> ChatResult:
        meter, room, note = _job.get()
        asked = str(messages[-1].text)
        if not self.model.profile.has_tools:
            asked = asked.removeprefix(_TOOL_REQUEST)
        messages = [*messages[:-1], HumanMessage(f"{asked}\n\n{note}" if note else asked)]
        reply = self.model.call(messages, meter, room, **bound["request"])
        call = {"name": bound["tool_name"], "args": _arguments(reply), "id": "answer"}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=[call]))])


def _arguments(reply: AIMessage) -> dict[str, Any]:
    details = reply.response_metadata
    if (details.get("finish_reason") or details.get("stop_reason")) in ("length", "max_tokens"):
        raise OutOfRoomError("the reply was cut off at the output limit")
    if reply.tool_calls:
        # Some models call the tool once for each item of a list.
        merged = dict(reply.tool_calls[0]["args"])
        for call in reply.tool_calls[1:]:
            for name, value in call["args"].items():
                if isinstance(value, list) and isinstance(merged.get(name), list):
                    merged[name] = merged[name] + value
        return merged
    try:
        arguments = json.loads(reply.text.strip().removeprefix("```json").strip("`"))
    except ValueError:
        raise UnusableReplyError("the reply was not JSON") from None
    if not isinstance(arguments, dict):
        raise UnusableReplyError("the reply was not a JSON object")
    return arguments
