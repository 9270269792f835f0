"""What an evaluation is asked to do, what it finds, and how sure its totals are."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

import numpy as np
from pydantic import Field

from extractor.recall.result import MAX_STEPS
from extractor.records import Record, Usage
from extractor.sharing import Sharing
from extractor.text.strings import count

Mode = Literal["replay", "block"]
"""A model writes the next step, or code looks for it in the recalled block."""

Style = Literal["text", "xml", "messages", "note"]

Arm = Literal["none", "random", "recalled"]
"""What a turn is shown: nothing, what is recalled at an unrelated moment, or what is recalled for it."""

DEFAULT_TURNS: dict[Mode, int] = {"replay": 100, "block": 200}


class Settings(Record):
    """With the logs, these decide which turns are tested and what each is shown."""

    mode: Mode = "replay"
    turns: int = Field(default=DEFAULT_TURNS["replay"], ge=0)
    only_calls: bool = False
    test_share: float = Field(default=0.3, gt=0, lt=1)
    group_by: str | None = None
    seed: int = 0
    sharing: Sharing = "depersonalised"
    k: int = Field(default=2, ge=1)
    max_steps: int = Field(default=MAX_STEPS, ge=0)
    style: Style = "text"
    with_random: bool = True
    history_tokens: int | None = Field(default=None, ge=50)
    answer_tokens: int | None = Field(default=None, ge=8)

    @property
    def arms(self) -> list[Arm]:
        arms: list[Arm] = ["none"] if self.mode == "replay" else []
        if self.with_random:
            arms.append("random")
        return [*arms, "recalled"]


StepKind = Literal["reply", "call"]


class TurnResult(Record):
    """One tested turn."""

    conversation_id: str
    message: int
    group: str
    """Turns of one group are not independent of each other."""
    kind: StepKind
    asked: str
    actual: str
    answers: dict[Arm, str]
    """What the model wrote or, without a model, the first step that recall suggested."""
    scores: dict[Arm, float]
    tokens: dict[Arm, int]
    """What each arm's block added to the request."""
    suggestions_right: list[bool] = Field(default_factory=list)
    """For each of recall's next steps, whether it was the real one. Empty in a replay."""

    @property
    def gain(self) -> float:
        return self.scores["recalled"] - self.scores.get("none", 0.0)


class Interval(Record):
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float


class KindScores(Record):
    """The mean scores of the replies, or of the tool calls."""

    turns: int
    scores: dict[Arm, float]


class Suggestions(Record):
    """How recall's next steps did. Each figure is a share of all turns."""

    offered: float
    first_right: float
    any_right: float


class Judgements(Record):
    """Outcomes as extracted, against labels."""

    conversations: int
    successes_kept: float
    failures_caught: float
    failures_stored_as_successes: float
    balanced_accuracy: float


class Evaluation(Record):
    """The whole result. Without a model, an arm's score is the share of blocks that held the real step."""

    model: str
    memory_model: str
    settings: Settings
    remembered: int
    turns: int = 0
    turns_with_recall: int = 0
    turns_with_user: int = 0
    left_out: dict[str, int] = Field(default_factory=dict)
    """For each reason, the number of turns that the model did not answer. No arm counts them."""
    none: float | None = None
    random: float | None = None
    recalled: float | None = None
    intervals: dict[str, Interval] = Field(default_factory=dict)
    """For each arm, and for `recalled_minus_none` and `recalled_minus_random`, paired by turn."""
    scores: dict[Arm, list[float]] = Field(default_factory=dict)
    """Turn by turn, in an order that depends only on the logs and the seed, so that two runs pair up."""
    tokens_added: dict[Arm, float] = Field(default_factory=dict)
    by_kind: dict[StepKind, KindScores] = Field(default_factory=dict)
    suggestions: Suggestions | None = None
    verdict: str = ""
    helped: list[TurnResult] = Field(default_factory=list)
    hurt: list[TurnResult] = Field(default_factory=list)
    missed: list[TurnResult] = Field(default_factory=list)
    """A few turns whose block did not hold the real step. Empty in a replay."""
    outcomes: Judgements | None = None
    usage: Usage = Usage()


RESAMPLES = 4000
FEWEST_CONVERSATIONS = 20
FEWEST_GROUPS = 10
TURNS_SHOWN = 3


