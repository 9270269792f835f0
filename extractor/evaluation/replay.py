"""Have a model write the agent's next step in each arm. The requests differ only in what memory adds."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_openai_messages,
)

from extractor.agents.guidance import with_note
from extractor.evaluation.moves import Move, portable_name, read_move
from extractor.evaluation.results import Arm, Settings
from extractor.evaluation.tools import Tool
from extractor.evaluation.turns import Turn
from extractor.llm.failures import RequestTooLargeError, UnusableReplyError
from extractor.llm.meter import Meter, estimate_tokens, price
from extractor.llm.model import Model
from extractor.llm.providers import Profile
from extractor.prompt_files import prompt
from extractor.records import Message, Usage
from extractor.records.base import digest
from extractor.text.strings import elide, without_base64
from extractor.text.tools import ToolUse, tool_uses

_TRIES = 3
_SMALLEST_REQUEST = 300
_LONGEST_TEXT = 4_000
# A chat template spends about this much on marking one message.
_TOKENS_PER_MESSAGE = 4
# For an estimate that is made before the memory exists.
_TOKENS_PER_EXAMPLE = 400
_TYPICAL_ANSWER_TOKENS = 200


class Addition(NamedTuple):
    """What memory adds to a request, by the place where it goes."""

    in_system_prompt: str = ""
    before_history: Sequence[BaseMessage] = ()
    after_history: str = ""

    @property
    def text(self) -> str:
        parts = [self.in_system_prompt, *(one.text for one in self.before_history), self.after_history]
        return "\n".join(filter(None, parts))


class _Request(NamedTuple):
    messages: list[BaseMessage]
    options: dict[str, Any]
    tokens: int
    room: int
    """For the answer."""
    key: str
    """Under which its answer is saved."""


class Replayer:
    """Asks a model for a turn's next step in every arm. `tools` has those of each scope.

    Each answer is added to the file `answers` as a line `[key, answer]`, so that a run resumes.
    """

    def __init__(
        self, model: Model, tools: Mapping[str, Sequence[Tool]], settings: Settings, answers: Path
    ) -> None:
        self._model = model
        self._tools = tools
        self._settings = settings
        self._file = answers
        self._writing = threading.Lock()
        self._answers: dict[str, str] = {}
        for line in answers.read_bytes().split(b"\n") if answers.exists() else ():
            with suppress(ValueError):  # A kill cut this line short, so its call is made again.
                self._answers.update([json.loads(line)])

    def moves(self, turn: Turn, shown: Mapping[Arm, Addition], meter: Meter) -> dict[Arm, Move]:
        """Each arm's answer. If one arm's request is too large, all start again with a shorter history."""
        names = {tool.name for tool in self._tools[turn.scope]}
        for requests in self._usable(turn, shown, self._model.loaded_profile):
            with suppress(RequestTooLargeError):
                # The largest goes first: if it is refused, nothing has been paid for the others.
                for request in sorted(requests.values(), key=lambda request: -request.tokens):
                    if request.key not in self._answers:
                        self._save(request.key, self._ask(request, meter))
                return {arm: read_move(self._answers[one.key], names) for arm, one in requests.items()}
        raise RequestTooLargeError(f"Even with its history cut, a turn is too large for {self._model.name}.")

    def estimate(self, turn: Turn, shown: Mapping[Arm, Addition] | None) -> Usage:
        """What the turn would still cost. Without `shown`, the blocks are taken to be of the usual size."""
        requests = next(self._usable(turn, shown or {"none": Addition()}, self._model.profile), {})
        unanswered = {one.key: one for one in requests.values() if one.key not in self._answers}
        calls = [(one.tokens, min(one.room, _TYPICAL_ANSWER_TOKENS)) for one in unanswered.values()]
        if shown is None:
            with_block = [(read + _TOKENS_PER_EXAMPLE * self._settings.k, written) for read, written in calls]
            calls += with_block * (len(self._settings.arms) - 1)
        read, written = sum(call[0] for call in calls), sum(call[1] for call in calls)
        cost = price(self._model.name, read, written) or 0.0
        return Usage(calls=len(calls), input_tokens=read, output_tokens=written, cost=cost)

    def _usable(
        self, turn: Turn, shown: Mapping[Arm, Addition], profile: Profile
    ) -> Iterator[dict[Arm, _Request]]:
        """The version that an earlier run finished, and then those that fit the limits known by then."""
        versions = list(self._versions(turn, shown, profile))
        yield from (arms for arms in versions if all(one.key in self._answers for one in arms.values()))
        for arms in versions:
            if all(one.tokens + one.room <= self._model.largest_request for one in arms.values()):
                yield arms

    def _versions(
        self, turn: Turn, shown: Mapping[Arm, Addition], profile: Profile
    ) -> Iterator[dict[Arm, _Request]]:
        """A turn's requests in ever shorter versions, in each of which all arms have the same history.

        The sizes do not depend on a limit that was learnt on the way, so a later run finds its saved answers.
        """
        settings, tools = self._settings, self._tools[turn.scope]
        task, options = _task(tools, settings.only_calls, profile)
        own_prompt = next((message.content for message in turn.before if message.role == "system"), "")
        # A small model runs on a CPU, where each token takes long.
        usual_room = (160 if tools else 48) if profile.is_small else self._model.output_room

        def request(system: str, history: list[BaseMessage], added: Addition) -> _Request:
            opening = SystemMessage(f"{system}\n\n{added.in_system_prompt}".strip())
            last = with_note(history[-1], added.after_history) if added.after_history else history[-1]
            messages = [opening, *added.before_history, *history[:-1], last]
            tokens = tokens_in(messages) + estimate_tokens(json.dumps(options))
            sent = digest(convert_to_openai_messages(messages), options)
            key = digest(self._model.name, settings.answer_tokens, sent)
            return _Request(messages, options, tokens, settings.answer_tokens or usual_room, key)

        size, longer = profile.largest_request, None
        while size >= _SMALLEST_REQUEST:
            # The agent's own prompt may take about half of the size, and the history a third.
            system = f"{elide(own_prompt, 2 * size)}\n\n{task}".strip()
            room = min(size // 3, settings.history_tokens or size)
            history = fitted_history(turn.before, room, profile.has_tools)
            if (system, history) != longer:
                yield {arm: request(system, history, added) for arm, added in shown.items()}
            size, longer = int(size * 0.7), (system, history)

    def _ask(self, request: _Request, meter: Meter, tries: int = _TRIES) -> str:
        """The answer in a form that `read_move` reads."""
        try:
            reply = self._model.call(request.messages, meter, request.room, **request.options)
            calls = [Move(tool=call["name"], arguments=call["args"]) for call in reply.tool_calls]
            calls += [Move(tool=broken["name"]) for broken in reply.invalid_tool_calls]
            if not (answer := calls[0].text if calls else str(reply.text)).strip():
                # A content filter or long reasoning empties a reply, which says nothing about memory.
                raise UnusableReplyError("the reply was empty")
        except UnusableReplyError:
            if tries == 1:
                raise
            return self._ask(request, meter, tries - 1)
        return answer

    def _save(self, key: str, answer: str) -> None:
        with self._writing, self._file.open("a", encoding="utf-8") as file:
            # The line break comes first, in case the line before was cut short.
            file.write(f"\n{json.dumps([key, answer])}")
            self._answers[key] = answer


def _task(tools: Sequence[Tool], only_calls: bool, profile: Profile) -> tuple[str, dict[str, Any]]:
    """The instruction, and the call's options. A model that takes tools gets them as definitions."""
    if not tools:
        return prompt("replay"), {}
    if profile.has_tools:
        options: dict[str, Any] = {"tools": [tool.definition for tool in tools]}
        return prompt("replay_step"), options if only_calls else options | {"tool_choice": "auto"}
    listed = "\n".join(f"- {tool.signature}" for tool in tools)
    if not only_calls:
        return f"{prompt('replay')}\n\n{prompt('replay_tools', tools=listed)}", {}
    fields = {"tool": {"enum": [tool.name for tool in tools]}, "arguments": {"type": "object"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}}
    return prompt("replay_call", tools=listed), options if profile.decodes_json_schema else {}


