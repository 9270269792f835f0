"""What memory does on live traffic: the conversations that had it, against those that were held out."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from cachetools import LRUCache, cached

from extractor.errors import DamagedError
from extractor.records import Filters, Record
from extractor.storage.arms import ArmRows, Trial
from extractor.storage.catalog import Catalog
from extractor.text.strings import count
from extractor.text.tools import tool_uses

FEWEST = 30
"""The people with a known outcome that each arm needs for a verdict."""
TRANSCRIPTS_READ = 300
_Z = 1.96

OutcomeKind = Literal["supplied", "judged", "mixed", "none"]
Finding = Literal["no_holdout", "too_small", "unclear", "helps", "hurts"]

_KINDS: dict[OutcomeKind, str] = {
    "supplied": "It counts only the outcomes that you supplied.",
    "judged": "The outcomes are the memory's own judgements, which can miss a wrong action. Supply yours.",
    "mixed": "Too few outcomes were supplied, so the memory's own judgements stand in for the rest.",
    "none": "No outcome is known yet.",
}

log = logging.getLogger(__name__)


class ArmResult(Record):
    """One arm. The last three are means for a conversation."""

    conversations: int
    with_outcome: int
    people: int
    """Those behind `with_outcome`. A conversation without a user counts as one."""
    success_rate: float | None
    interval: tuple[float, float] | None
    turns: float | None
    tool_errors: float | None
    tokens_added: float | None


class Impact(Record):
    """`difference` is the success rate with memory, less that without, and `interval` its 95% bounds."""

    with_memory: ArmResult
    held_out: ArmResult
    outcomes: OutcomeKind
    difference: float | None
    interval: tuple[float, float] | None
    finding: Finding

    @property
    def rows(self) -> list[tuple[str, str, str]]:
        """Each figure's name, and its value with memory and without."""
        given, held = _cells(self.with_memory), _cells(self.held_out)
        return [(name, given[name], held[name]) for name in given]

    @property
    def verdict(self) -> str:
        if self.finding == "no_holdout":
            return "No conversation ran with a holdout. Give the middleware or the tracker holdout=0.1."
        if self.finding == "too_small" or self.interval is None or self.difference is None:
            fewest = count(min(self.with_memory.people, self.held_out.people), "user")
            return (
                f"The sample is too small to tell: one arm has outcomes from {fewest}, "
                f"and each needs {FEWEST}. {_KINDS[self.outcomes]}"
            )
        low, high = (f"{100 * bound:+.1f}" for bound in self.interval)
        finding = {
            "helps": "Memory helps.",
            "hurts": "Memory hurts.",
            "unclear": "The sample is too small to tell this from no effect.",
        }[self.finding]
        change = (
            f"With memory, success is {100 * self.difference:+.1f} points (95% interval {low} to {high})."
        )
        return f"{change} {finding} {_KINDS[self.outcomes]}"


def measure_impact(catalog: Catalog, filters: Filters) -> Impact:
    """Compare the arms within the filters' scope and period."""
    with catalog.read() as transaction:
        trials = transaction.rows(ArmRows).trials(filters)
    arms = [[trial for trial in trials if trial.held_out == held_out] for held_out in (False, True)]
    kind = _kind_of_outcomes(arms)
    given, held = (_arm_result(catalog, arm, kind) for arm in arms)
    difference, interval = _difference(given, held)
    finding: Finding = "unclear"
    if interval is None or min(given.people, held.people) < FEWEST:
        finding = "too_small" if trials else "no_holdout"
    elif interval[0] > 0 or interval[1] < 0:
        finding = "helps" if interval[0] > 0 else "hurts"
    return Impact(
        with_memory=given,
        held_out=held,
        outcomes=kind,
        difference=difference,
        interval=interval,
        finding=finding,
    )


def _kind_of_outcomes(arms: Sequence[Sequence[Trial]]) -> OutcomeKind:
    supplied = [{trial.person for trial in arm if trial.supplied} for arm in arms]
    has_judged = any(trial.judged is not None and not trial.supplied for arm in arms for trial in arm)
    if not any(supplied):
        return "judged" if has_judged else "none"
    return "mixed" if has_judged and min(map(len, supplied)) < FEWEST else "supplied"


