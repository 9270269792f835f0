"""Would memory help on these logs? Test held-out turns with no memory, an unrelated block and their own."""

import csv
import json
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean

from extractor.errors import InputError, ModelError, PausedError
from extractor.evaluation.moves import Move, holds, moves_shown, score
from extractor.evaluation.replay import Addition, Replayer
from extractor.evaluation.results import Arm, Evaluation, Settings, TurnResult, summarise
from extractor.evaluation.tools import Tool, tools_of
from extractor.evaluation.turns import Turn, group_of, sample_turns, split, turns_in
from extractor.llm.failures import UnavailableError
from extractor.llm.meter import CostCap, Meter, estimate_tokens
from extractor.manager import EpisodeManager
from extractor.recall.result import Recall
from extractor.records import DEFAULT_SCOPE, Transcript, Usage
from extractor.records.base import digest
from extractor.text.strings import shorten
from extractor.threads import DaemonPool

TURNS_PER_DRAW = 5
"""One unrelated block serves this many turns in a row, so that its prompt prefix is cached."""
_TEXT_KEPT = 300
_SUCCEEDED = dict.fromkeys(("success", "true", "1", "1.0"), True)
_SUCCEEDED |= dict.fromkeys(("failure", "partial", "false", "0", "0.0"), False)

log = logging.getLogger(__name__)


