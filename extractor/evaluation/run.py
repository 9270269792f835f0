"""Would memory help on these logs? Replay turns with no examples, random ones and recalled ones."""

import functools
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from langchain_core.messages import BaseMessage

from extractor.errors import InputError, PausedError
from extractor.evaluation import scoring
from extractor.evaluation.replay import Replayer, actual_move
from extractor.evaluation.results import ARMS, Arm, Evaluation, Judgements, Settings, TurnResult
from extractor.evaluation.sampling import Turn, sample_turns, split
from extractor.llm.meter import CostCap, Meter
from extractor.llm.prices import estimate_tokens, price
from extractor.manager import EpisodeManager
from extractor.recall.result import Recall
from extractor.records import DEFAULT_SCOPE, Transcript, Usage
from extractor.records.base import digest
from extractor.records.episode import Hit
from extractor.records.report import Summary
from extractor.text import shorten
from extractor.threads import DaemonPool

OpenMemory = Callable[[str | None, Path], EpisodeManager]
OnProgress = Callable[[str, int, int], None]

# A random draw serves this many turns in a row, so that its prompt prefix is cached.
TURNS_PER_DRAW = 5
TOKENS_PER_EXAMPLE = 300

log = logging.getLogger(__name__)


@dataclass
class _Budget:
    dollars: float | None
    usage: Usage

    @property
    def left(self) -> float | None:
        return None if self.dollars is None else max(self.dollars - self.usage.cost, 0.0)


