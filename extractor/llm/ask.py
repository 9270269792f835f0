"""The one way to ask a model for a structured answer: LangMem words the request and reads the reply."""

import contextvars
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from extractor.errors import ExtractorError, describe_invalid
from extractor.llm.failures import UnusableReplyError
from extractor.llm.forms import Question, Shape
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.schemas import inlined

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage


@dataclass(frozen=True)
class Request:
    """Instructions and a text, such as a numbered conversation, to be answered in the shape of `answer`."""

    system: str
    text: str
    answer: type[BaseModel]
    note: str = ""
    """The last thing that the model reads, such as what was wrong with its previous reply."""
    room: int | None = None
    """The output allowance in tokens. None takes the model's usual one."""


def ask(model: Model, request: Request, meter: Meter) -> dict[str, Any]:
    """The fields of the answer. Raises the errors of `llm.failures`."""
    inputs = {"system": request.system, "messages": [("user", request.text)]}
    # This stands in for LangMem's own rendering, which puts a "Human Message" banner over the text.
    inputs["conversation"] = f"\n{request.text}\n"
    # LangMem's own repair loop loses valid results and hides errors, so callers retry instead.
    config = {"configurable": {"max_attempts": 1, "asking": (model, request, meter)}}
    try:
        # A fresh context keeps the run out of a host graph's callbacks and stream.
        return dict(contextvars.Context().run(_extractor(request.answer).invoke, inputs, config))
    except ExtractorError as error:
        # LangGraph's note on its own task would be the last line of the caller's traceback.
        vars(error).pop("__notes__", None)
        raise


@functools.lru_cache(maxsize=16)
def _extractor(answer: type[BaseModel]) -> Any:
    # The import takes over a second, which `verbatim` should not pay.
    import langmem

    # LangMem reads its instructions as a template, so ours go in as an input.
    return langmem.create_thread_extractor(_ChatModel(), schema=answer, instructions="{system}")


class _ChatModel:
    """All that LangMem uses of a chat model. Extractors are slow to build, so each run brings its `Model`."""

    def bind_tools(self, tools: Sequence[Any], **_: Any) -> Any:
        from langchain_core.runnables import RunnableLambda
        from langchain_core.utils.function_calling import convert_to_openai_tool

        tool = convert_to_openai_tool(tools[0])["function"]
        shape = Shape(tool["name"], tool.get("description") or "", inlined(tool["parameters"]))
        return RunnableLambda(functools.partial(_reply, shape), name="model")


def _reply(shape: Shape, messages: Sequence["BaseMessage"], config: dict[str, Any]) -> "BaseMessage":
    from langchain_core.messages import AIMessage

    model, request, meter = config["configurable"]["asking"]
    fields = model.answer(Question(messages, shape, request.note, request.room), meter)
    try:
        request.answer.model_validate(fields)
    except ValidationError as error:
        # LangMem would log the whole answer, and then fail with an IndexError.
        raise UnusableReplyError(f"the reply did not fit ({describe_invalid(error)})") from None
    return AIMessage("", tool_calls=[{"name": shape.name, "args": fields, "id": "answer"}])