def summarise(results: Sequence[TurnResult]) -> dict[str, Any]:
    """The fields of an `Evaluation` that come from its turns."""
    arms = list(results[0].scores)
    columns: dict[str, list[float]] = {arm: [result.scores[arm] for result in results] for arm in arms}
    for other in (arm for arm in arms if arm != "recalled"):
        columns[f"recalled_minus_{other}"] = [r.scores["recalled"] - r.scores[other] for r in results]
    groups = [result.group for result in results]
    intervals = {name: bootstrap(values, groups) for name, values in columns.items()}
    fields: dict[str, Any] = {
        **{str(arm): intervals[arm].mean for arm in arms},
        "turns": len(results),
        "turns_with_recall": sum(result.tokens["recalled"] > 0 for result in results),
        "intervals": intervals,
        "scores": {arm: columns[arm] for arm in arms},
        "tokens_added": {arm: fmean(result.tokens[arm] for result in results) for arm in arms},
        "by_kind": _by_kind(results, arms),
    }
    if "none" in arms:
        return fields | _replay_fields(results, intervals)
    return fields | _block_fields(results, intervals)


def _by_kind(results: Sequence[TurnResult], arms: Sequence[Arm]) -> dict[StepKind, KindScores]:
    kinds: dict[StepKind, list[TurnResult]] = {}
    for result in results:
        kinds.setdefault(result.kind, []).append(result)
    return {
        kind: KindScores(turns=len(some), scores={arm: fmean(r.scores[arm] for r in some) for arm in arms})
        for kind, some in sorted(kinds.items())
    }


def _replay_fields(results: Sequence[TurnResult], intervals: Mapping[str, Interval]) -> dict[str, Any]:
    by_gain = sorted(results, key=lambda result: result.gain)
    return {
        "verdict": _too_small(results) or _replay_verdict(intervals),
        "helped": [result for result in by_gain[::-1][:TURNS_SHOWN] if result.gain > 0],
        "hurt": [result for result in by_gain[:TURNS_SHOWN] if result.gain < 0],
    }


def _block_fields(results: Sequence[TurnResult], intervals: Mapping[str, Interval]) -> dict[str, Any]:
    tokens = fmean(result.tokens["recalled"] for result in results)
    finding = (
        f"The block held the real next step at {intervals['recalled'].mean:.0%} of the turns, "
        f"for {tokens:.0f} tokens a turn."
    )
    caveat = _too_small(results)
    if not caveat and "random" in intervals and intervals["recalled_minus_random"].low <= 0:
        caveat = "That is not clearly more than a block for an unrelated moment holds."
    marks = [result.suggestions_right for result in results]
    return {
        "verdict": f"{finding} {caveat}".strip(),
        "missed": [result for result in results if not result.scores["recalled"]][:TURNS_SHOWN],
        "suggestions": Suggestions(
            offered=fmean(bool(one) for one in marks),
            first_right=fmean(any(one[:1]) for one in marks),
            any_right=fmean(any(one) for one in marks),
        ),
    }


def _too_small(results: Sequence[TurnResult]) -> str:
    conversations = len({(result.group, result.conversation_id) for result in results})
    groups = len({result.group for result in results})
    sizes = ((conversations, "conversation", FEWEST_CONVERSATIONS), (groups, "group", FEWEST_GROUPS))
    for found, noun, fewest in sizes:
        if found < fewest:
            return f"The sample is too small to tell: {count(found, noun)}, and it takes {fewest} or more."
    return ""


def _replay_verdict(intervals: Mapping[str, Interval]) -> str:
    over_none = intervals["recalled_minus_none"]
    if over_none.high < 0:
        return "Recalled episodes made the model's next step worse."
    if over_none.low <= 0:
        return (
            "The sample is too small to tell whether memory helps: the interval includes zero. "
            "Try more --turns."
        )
    if "random" not in intervals:
        return "Recalled episodes beat no examples."
    if intervals["recalled_minus_random"].low <= 0:
        return "Examples help, but the sample is too small to tell whether recalled ones beat random ones."
    return "Recalled episodes beat both no examples and random ones."


def bootstrap(values: Sequence[float], groups: Sequence[str]) -> Interval:
    """The mean and its interval. Whole groups are resampled, since a group's turns are not independent."""
    _, owner = np.unique(groups, return_inverse=True)
    sums = np.bincount(owner, values)
    counts = np.bincount(owner)
    draws = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[draws].sum(axis=1) / counts[draws].sum(axis=1), [0.025, 0.975])
    return Interval(mean=fmean(values), low=float(low), high=float(high))


def judge(cases: Sequence[tuple[bool, set[str]]]) -> Judgements:
    """Each case says whether a conversation really succeeded, and gives its episodes' outcomes."""
    good = [outcomes for succeeded, outcomes in cases if succeeded]
    bad = [outcomes for succeeded, outcomes in cases if not succeeded]
    kept = fmean("success" in outcomes for outcomes in good)
    caught = fmean(bool(outcomes & {"failure", "partial"}) for outcomes in bad)
    return Judgements(
        conversations=len(cases),
        successes_kept=kept,
        failures_caught=caught,
        failures_stored_as_successes=fmean(outcomes == {"success"} for outcomes in bad),
        balanced_accuracy=(kept + caught) / 2,
    )