class Evaluator:
    """`open_memory` takes a model's name (None for the one under test) and a db folder."""

    def __init__(
        self,
        logs: Sequence[Transcript],
        settings: Settings,
        open_memory: OpenMemory,
        memory_model: str | None,
        labels: Mapping[str, bool] | None,
        folder: Path,
    ) -> None:
        self._settings = settings
        # Its db holds the judged conversations; without labels only its model and redaction are used.
        self._judge = open_memory(None, folder / "judged")
        self._model = self._judge.admin.model
        named = {
            t.identity: t.model_copy(update={"id": t.identity, "scope": t.scope or DEFAULT_SCOPE})
            for t in logs
        }
        self._labels = {name: won for name, won in (labels or {}).items() if name in named}
        if labels is not None and len(set(self._labels.values())) < 2:
            raise InputError(
                "The labels must name at least one success and one failure among these conversations."
            )
        self._judged = [named[name].model_copy(update={"outcome": None}) for name in self._labels]
        self._remembered, tested = (
            split(list(named.values()), settings.test_share, settings.group_by, settings.seed)
            if settings.turns
            else ([], [])
        )
        self._turns = sample_turns(
            [self._judge.admin.redacted(transcript) for transcript in tested], settings.turns, settings.seed
        )
        if not self._turns and (settings.turns or not self._labels):
            raise InputError(
                "There is no turn to replay: the test part has no successful conversation. "
                "Supply outcomes or more logs."
            )
        # Named by its contents, so that another split never finds test conversations in its memory.
        identities = sorted((t.scope, t.identity) for t in self._remembered)
        self._memory = open_memory(memory_model, folder / f"memory-{digest(identities, memory_model)[:12]}")
        self._replayer = Replayer(self._model, self._remembered, settings, folder / "answers.jsonl")

    def estimate(self) -> Usage:
        usage = _usage(self._memory.extract_many(self._remembered, dry_run=True))
        usage += _usage(self._judge.extract_many(self._judged, dry_run=True))
        for request in (self._replayer.request(turn, Recall()) for turn in self._turns):
            if not self._replayer.is_answered(request):
                read = 3 * _tokens(request) + 2 * TOKENS_PER_EXAMPLE * self._settings.k
                written = 3 * min(self._replayer.room, 200)
                cost = price(self._model.name, read, written) or 0.0
                usage += Usage(calls=3, input_tokens=read, output_tokens=written, cost=cost)
        return usage

    def run(self, max_cost: float | None, on_progress: OnProgress) -> Evaluation:
        self._model.check()
        budget = _Budget(max_cost, Usage())
        self._extract(
            self._memory, self._remembered, budget, functools.partial(on_progress, "Building the memory")
        )
        results = self._replay(budget, functools.partial(on_progress, "Replaying"))
        outcomes = (
            self._judgements(budget, functools.partial(on_progress, "Judging")) if self._labels else None
        )
        return Evaluation(
            model=self._model.name,
            memory_model=self._memory.admin.model.name,
            settings=self._settings,
            remembered=len(self._remembered),
            outcomes=outcomes,
            usage=budget.usage,
            **(scoring.summarise(results) if results else {}),
        )

    def _extract(
        self,
        memory: EpisodeManager,
        logs: Sequence[Transcript],
        budget: _Budget,
        on_progress: Callable[[int, int], None],
    ) -> None:
        done = memory.extract_many(
            logs, max_cost=budget.left, on_report=lambda _, s: on_progress(s.conversations, len(logs))
        )
        budget.usage += _usage(done)
        if done.stopped:
            raise PausedError(f"{done.stopped} Run the same command again to go on.")
        if done.failed:
            log.warning(
                "%d of %d conversations could not be extracted and count as missing.", done.failed, len(logs)
            )

    def _replay(self, budget: _Budget, on_progress: Callable[[int, int], None]) -> list[TurnResult]:
        cap = None if budget.left is None else CostCap(budget.left)
        meters, results = [Meter(cap=cap) for _ in self._turns], []
        with DaemonPool(self._judge.admin.concurrency) as pool:
            jobs = [
                pool.submit(functools.partial(self._replay_turn, at, meter))
                for at, meter in enumerate(meters)
            ]
            try:
                for job in jobs:
                    results.append(job.result())
                    on_progress(len(results), len(jobs))
            finally:
                for job, meter in zip(jobs, meters, strict=True):
                    job.cancel()
                    meter.stop.set()
        budget.usage = sum((meter.usage for meter in meters), budget.usage)
        return results

    def _replay_turn(self, at: int, meter: Meter) -> TurnResult:
        turn, memory = self._turns[at], self._memory
        scope, user = turn.transcript.scope or DEFAULT_SCOPE, turn.transcript.user
        shown: dict[Arm, Recall] = {
            "none": Recall(),
            "random": self._random(turn, at // TURNS_PER_DRAW),
            "recalled": memory.recall(turn.before, scope=scope, user=user, k=self._settings.k),
        }
        requests = {arm: self._replayer.request(turn, shown[arm]) for arm in ARMS}
        # The plain request goes last: the estimate takes its answer as the sign of a finished turn.
        moves = {arm: self._replayer.answer(requests[arm], meter) for arm in ARMS[::-1]}
        actual = actual_move(turn.actual)
        return TurnResult(
            conversation_id=turn.transcript.identity,
            message=turn.position + 1,
            asked=shorten(turn.before[-1].content, 300),
            actual=shorten(actual.text, 300),
            answers={arm: shorten(moves[arm].text, 300) for arm in ARMS},
            scores={arm: scoring.score(moves[arm], actual, memory.admin.embed) for arm in ARMS},
            tokens={arm: _tokens(requests[arm]) for arm in ARMS},
        )

    def _random(self, turn: Turn, draw: int) -> Recall:
        """Drawn in the order of the logs, since episodes of undated logs sort by when they were stored."""
        pool = [t for t in self._remembered if t.scope == turn.transcript.scope]
        random.Random(f"{self._settings.seed} {draw}").shuffle(pool)
        examples: list[Hit] = []
        for transcript in pool:
            found = self._memory.list(
                scope=transcript.scope, conversation_id=transcript.id, state="active", outcome="success"
            )
            examples += [Hit(**vars(episode)) for episode in found[:1]]
            if len(examples) == self._settings.k:
                break
        return Recall(examples, user=turn.transcript.user)

    def _judgements(self, budget: _Budget, on_progress: Callable[[int, int], None]) -> Judgements:
        self._extract(self._judge, self._judged, budget, on_progress)
        found = {
            t.identity: {e.outcome for e in self._judge.list(scope=t.scope, conversation_id=t.id)}
            for t in self._judged
        }
        return scoring.judge(self._labels, {name: set(outcomes) for name, outcomes in found.items()})


def _tokens(request: Sequence[BaseMessage]) -> int:
    return estimate_tokens("".join(message.text for message in request))


def _usage(summary: Summary) -> Usage:
    return Usage(**summary.model_dump(include=set(Usage.model_fields)))
