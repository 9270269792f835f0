"""What an evaluation is asked to do, what it finds, and how sure its totals are."""

from collections.abc import Mapping, Sequence
from operator import sub
from statistics import fmean
from typing import Any, Literal

import numpy as np
from pydantic import Field

from extractor.recall.result import MAX_STEPS
from extractor.records import Record, Usage
from extractor.sharing import Sharing
from extractor.text.strings import count

RESAMPLES = 4000
FEWEST_CONVERSATIONS = 20
FEWEST_GROUPS = 10
TURNS_SHOWN = 3

Arm = Literal["none", "random", "recalled"]
"""What a turn is shown: nothing, what is recalled at an unrelated moment, or what is recalled for it."""


class Settings(Record):
    """With the logs, these decide which turns are tested and what each is shown."""

    mode: Literal["replay", "block"] = "replay"
    """A model writes the next step, or code looks for it in the recalled block."""
    turns: int = Field(default=100, ge=0)
    only_calls: bool = False
    test_share: float = Field(default=0.3, gt=0, lt=1)
    group_by: str | None = None
    seed: int = 0
    sharing: Sharing = "depersonalised"
    k: int = Field(default=2, ge=1)
    max_steps: int = Field(default=MAX_STEPS, ge=0)
    style: Literal["text", "xml", "messages", "note"] = "text"
    with_random: bool = True
    history_tokens: int | None = Field(default=None, ge=50)
    answer_tokens: int | None = Field(default=None, ge=8)

    @property
    def arms(self) -> list[Arm]:
        used: dict[Arm, bool] = {"none": self.mode == "replay", "random": self.with_random, "recalled": True}
        return [arm for arm in used if used[arm]]


class TurnResult(Record):
    """One tested turn."""

    conversation_id: str
    message: int
    group: str
    """Turns of one group are not independent of each other."""
    has_user: bool
    kind: Literal["reply", "call"]
    asked: str
    actual: str
    answers: dict[Arm, str]
    """What the model wrote or, without a model, the first step that recall suggested."""
    scores: dict[Arm, float]
    tokens: dict[Arm, int]
    """What each arm's block added to the request."""
    suggestions_right: list[bool]
    """For each of recall's next steps, whether it was the real one. Empty in a replay."""

    @property
    def gain(self) -> float:
        return self.scores["recalled"] - self.scores.get("none", 0.0)


class Interval(Record):
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float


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
    by_kind: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For `reply` and `call`: the number of `turns`, and each arm's mean in `scores`."""
    suggestions: dict[str, float] | None = None
    """How recall's next steps did, as shares of all turns: `offered`, `first_right` and `any_right`."""
    verdict: str = ""
    helped: list[TurnResult] = Field(default_factory=list)
    hurt: list[TurnResult] = Field(default_factory=list)
    missed: list[TurnResult] = Field(default_factory=list)
    """A few turns whose block did not hold the real step. Empty in a replay."""
    outcomes: dict[str, int | float] | None = None
    """How the outcomes that were extracted agree with the labels."""
    usage: Usage = Usage()


def summarise(results: Sequence[TurnResult]) -> dict[str, Any]:
    """The fields of an `Evaluation` that come from its turns."""
    arms = list(results[0].scores)
    scores: dict[str, list[float]] = {arm: [turn.scores[arm] for turn in results] for arm in arms}
    gains = {f"recalled_minus_{arm}": list(map(sub, scores["recalled"], scores[arm])) for arm in arms[:-1]}
    groups = [turn.group for turn in results]
    intervals = {name: bootstrap(values, groups) for name, values in (scores | gains).items()}
    tokens = {arm: fmean(turn.tokens[arm] for turn in results) for arm in arms}
    fields: dict[str, Any] = {
        **{name: intervals[name].mean for name in scores},
        "turns": len(results),
        "turns_with_recall": sum(turn.tokens["recalled"] > 0 for turn in results),
        "turns_with_user": sum(turn.has_user for turn in results),
        "intervals": intervals,
        "scores": scores,
        "tokens_added": tokens,
        "by_kind": {},
    }
    for kind in sorted({turn.kind for turn in results}):
        some = [turn.scores for turn in results if turn.kind == kind]
        means = {arm: fmean(one[arm] for one in some) for arm in arms}
        fields["by_kind"][kind] = {"turns": len(some), "scores": means}
    if "none" in arms:
        by_gain = sorted(results, key=lambda turn: turn.gain)
        return fields | {
            "verdict": _too_small(results) or _replay_verdict(intervals),
            "helped": [turn for turn in by_gain[::-1][:TURNS_SHOWN] if turn.gain > 0],
            "hurt": [turn for turn in by_gain[:TURNS_SHOWN] if turn.gain < 0],
        }
    verdict = (
        f"The block held the real next step at {fields['recalled']:.0%} of the turns, "
        f"for {tokens['recalled']:.0f} tokens a turn. {_too_small(results)}"
    )
    if not _too_small(results) and "random" in arms and intervals["recalled_minus_random"].low <= 0:
        verdict += "That is not clearly more than a block for an unrelated moment holds."
    marks = [turn.suggestions_right for turn in results]
    return fields | {
        "verdict": verdict.strip(),
        "missed": [turn for turn in results if not turn.scores["recalled"]][:TURNS_SHOWN],
        "suggestions": {
            "offered": fmean(map(bool, marks)),
            "first_right": fmean(any(one[:1]) for one in marks),
            "any_right": fmean(map(any, marks)),
        },
    }


def _too_small(results: Sequence[TurnResult]) -> str:
    conversations = len({(turn.group, turn.conversation_id) for turn in results})
    groups = len({turn.group for turn in results})
    sizes = ((conversations, "conversation", FEWEST_CONVERSATIONS), (groups, "group", FEWEST_GROUPS))
    for found, noun, fewest in sizes:
        if found < fewest:
            return f"The sample is too small to tell: {count(found, noun)}, and it takes {fewest} or more."
    return ""


def _replay_verdict(intervals: Mapping[str, Interval]) -> str:
    if intervals["recalled_minus_none"].high < 0:
        return "Recalled episodes made the model's next step worse."
    if intervals["recalled_minus_none"].low <= 0:
        return "The sample is too small to tell whether memory helps. Try more --turns."
    if "random" not in intervals:
        return "Recalled episodes beat no examples."
    if intervals["recalled_minus_random"].low <= 0:
        return "Examples help, but the sample is too small to tell whether recalled ones beat random ones."
    return "Recalled episodes beat both no examples and random ones."


def bootstrap(values: Sequence[float], groups: Sequence[str]) -> Interval:
    """The mean and its interval. Whole groups are resampled, since a group's turns are not independent."""
    _, owner = np.unique(groups, return_inverse=True)
    sums, counts = np.bincount(owner, values), np.bincount(owner)
    draws = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[draws].sum(axis=1) / counts[draws].sum(axis=1), [0.025, 0.975])
    return Interval(mean=fmean(values), low=float(low), high=float(high))