class Evaluator:
    """One evaluation. All that it stores is under `folder`, from where a second run resumes.

    `open_memory` takes a model's name, or None for the model under test, and a db folder. `labels` say
    whether conversations succeeded, by their ids, for scoring the model's judgement of that.
    """

    def __init__(
        self,
        logs: Sequence[Transcript],
        settings: Settings,
        open_memory: Callable[[str | None, Path], EpisodeManager],
        folder: Path,
        *,
        memory_model: str | None = None,
        labels: Mapping[str, bool] | None = None,
        tools: Sequence[Tool] = (),
        max_cost: float | None = None,
    ) -> None:
        named = (t.model_copy(update={"id": t.identity, "scope": t.scope or DEFAULT_SCOPE}) for t in logs)
        # Of two with one id in one scope, the later counts.
        logs = list({(one.scope, one.id): one for one in named}.values())
        self._settings = settings
        self._max_cost = max_cost
        self._usage = Usage()
        self._labels = labels or {}
        labelled = (one for one in logs if one.id in self._labels)
        self._judged = [one.model_copy(update={"outcome": None, "user": None}) for one in labelled]
        if labels is not None and len({labels[one.identity] for one in self._judged}) < 2:
            raise InputError("The labels must name at least one success and one failure among these logs.")
        if not (settings.turns or self._judged):
            raise InputError("With --turns 0 there is nothing to do, unless you give --labels.")
        # This manager extracts the labelled conversations. It also supplies the model and the redaction.
        self._judge = open_memory(None, folder / "judged")
        self._model = self._judge.components.model
        self._remembered, tested = split(logs, settings) if settings.turns else ([], [])
        self._turns = sample_turns(map(self._judge.components.redacted, tested), settings) if tested else []
        self._moments: dict[str | None, list[Turn]] = defaultdict(list)
        for remembered in self._remembered:
            self._moments[remembered.scope] += turns_in(remembered, settings.only_calls)
        # The folder is named by its contents, so another split never finds test conversations in it.
        contents = digest(sorted((one.scope, one.id, one.user) for one in self._remembered), memory_model)
        self._memory = open_memory(memory_model, folder / f"memory-{contents[:12]}")
        self._vector = cache(lambda text: self._memory.components.index.embed([text])[0])
        scopes = {turn.scope for turn in self._turns}
        by_scope = {scope: tools_of((one for one in logs if one.scope == scope), tools) for scope in scopes}
        self._replayer = Replayer(self._model, by_scope, settings, folder / "answers.jsonl")

    def estimate(self) -> Usage:
        """What `run` would still have to ask of a model."""
        usage = _estimate(self._memory, self._remembered)
        is_built = not usage.calls and any(self._memory.count(scope=turn.scope) for turn in self._turns)
        if is_built:
            self._memory.sharing = self._settings.sharing
        for number, turn in enumerate(self._turns if self._settings.mode == "replay" else ()):
            usage += self._replayer.estimate(turn, self._shown(number)[0] if is_built else None)
        return usage + _estimate(self._judge, self._judged)

    def run(self, on_progress: Callable[[str, int, int], None]) -> Evaluation:
        """`on_progress` takes a stage's name, how much of it is done, and of how much."""
        self._model.check()
        self._memory.sharing = self._settings.sharing
        self._extract(self._memory, self._remembered, partial(on_progress, "Building the memory"))
        results, left_out = self._test_all(partial(on_progress, "Testing turns"))
        if left_out and not results:
            raise ModelError(f"{self._model.name} answered no turn: {left_out.most_common(1)[0][0]}")
        self._extract(self._judge, self._judged, partial(on_progress, "Judging"))
        return Evaluation(
            model=self._model.name,
            memory_model=self._memory.components.model.name,
            settings=self._settings,
            remembered=len(self._remembered),
            left_out=left_out,
            outcomes=self._agreement_with_labels() if self._judged else None,
            usage=self._usage,
            **(summarise(results) if results else {}),
        )

    @property
    def _dollars_left(self) -> float | None:
        return None if self._max_cost is None else max(self._max_cost - self._usage.cost, 0.0)

    def _extract(
        self, memory: EpisodeManager, logs: Sequence[Transcript], on_progress: Callable[[int, int], None]
    ) -> None:
        done = memory.extract_many(
            logs,
            max_cost=self._dollars_left,
            on_report=lambda _, so_far: on_progress(so_far.conversations, len(logs)),
        )
        self._usage += Usage(**done.model_dump(include=set(Usage.model_fields)))
        if done.stopped:
            raise PausedError(f"{done.stopped} Run the same command again to go on.")
        if done.failed:
            log.warning("%d of %d conversations could not be extracted.", done.failed, len(logs))

    def _test_all(self, on_progress: Callable[[int, int], None]) -> tuple[list[TurnResult], Counter[str]]:
        """The results, and how many turns were left out for each reason."""
        cap = None if self._dollars_left is None else CostCap(self._dollars_left)
        meters = [Meter(cap=cap) for _ in self._turns]
        results, left_out = [], Counter[str]()
        threads = self._judge.components.jobs.concurrency if self._settings.mode == "replay" else 1
        with DaemonPool(threads) as pool:
            jobs = [pool.submit(partial(self._test, at, meter)) for at, meter in enumerate(meters)]
            try:
                for done, job in enumerate(jobs, 1):
                    error = job.exception()
                    if isinstance(error, PausedError | UnavailableError):
                        raise PausedError(f"{error} The answers so far are saved: run it again to go on.")
                    if isinstance(error, ModelError):
                        left_out[str(error)] += 1
                    else:
                        results.append(job.result())
                    on_progress(done, len(jobs))
            finally:
                for job, meter in zip(jobs, meters, strict=True):
                    job.cancel()
                    meter.stop.set()
        self._usage = sum((meter.usage for meter in meters), self._usage)
        return results, left_out

    def _test(self, number: int, meter: Meter) -> TurnResult:
        turn = self._turns[number]
        shown, found = self._shown(number)

        def cosine(one: str, other: str) -> float:
            return float(self._vector(one) @ self._vector(other))

        suggested = []
        if self._settings.mode == "replay":
            moves = self._replayer.moves(turn, shown, meter)
            scores = {arm: max(score(moves[arm], real, cosine) for real in turn.actual) for arm in moves}
        else:
            suggested = [Move(reply=s.text, tool=s.tool, arguments=s.arguments) for s in found.next_steps]
            moves = {"recalled": suggested[0] if suggested else Move(reply="(none)")}
            scores = {arm: float(holds(moves_shown(shown[arm].text), turn.actual, cosine)) for arm in shown}
        asked = next(message for message in reversed(turn.before) if message.role in ("user", "tool"))
        return TurnResult(
            conversation_id=turn.transcript.identity,
            message=turn.position + 1,
            group=group_of(turn.transcript, self._settings.group_by),
            has_user=turn.transcript.user is not None,
            kind="call" if turn.actual[0].tool else "reply",
            asked=shorten(asked.content, _TEXT_KEPT),
            actual=shorten(turn.actual[0].text, _TEXT_KEPT),
            answers={arm: shorten(move.text, _TEXT_KEPT) for arm, move in moves.items()},
            scores=scores,
            tokens={arm: estimate_tokens(added.text) for arm, added in shown.items()},
            suggestions_right=[holds([move], turn.actual, cosine) for move in suggested],
        )

    def _shown(self, number: int) -> tuple[dict[Arm, Addition], Recall]:
        """What each arm adds to the request for a turn of the sample, and the turn's own recall."""
        settings, turn = self._settings, self._turns[number]

        # It is for the tested conversation's user in every arm, so that the db's sharing holds.
        ask = partial(self._memory.recall, scope=turn.scope, user=turn.transcript.user, record=False)

        def recall(moment: Turn) -> Recall:
            return ask(moment.before, k=settings.k, conversation_id=moment.transcript.id)

        found: dict[Arm, Recall] = {"none": Recall(), "random": Recall(), "recalled": recall(turn)}
        if settings.with_random and (moments := self._moments[turn.scope]):
            draw = random.Random(f"{settings.seed} {number // TURNS_PER_DRAW}")
            found["random"] = recall(draw.choice(moments))
        return {arm: _in_style(found[arm], settings) for arm in settings.arms}, found["recalled"]

    def _agreement_with_labels(self) -> dict[str, int | float]:
        good: list[set[str]] = []
        bad: list[set[str]] = []
        for one in self._judged:
            episodes = self._judge.list(scope=one.scope, conversation_id=one.id)
            (good if self._labels[one.identity] else bad).append({episode.outcome for episode in episodes})
        kept = fmean("success" in outcomes for outcomes in good)
        caught = fmean(bool(outcomes & {"failure", "partial"}) for outcomes in bad)
        return {
            "conversations": len(self._judged),
            "successes_kept": kept,
            "failures_caught": caught,
            "failures_stored_as_successes": fmean(outcomes == {"success"} for outcomes in bad),
            "balanced_accuracy": (kept + caught) / 2,
        }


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


def _estimate(memory: EpisodeManager, logs: Sequence[Transcript]) -> Usage:
    if not memory.components.model.profile.writes_prose:
        return Usage()
    return Usage(**memory.extract_many(logs, dry_run=True).model_dump(include=set(Usage.model_fields)))


def _in_style(found: Recall, settings: Settings) -> Addition:
    if settings.style == "note":
        return Addition(after_history=found.as_note())
    if settings.style != "messages":
        return Addition(found.as_prompt(max_steps=settings.max_steps, format=settings.style))
    messages = found.as_messages(max_steps=settings.max_steps)
    return Addition(messages[0].text, messages[1:]) if messages else Addition()
