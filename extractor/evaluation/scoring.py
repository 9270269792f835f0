"""Score a predicted step against the real one, and say how sure the totals are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from extractor.evaluation.results import ARMS, Interval, Judgements, Move, TurnResult
from extractor.text import count

RESAMPLES = 4000
FEWEST_CONVERSATIONS = 20
SHOWN = 3


def score(predicted: Move, actual: Move, embed: Callable[[Sequence[str]], Any]) -> float:
    """From 0 to 1. A call earns half for its tool and half for its arguments; a reply, its similarity."""
    if actual.tool or predicted.tool:
        if predicted.tool != actual.tool:
            return 0.0
        names = actual.arguments.keys() | predicted.arguments.keys()
        same = sum(str(predicted.arguments.get(name)) == str(actual.arguments.get(name)) for name in names)
        return 0.5 + 0.5 * (same / len(names) if names else 1.0)
    if not predicted.reply:
        return 0.0
    one, other = embed([predicted.reply, actual.reply])
    return min(max(float(one @ other), 0.0), 1.0)


def summarise(results: Sequence[TurnResult]) -> dict[str, Any]:
    """The fields of an `Evaluation` that come from its turns."""
    columns: dict[str, list[float]] = {arm: [result.scores[arm] for result in results] for arm in ARMS}
    for other in ("none", "random"):
        columns[f"recalled_minus_{other}"] = [
            a - b for a, b in zip(columns["recalled"], columns[other], strict=True)
        ]
    conversations = [result.conversation_id for result in results]
    intervals = {name: bootstrap(values, conversations) for name, values in columns.items()}
    by_gain = sorted(results, key=lambda result: result.gain)
    return {
        **{arm: intervals[arm].mean for arm in ARMS},
        "turns": len(results),
        "turns_with_recall": sum(result.tokens["recalled"] > result.tokens["none"] for result in results),
        "intervals": intervals,
        "scores": {arm: columns[arm] for arm in ARMS},
        "tokens_added": {
            arm: float(np.mean([r.tokens[arm] - r.tokens["none"] for r in results])) for arm in ARMS
        },
        "verdict": _verdict(intervals, len(set(conversations))),
        "helped": [result for result in by_gain[::-1][:SHOWN] if result.gain > 0],
        "hurt": [result for result in by_gain[:SHOWN] if result.gain < 0],
    }


def judge(labels: Mapping[str, bool], found: Mapping[str, set[str]]) -> Judgements:
    """`labels` says whether each conversation succeeded; `found` holds its episodes' outcomes."""
    good, bad = (
        [found.get(name, set()) for name, won in labels.items() if won == side] for side in (True, False)
    )
    kept = float(np.mean(["success" in outcomes for outcomes in good]))
    caught = float(np.mean([bool(outcomes & {"failure", "partial"}) for outcomes in bad]))
    return Judgements(
        conversations=len(labels),
        successes_kept=kept,
        failures_caught=caught,
        failures_stored_as_successes=float(np.mean([outcomes == {"success"} for outcomes in bad])),
        balanced_accuracy=(kept + caught) / 2,
    )


def bootstrap(values: Sequence[float], conversations: Sequence[str]) -> Interval:
    """Whole conversations are resampled, since turns of one are not independent."""
    _, owner = np.unique(conversations, return_inverse=True)
    sums, counts = np.bincount(owner, values), np.bincount(owner)
    draws = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[draws].sum(axis=1) / counts[draws].sum(axis=1), [0.025, 0.975])
    return Interval(mean=float(np.mean(values)), low=float(low), high=float(high))


def _verdict(intervals: Mapping[str, Interval], conversations: int) -> str:
    over_none, over_random = intervals["recalled_minus_none"], intervals["recalled_minus_random"]
    if conversations < FEWEST_CONVERSATIONS:
        return (
            f"The sample is too small to tell: {count(conversations, 'conversation')}, and it takes "
            f"{FEWEST_CONVERSATIONS} or more."
        )
    if over_none.high < 0:
        return "Recalled episodes made the model's next step worse."
    if over_none.low <= 0:
        return (
            "The sample is too small to tell whether memory helps: the interval includes zero. Try "
            "more --turns."
        )
    if over_random.low <= 0:
        return "Examples help, but the sample is too small to tell whether recalled ones beat random ones."
    return "Recalled episodes beat both no examples and random ones."