def fitted_history(messages: Sequence[Message], tokens: int, native_calls: bool) -> list[BaseMessage]:
    """The user's first message, which states the task, and as many of the latest as fit."""
    # A character limit equal to the tokens gives one text about a quarter of the room.
    exchanges = list(_exchanges(messages, min(max(tokens, 400), _LONGEST_TEXT), native_calls))
    while exchanges[-1][-1].type == "ai":
        # The agent announced its call. Some providers refuse a request that ends on their own turn.
        exchanges.pop()
    opening = next((at for at, one in enumerate(exchanges) if one[0].type == "human"), len(exchanges) - 1)
    kept = {opening, len(exchanges) - 1}
    room = tokens - sum(tokens_in(exchanges[at]) for at in kept)
    for at in range(len(exchanges) - 2, opening, -1):
        if (room := room - tokens_in(exchanges[at])) < 0:
            break
        kept.add(at)
    return [message for at in sorted(kept) for message in exchanges[at]]


def tokens_in(messages: Sequence[BaseMessage]) -> int:
    calls = [call["args"] for m in messages if isinstance(m, AIMessage) for call in m.tool_calls]
    text = "".join(message.text for message in messages) + "".join(map(json.dumps, calls))
    return estimate_tokens(text) + _TOKENS_PER_MESSAGE * (len(messages) + len(calls))


def _exchanges(messages: Sequence[Message], length: int, native_calls: bool) -> Iterator[list[BaseMessage]]:
    """Each message with the results of its calls. Providers refuse either without the other."""

    def cut(value: Any) -> Any:
        return elide(without_base64(value), length) if isinstance(value, str) else value

    uses: dict[int, list[ToolUse]] = defaultdict(list)
    for use in tool_uses(messages, 1, len(messages)):
        uses[use.number].append(use)
    answered = {use.result_number for some in uses.values() for use in some}
    for number, message in enumerate(messages, 1):
        text = cut(message.content)
        calls: list[dict[str, Any]] = []
        exchange: list[BaseMessage] = []
        for place, use in enumerate(uses[number]):
            name = portable_name(use.call.name)
            arguments = {key: cut(value) for key, value in use.call.arguments.items()}
            result = (use.result and cut(use.result.content).strip()) or "(no result)"
            if native_calls:
                # The logs' own ids may be missing or repeated, and one provider takes only nine characters.
                calls.append({"id": f"{number:06}{place:03}", "name": name, "args": arguments})
                exchange.append(ToolMessage(result, tool_call_id=calls[-1]["id"]))
            else:
                # The words around a written call go, as a model would copy them.
                written = Move(tool=name, arguments=arguments).text
                exchange += [AIMessage(written), HumanMessage(f"Result: {result}")]
        if exchange:
            yield [AIMessage(text, tool_calls=calls), *exchange] if calls else exchange
        elif message.role == "assistant" and text.strip():
            yield [AIMessage(text)]
        elif message.role == "user":
            yield [HumanMessage(text.strip() or "(no text)")]
        elif message.role == "tool" and number not in answered:
            yield [HumanMessage(f"Result of {message.name or 'a tool'}: {text}")]
