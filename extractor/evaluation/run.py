"""Would memory help on these logs? Test held-out turns with no memory, an unrelated block and their own."""

import csv
import functools
import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from extractor.errors import InputError, ModelError, PausedError
from extractor.evaluation.coverage import Coverage, suggested_move
from extractor.evaluation.moves import Tool, score, tools_of
from extractor.evaluation.replay import Replayer
from extractor.evaluation.results import Arm, Evaluation, Judgements, Settings, TurnResult, judge, summarise
from extractor.evaluation.turns import Addition, Arms, Turn, group_of, sample_turns, split
from extractor.llm.failures import UnavailableError
from extractor.llm.meter import CostCap, Meter
from extractor.manager import EpisodeManager
from extractor.records import DEFAULT_SCOPE, Transcript, Usage
from extractor.records.base import digest
from extractor.records.report import Summary
from extractor.text.strings import shorten
from extractor.threads import DaemonPool

_SUCCEEDED = {"success": True, "true": True, "1": True, "1.0": True}
_SUCCEEDED |= dict.fromkeys(("failure", "partial", "false", "0", "0.0"), False)


def read_labels(path: Path) -> dict[str, bool]:
    """Whether each conversation succeeded, by its id."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("{"):
            data = json.loads(text)
            pairs = list((data["outcomes"] if isinstance(data.get("outcomes"), dict) else data).items())
        else:
            rows = [(row[0], row[-1]) for row in csv.reader(text.splitlines()) if row]
            pairs = rows[1:] if rows and rows[0][1].strip().lower() not in _SUCCEEDED else rows
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the labels in {path}: {error}.") from error
    labels = {}
    for name, value in pairs:
        if (word := str(value).strip().lower()) not in _SUCCEEDED:
            raise InputError(f"{path}: the label of {name} must be success, partial or failure.")
        labels[name] = _SUCCEEDED[word]
    return labels


log = logging.getLogger(__name__)


@dataclass
class Allowance:
    """One cost cap for all the stages of an evaluation."""

    dollars: float | None = None
    usage: Usage = field(default_factory=Usage)

    @property
    def left(self) -> float | None:
        return None if self.dollars is None else max(self.dollars - self.usage.cost, 0.0)


def estimate_filling(memory: EpisodeManager, logs: Sequence[Transcript]) -> Usage:
    if not memory.components.model.profile.writes_prose:
        return Usage()
    return _usage(memory.extract_many(logs, dry_run=True))


def fill(
    memory: EpisodeManager,
    logs: Sequence[Transcript],
    budget: Allowance,
    on_progress: Callable[[int, int], None],
) -> None:
    """Extract the logs. What an earlier run extracted is kept, unless the logs now give it another user."""
    users = {(transcript.scope, transcript.id): transcript.user for transcript in logs}
    for scope in {transcript.scope for transcript in logs if transcript.scope}:
        stored = {episode.conversation_id: episode.user for episode in memory.list(scope=scope)}
        for conversation_id, user in stored.items():
            if users.get((scope, conversation_id), user) != user:
                memory.forget(conversation_id=conversation_id, scope=scope)
    done = memory.extract_many(
        logs,
        restore_forgotten=True,
        max_cost=budget.left,
        on_report=lambda _, so_far: on_progress(so_far.conversations, len(logs)),
    )
    budget.usage += _usage(done)
    if done.stopped:
        raise PausedError(f"{done.stopped} Run the same command again to go on.")
    if done.failed:
        log.warning(
            "%d of %d conversations could not be extracted and count as missing.", done.failed, len(logs)
        )


def _usage(summary: Summary) -> Usage:
    return Usage(**summary.model_dump(include=set(Usage.model_fields)))


OpenMemory = Callable[[str | None, Path], EpisodeManager]
"""Takes a model's name, or None for the model under test, and a db folder."""

OnProgress = Callable[[str, int, int], None]

_TEXT_KEPT = 300


@dataclass(frozen=True)
class LeftOut:
    """A turn that the model did not answer in every arm."""

    reason: str


