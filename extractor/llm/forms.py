"""The three forms in which a structured answer can be asked for, and how each is read."""

import enum
import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from extractor.llm.failures import OutOfRoomError, RefusedError, UnusableReplyError
from extractor.llm.meter import estimate_tokens
from extractor.llm.providers import Profile
from extractor.llm.schemas import as_declared, strict_schema
from extractor.prompt_files import prompt

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage, BaseMessage

# LangMem's own words. Without a tool, they make a model invent a call or write them into the episode.
_CALL_THE_TOOL = "Call the provided tool based on the conversation below:\n\n"
# How the providers say why a reply ended.
_ENDING_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_CUT_OFF = {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}
_DECLINED = set(
    "refusal content_filter content_filtered guardrail_intervened safety prohibited_content".split()
)


class Form(enum.StrEnum):
    """A way to ask for a structured answer. They run from the most dependable to the most widely accepted."""

    STRICT = "strict JSON schema"
    TOOL = "tool call"
    TEXT = "JSON in text"


@dataclass(frozen=True)
class Shape:
    """What an answer must look like: the tool that LangMem would have the model call."""

    name: str
    description: str
    schema: dict[str, Any]

    @functools.cached_property
    def strict(self) -> dict[str, Any] | None:
        return strict_schema(self.schema)

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(self.schema)


@dataclass(frozen=True)
class Question:
    """The messages as LangMem wrote them, before they are put in a form."""

    messages: Sequence["BaseMessage"]
    shape: Shape
    note: str = ""
    """Text to add at the end of the last message."""
    room: int | None = None
    """The output allowance in tokens. None takes the model's usual one."""


@dataclass(frozen=True)
class Prompt:
    """What one call sends. The options are in the terms of OpenAI's chat API."""

    messages: list["BaseMessage"]
    options: dict[str, Any]

    @property
    def text(self) -> str:
        return "".join(message.text for message in self.messages)

    @functools.cached_property
    def tokens(self) -> int:
        return estimate_tokens(self.text + json.dumps(self.options))


def forms_for(profile: Profile, shape: Shape) -> list[Form]:
    """The forms worth trying, in order."""
    if not profile.has_tools:
        return [Form.STRICT if profile.decodes_json_schema else Form.TEXT]
    can_be_strict = profile.decodes_json_schema and shape.strict is not None
    return list(Form) if can_be_strict else [Form.TOOL, Form.TEXT]


def phrase(question: Question, form: Form, profile: Profile) -> Prompt:
    from langchain_core.messages import HumanMessage

    shape = question.shape
    asked = str(question.messages[-1].text)
    options: dict[str, Any] = {}
    if form is Form.TOOL:
        function = {"name": shape.name, "description": shape.description, "parameters": shape.schema}
        options["tools"] = [{"type": "function", "function": function}]
    else:
        asked = asked.removeprefix(_CALL_THE_TOOL)
    if form is Form.STRICT:
        described = {"name": shape.name, "strict": True, "schema": shape.strict or shape.schema}
        options["response_format"] = {"type": "json_schema", "json_schema": described}
    is_spelt_out = form is Form.TEXT or (form is Form.STRICT and profile.hides_json_schema)
    schema = prompt("json_only", schema=shape.text) if is_spelt_out else ""
    last = HumanMessage("\n\n".join(filter(None, [asked, question.note, schema])))
    return Prompt([*question.messages[:-1], last], options)


def read_answer(reply: "AIMessage", shape: Shape) -> dict[str, Any]:
    """Whatever form was asked for, a tool call and JSON in the text are both accepted."""
    details = reply.response_metadata
    stated = (*map(details.get, _ENDING_KEYS), (details.get("incomplete_details") or {}).get("reason"))
    endings = {str(ending).lower() for ending in stated}
    if endings & _CUT_OFF:
        raise OutOfRoomError("the reply was cut off at the output limit")
    if endings & _DECLINED or reply.additional_kwargs.get("refusal"):
        raise RefusedError("The model or its provider's content filter declined this conversation.")
    answer = _merged_calls(reply) if reply.tool_calls else _object_in(str(reply.text))
    declared: dict[str, Any] = as_declared(answer, shape.schema)
    return declared


def _merged_calls(reply: "AIMessage") -> dict[str, Any]:
    """Some models call the tool once for each item of a list."""
    merged = dict(reply.tool_calls[0]["args"])
    for call in reply.tool_calls[1:]:
        for name, value in call["args"].items():
            if isinstance(value, list) and isinstance(merged.get(name), list):
                merged[name] = merged[name] + value
    return merged


def _object_in(text: str) -> dict[str, Any]:
    """The JSON object in a reply, which may come after a think block, a sentence or a code fence."""
    text = text.strip()
    if not text.startswith(("{", "```")):
        # Some chat templates open the block themselves, so only its end is in the reply.
        _, closed, after = text.partition("</think>")
        if not closed and text.startswith("<think>"):
            raise OutOfRoomError("the reply ended while the model was still thinking")
        text = after if closed else text
    fence = max(text.find("```json"), 0)
    for start in (text.find("{"), text.find("{", fence)):
        with suppress(ValueError, RecursionError):
            found, _ = json.JSONDecoder().raw_decode(text, max(start, 0))
            if isinstance(found, dict):
                return found
    raise UnusableReplyError("the reply was not a JSON object")
