"""The requests that ask a model for the agent's next step. They differ only in what memory adds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_openai_messages,
)

from extractor.agents.guidance import with_note
from extractor.evaluation.moves import Move, Tool, portable_name
from extractor.evaluation.results import Arm, Settings
from extractor.evaluation.turns import Addition, Turn
from extractor.llm.meter import estimate_tokens
from extractor.llm.providers import Profile
from extractor.prompt_files import prompt
from extractor.records import Message
from extractor.records.base import digest
from extractor.text.strings import elide, without_base64
from extractor.text.tools import ToolUse, tool_uses

# A chat template spends about this much on marking one message.
_TOKENS_PER_MESSAGE = 4
_LONGEST_TEXT = 4_000

Exchange = list[BaseMessage]
"""A message, with the results of its calls. Providers refuse either without the other."""


def fitted_history(messages: Sequence[Message], tokens: int, native_calls: bool) -> list[BaseMessage]:
    """The user's first message, which states the task, and as many of the latest as fit."""
    # A character limit equal to the tokens gives one text about a quarter of the room.
    exchanges = _exchanges(messages, min(max(tokens, 400), _LONGEST_TEXT), native_calls)
    while exchanges[-1][-1].type == "ai":
        # The agent announced its call. Some providers refuse a request that ends on their own turn.
        exchanges.pop()
    opening = next((at for at, one in enumerate(exchanges) if one[0].type == "human"), len(exchanges) - 1)
    kept = {opening, len(exchanges) - 1}
    room = tokens - sum(tokens_in(exchanges[at]) for at in kept)
    for at in range(len(exchanges) - 2, opening, -1):
        room -= tokens_in(exchanges[at])
        if room < 0:
            break
        kept.add(at)
    return [message for at in sorted(kept) for message in exchanges[at]]


def tokens_in(messages: Sequence[BaseMessage]) -> int:
    calls = [call["args"] for m in messages if isinstance(m, AIMessage) for call in m.tool_calls]
    text = "".join(message.text for message in messages) + "".join(map(json.dumps, calls))
    return estimate_tokens(text) + _TOKENS_PER_MESSAGE * (len(messages) + len(calls))


def _exchanges(messages: Sequence[Message], length: int, native_calls: bool) -> list[Exchange]:
    uses: dict[int, list[ToolUse]] = {}
    for use in tool_uses(messages, 1, len(messages)):
        uses.setdefault(use.number, []).append(use)
    paired = {use.result_number for some in uses.values() for use in some}
    exchanges: list[Exchange] = []
    for number, message in enumerate(messages, 1):
        text = _cut(message.content, length)
        if number in uses:
            write = _native_calls if native_calls else _written_calls
            exchanges.append(write(text, uses[number], length))
        elif message.role == "assistant" and text.strip():
            exchanges.append([AIMessage(text)])
        elif message.role == "user":
            exchanges.append([HumanMessage(text.strip() or "(no text)")])
        elif message.role == "tool" and number not in paired:
            exchanges.append([HumanMessage(f"Result of {message.name or 'a tool'}: {text}")])
    return exchanges


def _native_calls(text: str, uses: Sequence[ToolUse], length: int) -> Exchange:
    calls = []
    results = []
    for place, use in enumerate(uses):
        # The logs' own ids may be missing or repeated, and one provider takes only nine characters.
        call_id = f"{use.number:06}{place:03}"
        arguments = _cut_arguments(use, length)
        calls.append({"id": call_id, "name": portable_name(use.call.name), "args": arguments})
        results.append(ToolMessage(_result(use, length), tool_call_id=call_id))
    return [AIMessage(text, tool_calls=calls), *results]


def _written_calls(text: str, uses: Sequence[ToolUse], length: int) -> Exchange:
    """Calls as text, for a model without tools. The words around a call go, as a model would copy them."""
    exchange: Exchange = []
    for use in uses:
        call = Move(tool=portable_name(use.call.name), arguments=_cut_arguments(use, length))
        exchange += [AIMessage(call.text), HumanMessage(f"Result: {_result(use, length)}")]
    return exchange


def _result(use: ToolUse, length: int) -> str:
    return (use.result and _cut(use.result.content, length).strip()) or "(no result)"


def _cut_arguments(use: ToolUse, length: int) -> dict[str, Any]:
    arguments = use.call.arguments.items()
    return {name: _cut(value, length) if isinstance(value, str) else value for name, value in arguments}


def _cut(text: str, length: int) -> str:
    return elide(without_base64(text), length)


_SMALLEST_SIZE = 300
_SHRINK = 0.7


@dataclass(frozen=True)
class Request:
    """The messages and options of one call."""

    messages: list[BaseMessage]
    options: dict[str, Any]

    @property
    def tokens(self) -> int:
        return tokens_in(self.messages) + estimate_tokens(json.dumps(self.options))

    @property
    def fingerprint(self) -> str:
        return digest(convert_to_openai_messages(self.messages), self.options)


Requests = dict[Arm, Request]


def from_longest(
    turn: Turn, shown: Mapping[Arm, Addition], tools: Sequence[Tool], settings: Settings, profile: Profile
) -> Iterator[Requests]:
    """A turn's requests in ever shorter versions, in each of which all arms have the same history.

    The sizes do not depend on a limit that was learnt on the way, so a later run finds its saved answers.
    """
    task, options = _task(tools, settings, profile)
    own_prompt = next((m.content for m in turn.before if m.role == "system"), "")
    size = profile.largest_request
    last = None
    while size >= _SMALLEST_SIZE:
        # The agent's own prompt may take about half of the size, and the history a third.
        system = f"{elide(own_prompt, 2 * size)}\n\n{task}".strip()
        room = min(size // 3, settings.history_tokens or size)
        history = fitted_history(turn.before, room, profile.has_tools)
        if (system, history) != last:
            yield {arm: Request(_messages(system, history, one), options) for arm, one in shown.items()}
        last = (system, history)
        size = int(size * _SHRINK)


def _messages(system: str, history: Sequence[BaseMessage], shown: Addition) -> list[BaseMessage]:
    opening = SystemMessage(f"{system}\n\n{shown.in_system_prompt}".strip())
    last = with_note(history[-1], shown.after_history) if shown.after_history else history[-1]
    return [opening, *shown.before_history, *history[:-1], last]


def _task(tools: Sequence[Tool], settings: Settings, profile: Profile) -> tuple[str, dict[str, Any]]:
    """The instruction, and the call's options. A model that takes tools gets them as definitions."""
    if not tools:
        return prompt("replay"), {}
    if profile.has_tools:
        options: dict[str, Any] = {"tools": [tool.definition for tool in tools]}
        return prompt("replay_step"), options if settings.only_calls else options | {"tool_choice": "auto"}
    listed = "\n".join(f"- {tool.signature}" for tool in tools)
    if not settings.only_calls:
        return f"{prompt('replay')}\n\n{prompt('replay_tools', tools=listed)}", {}
    options = {"response_format": _call_format(tools)} if profile.decodes_json_schema else {}
    return prompt("replay_call", tools=listed), options


def _call_format(tools: Sequence[Tool]) -> dict[str, Any]:
    properties = {"tool": {"enum": [tool.name for tool in tools]}, "arguments": {"type": "object"}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}