class Evaluator:
    """One evaluation. All that it stores is under `folder`, from where a second run resumes."""

    def __init__(
        self,
        logs: Sequence[Transcript],
        settings: Settings,
        open_memory: OpenMemory,
        folder: Path,
        *,
        memory_model: str | None = None,
        labels: Mapping[str, bool] | None = None,
        tools: Sequence[Tool] = (),
    ) -> None:
        logs = _named(logs)
        self._settings = settings
        self._labels = labels or {}
        self._judged = [] if labels is None else _to_judge(logs, labels)
        # This manager extracts the labelled conversations. It also supplies the model and the redaction.
        self._judge = open_memory(None, folder / "judged")
        self._model = self._judge.components.model
        self._remembered, self.turns = self._sample(logs)
        # The folder is named by its contents, so another split never finds test conversations in it.
        identities = sorted((t.scope, t.identity) for t in self._remembered)
        self._memory = open_memory(memory_model, folder / f"memory-{digest(identities, memory_model)[:12]}")
        self._arms = Arms(self._memory, self._remembered, settings)
        self._coverage = Coverage(self._memory.components.index.embed)
        scopes = {turn.scope for turn in self.turns}
        tools_by_scope = {name: tools_of((t for t in logs if t.scope == name), tools) for name in scopes}
        self._replayer = Replayer(self._model, tools_by_scope, settings, folder / "answers.jsonl")

    def _sample(self, logs: Sequence[Transcript]) -> tuple[list[Transcript], list[Turn]]:
        settings = self._settings
        if not settings.turns:
            if not self._judged:
                raise InputError("With --turns 0 there is nothing to do, unless you give --labels.")
            return [], []
        remembered, tested = split(logs, settings.test_share, settings.group_by, settings.seed)
        redacted = map(self._judge.components.redacted, tested)
        if not (turns := sample_turns(redacted, settings.turns, settings.seed, settings.only_calls)):
            lacking = "successful conversation" + (" with a tool call" if settings.only_calls else "")
            raise InputError(
                f"There is no turn to test: the test part has no {lacking}. Supply outcomes or more logs."
            )
        return remembered, turns

    def estimate(self) -> Usage:
        """What `run` would still have to ask of a model."""
        usage = estimate_filling(self._memory, self._remembered)
        is_built = not usage.calls and any(self._memory.count(scope=turn.scope) for turn in self.turns)
        if is_built:
            self._memory.sharing = self._settings.sharing
        if self._settings.mode == "replay":
            for number, turn in enumerate(self.turns):
                usage += self._replayer.estimate(turn, self._arms.shown(turn, number) if is_built else None)
        return usage + estimate_filling(self._judge, self._judged)

    def run(self, max_cost: float | None, on_progress: OnProgress) -> Evaluation:
        self._model.check()
        budget = Allowance(max_cost)
        self.build_memory(budget, functools.partial(on_progress, "Building the memory"))
        tested = self._test_all(budget, functools.partial(on_progress, "Testing turns"))
        results = [result for result in tested if isinstance(result, TurnResult)]
        left_out = Counter(result.reason for result in tested if isinstance(result, LeftOut))
        if left_out and not results:
            raise ModelError(f"{self._model.name} answered no turn: {left_out.most_common(1)[0][0]}")
        outcomes = self._judgements(budget, functools.partial(on_progress, "Judging"))
        with_user = [
            turn.transcript.user is not None and isinstance(result, TurnResult)
            for turn, result in zip(self.turns, tested, strict=True)
        ]
        return Evaluation(
            model=self._model.name,
            memory_model=self._memory.components.model.name,
            settings=self._settings,
            remembered=len(self._remembered),
            turns_with_user=sum(with_user),
            left_out=left_out,
            outcomes=outcomes,
            usage=budget.usage,
            **(summarise(results) if results else {}),
        )

    def build_memory(self, budget: Allowance, on_progress: Callable[[int, int], None]) -> None:
        self._memory.sharing = self._settings.sharing
        fill(self._memory, self._remembered, budget, on_progress)

    def test(self, number: int, meter: Meter) -> TurnResult | LeftOut:
        """Test one of `turns`, once the memory is built. It raises only what would stop every turn."""
        turn = self.turns[number]
        shown = self._arms.shown(turn, number)
        if self._settings.mode == "block":
            return self._searched(turn, shown)
        try:
            return self._replayed(turn, shown, meter)
        except (PausedError, UnavailableError):
            raise
        except ModelError as error:
            return LeftOut(str(error))

    def _test_all(
        self, budget: Allowance, on_progress: Callable[[int, int], None]
    ) -> list[TurnResult | LeftOut]:
        cap = None if budget.left is None else CostCap(budget.left)
        meters = [Meter(cap=cap) for _ in self.turns]
        results = []
        with DaemonPool(
            self._judge.components.jobs.concurrency if self._settings.mode == "replay" else 1
        ) as pool:
            jobs = [pool.submit(functools.partial(self.test, at, meter)) for at, meter in enumerate(meters)]
            try:
                for job in jobs:
                    results.append(job.result())
                    on_progress(len(results), len(jobs))
            except (PausedError, UnavailableError) as error:
                raise PausedError(f"{error} The answers so far are saved: run it again to go on.") from error
            finally:
                for job, meter in zip(jobs, meters, strict=True):
                    job.cancel()
                    meter.stop.set()
        budget.usage = sum((meter.usage for meter in meters), budget.usage)
        return results

    def _replayed(self, turn: Turn, shown: Mapping[Arm, Addition], meter: Meter) -> TurnResult:
        moves = self._replayer.moves(turn, shown, meter)
        embed = self._memory.components.index.embed
        scores = {arm: max(score(move, real, embed) for real in turn.actual) for arm, move in moves.items()}
        return self._result(turn, shown, {arm: move.text for arm, move in moves.items()}, scores)

    def _searched(self, turn: Turn, shown: Mapping[Arm, Addition]) -> TurnResult:
        scores = {arm: float(self._coverage.holds(one, turn.actual)) for arm, one in shown.items()}
        suggested = shown["recalled"].next_steps
        first = suggested_move(suggested[0]).text if suggested else ""
        marks = [self._coverage.is_right(step, turn.actual) for step in suggested]
        result = self._result(turn, shown, {"recalled": first}, scores)
        return result.model_copy(update={"suggestions_right": marks})

    def _result(
        self, turn: Turn, shown: Mapping[Arm, Addition], answers: Mapping[Arm, str], scores: dict[Arm, float]
    ) -> TurnResult:
        asked = next(message for message in reversed(turn.before) if message.role in ("user", "tool"))
        return TurnResult(
            conversation_id=turn.transcript.identity,
            message=turn.position + 1,
            group=group_of(turn.transcript, self._settings.group_by),
            kind="call" if turn.actual[0].tool else "reply",
            asked=shorten(asked.content, _TEXT_KEPT),
            actual=shorten(turn.actual[0].text, _TEXT_KEPT),
            answers={arm: shorten(text, _TEXT_KEPT) for arm, text in answers.items()},
            scores=scores,
            tokens={arm: one.tokens for arm, one in shown.items()},
        )

    def _judgements(self, budget: Allowance, on_progress: Callable[[int, int], None]) -> Judgements | None:
        if not self._judged:
            return None
        fill(self._judge, self._judged, budget, on_progress)
        cases = []
        for transcript in self._judged:
            episodes = self._judge.list(scope=transcript.scope, conversation_id=transcript.id)
            cases.append((self._labels[transcript.identity], {str(one.outcome) for one in episodes}))
        return judge(cases)


def _named(logs: Sequence[Transcript]) -> list[Transcript]:
    """The logs, each with an id and a scope. Of two that share both, the later one counts."""
    named = (t.model_copy(update={"id": t.identity, "scope": t.scope or DEFAULT_SCOPE}) for t in logs)
    return list({(transcript.scope, transcript.id): transcript for transcript in named}.values())


def _to_judge(logs: Sequence[Transcript], labels: Mapping[str, bool]) -> list[Transcript]:
    """The labelled conversations, without the outcomes that they came with."""
    labelled = [t.model_copy(update={"outcome": None}) for t in logs if t.identity in labels]
    if len({labels[transcript.identity] for transcript in labelled}) < 2:
        raise InputError(
            "The labels must name at least one success and one failure among these conversations."
        )
    return labelled
