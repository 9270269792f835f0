"""The chat model that LangMem talks to. It hands LangMem's question on, and the answer back."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import langmem
from langchain_core.caches import BaseCache
from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

from extractor.errors import ExtractorError
from extractor.llm.asking import ask
from extractor.llm.forms import Question, Shape
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.request import Request

Answerer = Callable[[Model, Question], dict[str, Any]]
"""Gets LangMem's question answered: by a call, or from the results of a batch."""

# LangMem's own repair loop loses valid results and hides errors, so callers retry instead.
_NO_REPAIR: RunnableConfig = {"configurable": {"max_attempts": 1}}


@dataclass(frozen=True)
class _RunOptions:
    """What `StructuredModel` needs for one run, and LangMem has no way to pass along."""

    answerer: Answerer
    room: int | None
    note: str


_run_options: contextvars.ContextVar[_RunOptions] = contextvars.ContextVar("run_options")


def write_with_langmem(model: Model, request: Request, answerer: Answerer) -> dict[str, Any]:
    inputs = {"system": request.system, "messages": [HumanMessage(f"{request.text}\n")]}
    chain = _thread_extractor(model, request.answer)
    return dict(_run(chain, inputs, _RunOptions(answerer, request.room, request.note)))


def run_langmem(
    chain: Runnable[Any, Any], inputs: dict[str, Any], meter: Meter, room: int | None = None, note: str = ""
) -> Any:
    """Invoke a LangMem runnable built on `StructuredModel`. `note` ends the last message."""
    return _run(chain, inputs, _RunOptions(functools.partial(ask, meter=meter), room, note))


@functools.lru_cache(maxsize=16)
def _thread_extractor(model: Model, answer: type[BaseModel]) -> Runnable[Any, Any]:
    """LangMem reads its instructions as a template, so ours go in as the input `system`."""
    chain: Runnable[Any, Any] = langmem.create_thread_extractor(
        StructuredModel(model=model), schema=answer, instructions="{system}"
    )
    return chain


def _run(chain: Runnable[Any, Any], inputs: dict[str, Any], options: _RunOptions) -> Any:
    # A fresh context keeps the run out of a host graph's callbacks and stream.
    context = contextvars.Context()
    context.run(_run_options.set, options)
    try:
        return context.run(chain.invoke, inputs, _NO_REPAIR)
    except ExtractorError as error:
        # LangGraph's note on its own task would be the last line of the caller's traceback.
        vars(error).pop("__notes__", None)
        raise


class StructuredModel(BaseChatModel):
    """Stands between LangMem and a `Model`. It answers with one call of the first bound tool, or raises."""

    model: Model
    cache: BaseCache | bool | None = False
    """Caching is off, since a host's cache could not tell the models behind this class apart."""

    @property
    def _llm_type(self) -> str:
        return "episode-extractor"

    def bind_tools(
        self, tools: Sequence[dict[str, Any] | type | Callable[..., Any] | Any], **_: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        tool = tools[0] if isinstance(tools[0], dict) else convert_to_openai_tool(tools[0])
        function = tool["function"]
        shape = Shape(function["name"], function.get("description") or "", function["parameters"])
        return self.bind(shape=shape)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **bound: Any,
    ) -> ChatResult:
        options = _run_options.get()
        shape: Shape = bound["shape"]
        answer = options.answerer(self.model, Question(messages, shape, options.note, options.room))
        call = {"name": shape.name, "args": answer, "id": "answer"}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=[call]))])
