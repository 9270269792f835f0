"""Have a model write the agent's next step in each arm. Answers are saved, so that a run resumes."""

import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from extractor.evaluation.moves import Move, Tool, answer_text, read_move
from extractor.evaluation.requests import Request, Requests, from_longest
from extractor.evaluation.results import Arm, Settings
from extractor.evaluation.turns import Addition, Turn
from extractor.llm.failures import RequestTooLargeError, UnusableReplyError
from extractor.llm.meter import Meter, price
from extractor.llm.model import Model
from extractor.llm.providers import Profile
from extractor.records import Usage
from extractor.records.base import digest


class SavedAnswers:
    """A file with one `[key, answer]` on each line. It is thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writing = threading.Lock()
        self._answers: dict[str, str] = {}
        for line in path.read_bytes().split(b"\n") if path.exists() else ():
            try:
                key, answer = json.loads(line)
            except ValueError:
                continue  # A kill cut this line short, so its call is made again.
            self._answers[key] = answer

    def get(self, key: str) -> str | None:
        return self._answers.get(key)

    def put(self, key: str, answer: str) -> None:
        with self._writing, self._path.open("a", encoding="utf-8") as file:
            # The line break comes first, in case the line before was cut short.
            file.write(f"\n{json.dumps([key, answer])}")
            self._answers[key] = answer


_TRIES = 3
_SMALL_MODEL_REPLY_TOKENS = 48
_SMALL_MODEL_CALL_TOKENS = 160
# For an estimate that is made before the memory exists.
_TOKENS_PER_EXAMPLE = 300
_TYPICAL_ANSWER_TOKENS = 200


class Replayer:
    """Asks a model for a turn's next step in every arm.

    `tools` has each scope's tools, and `answers` is the file in which answers are saved.
    """

    def __init__(
        self, model: Model, tools: Mapping[str, Sequence[Tool]], settings: Settings, answers: Path
    ) -> None:
        self._model = model
        self._tools = tools
        self._settings = settings
        self._saved = SavedAnswers(answers)

    def moves(self, turn: Turn, shown: Mapping[Arm, Addition], meter: Meter) -> dict[Arm, Move]:
        """Each arm's answer. If one arm's request is too large, all start again with a shorter history."""
        names = {tool.name for tool in self._tools[turn.scope]}
        for requests in self._versions(turn, shown, self._model.loaded_profile):
            if not self._is_usable(requests, turn):
                continue
            # The largest goes first: if it is refused, nothing has been paid for the others.
            arms = sorted(requests, key=lambda arm: -requests[arm].tokens)
            with suppress(RequestTooLargeError):
                answers = {arm: self._answer(requests[arm], turn, meter) for arm in arms}
                return {arm: read_move(answers[arm], names) for arm in requests}
        raise RequestTooLargeError(
            f"Even with its history cut, the request is too large for {self._model.name}."
        )

    def estimate(self, turn: Turn, shown: Mapping[Arm, Addition] | None) -> Usage:
        """What the turn would still cost. Without `shown`, the blocks are taken to be of the usual size."""
        versions = self._versions(turn, shown or {"none": Addition()}, self._model.profile)
        requests = next((version for version in versions if self._is_usable(version, turn)), {})
        unanswered = {r.fingerprint: r.tokens for r in requests.values() if not self._is_answered(r)}
        sizes = list(unanswered.values())
        if sizes and shown is None:
            sizes += [sizes[0] + _TOKENS_PER_EXAMPLE * self._settings.k] * (len(self._settings.arms) - 1)
        written = len(sizes) * min(self._room(turn), _TYPICAL_ANSWER_TOKENS)
        cost = price(self._model.name, sum(sizes), written) or 0.0
        return Usage(calls=len(sizes), input_tokens=sum(sizes), output_tokens=written, cost=cost)

    def _versions(self, turn: Turn, shown: Mapping[Arm, Addition], profile: Profile) -> list[Requests]:
        """The turn's requests from longest to shortest, but any that an earlier run finished first."""
        versions = from_longest(turn, shown, self._tools[turn.scope], self._settings, profile)
        return sorted(versions, key=lambda requests: not self._is_finished(requests))

    def _is_usable(self, requests: Requests, turn: Turn) -> bool:
        largest = max(request.tokens for request in requests.values())
        return largest + self._room(turn) <= self._model.largest_request or self._is_finished(requests)

    def _is_finished(self, requests: Requests) -> bool:
        return all(self._is_answered(request) for request in requests.values())

    def _is_answered(self, request: Request) -> bool:
        return self._saved.get(self._key(request)) is not None

    def _answer(self, request: Request, turn: Turn, meter: Meter) -> str:
        key = self._key(request)
        if (answer := self._saved.get(key)) is None:
            answer = self._ask(request, turn, meter)
            self._saved.put(key, answer)
        return answer

    def _ask(self, request: Request, turn: Turn, meter: Meter) -> str:
        for _ in range(_TRIES - 1):
            with suppress(UnusableReplyError):
                return self._ask_once(request, turn, meter)
        return self._ask_once(request, turn, meter)

    def _ask_once(self, request: Request, turn: Turn, meter: Meter) -> str:
        reply = self._model.call(request.messages, meter, self._room(turn), **request.options)
        if not (answer := answer_text(reply)).strip():
            # A content filter or long reasoning empties a reply, which says nothing about memory.
            raise UnusableReplyError("the reply was empty")
        return answer

    def _room(self, turn: Turn) -> int:
        """The output allowance. A small model runs on a CPU, where each token takes long."""
        if self._settings.answer_tokens:
            return self._settings.answer_tokens
        if not self._model.profile.is_small:
            return self._model.output_room
        return _SMALL_MODEL_CALL_TOKENS if self._tools[turn.scope] else _SMALL_MODEL_REPLY_TOKENS

    def _key(self, request: Request) -> str:
        return digest(self._model.name, self._settings.answer_tokens, request.fingerprint)
