"""Run LangMem's thread extractor, on a chat model that hands its question back to us."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import langmem
from langchain_core.caches import BaseCache
from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, ValidationError

from extractor.errors import ExtractorError, describe_invalid
from extractor.llm.failures import UnusableReplyError
from extractor.llm.forms import Shape

Respond = Callable[[Sequence[BaseMessage], Shape], dict[str, Any]]

# LangMem's own repair loop loses valid results and hides errors, so callers retry instead.
_NO_REPAIR: RunnableConfig = {"configurable": {"max_attempts": 1}}

# An extractor is slow to build, so runs share it, and LangMem has no way to pass this along.
_respond: contextvars.ContextVar[Respond] = contextvars.ContextVar("respond")


def extract(system: str, text: str, answer: type[BaseModel], respond: Respond) -> dict[str, Any]:
    """The fields of an `answer` for `text`. `respond` gets LangMem's messages, and gives the reply."""
    # A fresh context keeps the run out of a host graph's callbacks and stream.
    context = contextvars.Context()
    context.run(_respond.set, respond)
    inputs = {"system": system, "messages": [_Text(content=text)]}
    try:
        return dict(context.run(_extractor(answer).invoke, inputs, _NO_REPAIR))
    except ExtractorError as error:
        # LangGraph's note on its own task would be the last line of the caller's traceback.
        vars(error).pop("__notes__", None)
        raise


@functools.lru_cache(maxsize=16)
def _extractor(answer: type[BaseModel]) -> Runnable[Any, Any]:
    """LangMem reads its instructions as a template, so ours go in as the input `system`."""
    chain: Runnable[Any, Any] = langmem.create_thread_extractor(
        _Responder(answer=answer), schema=answer, instructions="{system}"
    )
    return chain


class _Text(HumanMessage):
    """LangMem prints each message under a banner that names its role. Our text names its own speakers."""

    def pretty_repr(self, html: bool = False) -> str:
        return f"\n{self.text}\n"


class _Responder(BaseChatModel):
    """Answers with one valid call of the bound tool, or raises."""

    answer: type[BaseModel]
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
        fields = _respond.get()(messages, bound["shape"])
        try:
            self.answer.model_validate(fields)
        except ValidationError as error:
            # LangMem would log the whole answer, and then fail with an IndexError.
            raise UnusableReplyError(f"the reply did not fit ({describe_invalid(error)})") from None
        call = {"name": bound["shape"].name, "args": fields, "id": "answer"}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=[call]))])
