"""Ask the model for the agent's next step, and remember its answers so that a run can resume."""

import json
import threading
from collections.abc import Sequence
from pathlib import Path

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage

from extractor.evaluation.results import Move, Settings
from extractor.evaluation.sampling import Turn
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.prices import estimate_tokens
from extractor.prompt_files import prompt
from extractor.recall.result import Recall
from extractor.records import Message, Transcript
from extractor.records.base import digest
from extractor.text import elide


class Replayer:
    def __init__(
        self, model: Model, remembered: Sequence[Transcript], settings: Settings, cache: Path
    ) -> None:
        self._model, self._settings, self._cache = model, settings, cache
        self._writing = threading.Lock()
        self._answers = _read_cache(cache)
        tools: dict[str, set[str]] = {}
        for call in (call for t in remembered for m in t.messages for call in m.tool_calls):
            tools.setdefault(call.name, set()).update(call.arguments)
        listed = "\n".join(
            f"- {name}({', '.join(sorted(arguments))})" for name, arguments in sorted(tools.items())
        )
        # Logs do not hold tool definitions, so every arm is shown the names that the memory part used.
        self._task = "\n\n".join(
            [prompt("replay"), *([prompt("replay_tools", tools=listed)] if tools else [])]
        )
        self.room = (160 if tools else 48) if model.profile.is_small else model.output_room

    def request(self, turn: Turn, found: Recall) -> list[BaseMessage]:
        own = [elide(m.content, self._model.largest_request) for m in turn.before if m.role == "system"]
        system = "\n\n".join([*own[:1], self._task])
        style, steps = self._settings.style, self._settings.max_steps
        if style == "messages":
            examples = found.as_messages(max_steps=steps)
            block = examples.pop(0).text if examples else ""
        else:
            examples, block = [], found.as_prompt(max_steps=steps, format=style)
        return [SystemMessage(f"{system}\n\n{block}".strip()), *examples, *self._history(turn.before)]

    def is_answered(self, request: Sequence[BaseMessage]) -> bool:
        return self._key(request) in self._answers

    def answer(self, request: Sequence[BaseMessage], meter: Meter) -> Move:
        key = self._key(request)
        if key not in self._answers:
            self._answers[key] = self._model.call(request, meter, self.room).text
            with self._writing, self._cache.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps([key, self._answers[key]])}")
        return _read_move(self._answers[key])

    def _key(self, request: Sequence[BaseMessage]) -> str:
        return digest(self._model.name, [(message.type, message.text) for message in request])

    def _history(self, messages: Sequence[Message]) -> list[BaseMessage]:
        """As many of the latest turns as fit a third of a request, the same in every arm."""
        history: list[BaseMessage] = []
        budget = self._model.largest_request // 3
        for message in reversed([m for m in messages if m.role != "system"]):
            text = elide(actual_move(message).text if message.role == "assistant" else message.content, 2000)
            if (budget := budget - estimate_tokens(text)) < 0 and history:
                break
            label = f"Result of {message.name or 'the tool'}: " if message.role == "tool" else ""
            history.append(AIMessage(text) if message.role == "assistant" else HumanMessage(label + text))
        return history[::-1]


def actual_move(message: Message) -> Move:
    call = next(iter(message.tool_calls), None)
    return Move(tool=call.name, arguments=call.arguments) if call else Move(reply=message.content)


def _read_move(text: str) -> Move:
    try:
        data, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except ValueError:
        return Move(reply=text.strip())
    if not isinstance(data.get("tool"), str):
        return Move(reply=text.strip())
    return Move(
        tool=data["tool"], arguments=data["arguments"] if isinstance(data.get("arguments"), dict) else {}
    )


def _read_cache(path: Path) -> dict[str, str]:
    answers = {}
    for line in path.read_text(encoding="utf-8").split("\n") if path.exists() else ():
        try:
            key, answer = json.loads(line)
        except ValueError:
            continue  # Cut short by a kill: that call is simply made again.
        answers[key] = answer
    return answers