def _arm_result(catalog: Catalog, trials: Sequence[Trial], kind: OutcomeKind) -> ArmResult:
    known = [
        (trial, trial.supplied == "success" if trial.supplied else bool(trial.judged))
        for trial in trials
        if trial.supplied or (kind != "supplied" and trial.judged is not None)
    ]
    rate, interval = _success_rate(known) if known else (None, None)
    sample = list(filter(None, (_turns_and_errors(catalog, one) for one in trials[:TRANSCRIPTS_READ])))
    return ArmResult(
        conversations=len(trials),
        with_outcome=len(known),
        people=len({trial.person for trial, _ in known}),
        success_rate=rate,
        interval=interval,
        turns=fmean(turns for turns, _ in sample) if sample else None,
        tool_errors=fmean(errors for _, errors in sample) if sample else None,
        tokens_added=fmean(trial.tokens for trial in trials) if trials else None,
    )


# The overview page asks again on every visit.
@cached(LRUCache(20 * TRANSCRIPTS_READ), lambda _, trial: (trial.key, trial.content_hash), threading.Lock())
def _turns_and_errors(catalog: Catalog, trial: Trial) -> tuple[int, int] | None:
    try:
        with catalog.read() as transaction:
            transcript = transaction.transcripts.get(trial.key)
    except DamagedError as error:
        log.warning("%s", error)
        return None
    messages = transcript.messages if transcript else []
    errors = sum(use.failed for use in tool_uses(messages, 1, len(messages)))
    return (sum(message.role == "user" for message in messages), errors) if messages else None


def _success_rate(known: Sequence[tuple[Trial, bool]]) -> tuple[float, tuple[float, float]]:
    """The rate with Wilson's interval, for the number of independent conversations that these are worth."""
    # Weighted by the chance of its arm, or a share that changed over time would pass for an effect.
    weights = [1 / (trial.holdout if trial.held_out else 1 - trial.holdout) for trial, _ in known]
    rate = fmean([succeeded for _, succeeded in known], weights)
    # A user stays in one arm, and their conversations tend to end alike.
    residuals: dict[str, float] = defaultdict(float)
    for (trial, succeeded), weight in zip(known, weights, strict=True):
        residuals[trial.person] += weight * (succeeded - rate)
    variance = sum(residual**2 for residual in residuals.values()) / sum(weights) ** 2
    worth = min(rate * (1 - rate) / variance, len(known)) if variance > 1e-12 else len(residuals)
    spread = _Z**2 / worth
    middle = (rate + spread / 2) / (1 + spread)
    half = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return rate, (max(middle - half, 0), min(middle + half, 1))


def _difference(given: ArmResult, held: ArmResult) -> tuple[float | None, tuple[float, float] | None]:
    """Newcombe's interval, which holds for small arms and for rates near 0 or 1."""
    if given.success_rate is None or held.success_rate is None or not (given.interval and held.interval):
        return None, None
    difference = given.success_rate - held.success_rate
    below = math.hypot(given.success_rate - given.interval[0], held.interval[1] - held.success_rate)
    above = math.hypot(given.interval[1] - given.success_rate, held.success_rate - held.interval[0])
    return difference, (difference - below, difference + above)


def _cells(arm: ArmResult) -> dict[str, str]:
    def written(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    return {
        "Conversations": f"{arm.conversations:,}",
        "With a known outcome": f"{arm.with_outcome:,}",
        "Success rate": written(arm.success_rate, ".1%"),
        "95% interval": f"{arm.interval[0]:.1%} to {arm.interval[1]:.1%}" if arm.interval else "-",
        "User turns, mean": written(arm.turns, ".1f"),
        "Tool errors, mean": written(arm.tool_errors, ".2f"),
        "Tokens added, mean": written(arm.tokens_added, ",.0f"),
    }
