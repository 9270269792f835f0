"""The requests that ask a model for the agent's next step. They differ only in what memory adds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage, SystemMessage, convert_to_openai_messages

from extractor.agents.guidance import with_note
from extractor.evaluation.arms import Shown
from extractor.evaluation.history import fitted_history, tokens_in
from extractor.evaluation.sampling import Turn
from extractor.evaluation.settings import Arm, Settings
from extractor.evaluation.tools import Tool
from extractor.llm.prices import estimate_tokens
from extractor.llm.profile import Profile
from extractor.prompt_files import prompt
from extractor.records.base import digest
from extractor.text.strings import elide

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
    turn: Turn, shown: Mapping[Arm, Shown], tools: Sequence[Tool], settings: Settings, profile: Profile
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


def _messages(system: str, history: Sequence[BaseMessage], shown: Shown) -> list[BaseMessage]:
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
