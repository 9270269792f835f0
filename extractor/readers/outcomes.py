"""Ratings and scores as outcomes, only where their meaning is beyond doubt."""

from collections.abc import Iterable

from extractor.readers.values import as_word, snake_case
from extractor.records import Outcome

_WORDS: dict[Outcome, str] = {
    "success": "success successful succeeded resolved pass passed correct good positive satisfied thumbs_up",
    "partial": "partial partially_resolved partially_correct",
    "failure": "failure failed fail unresolved unsuccessful incorrect bad negative unsatisfied thumbs_down",
    "unknown": "unknown",
}
_OUTCOMES = {word: outcome for outcome, words in _WORDS.items() for word in words.split()}

_YES_OR_NO_SCORES = frozenset(
    {"success", "task_success", "resolved", "correct", "correctness", "passed", "pass", "task_completed"}
    | {"goal_achieved", "thumbs", "thumbs_up", "user_thumbs", "helpful", "outcome"}
)
# For these, a 1 could mean yes or the worst of five stars, so only words and booleans count.
_OPINION_SCORES = frozenset(
    {"user_feedback", "feedback", "user_score", "user_rating", "rating", "satisfaction", "helpfulness"}
)


def outcome_named(value: object) -> Outcome | None:
    if isinstance(value, bool):
        return "success" if value else "failure"
    word = snake_case(value) if isinstance(value, str) else ""
    return outcome_named(word == "true") if word in ("true", "false") else _OUTCOMES.get(word)


def outcome_of_stars(rating: object) -> Outcome | None:
    """A satisfaction rating from 1 to 5. The middle says nothing about whether the case was solved."""
    by_stars: dict[str, Outcome] = {"1": "failure", "2": "failure", "4": "success", "5": "success"}
    return by_stars.get(as_word(str(rating)).removesuffix(".0"))


def outcome_of_scores(scores: Iterable[tuple[str, object]]) -> Outcome | None:
    """What the scores that judge the whole result agree on. Toxicity, latency and the like do not count."""
    verdicts = {_verdict(snake_case(name), value) for name, value in scores} - {None}
    return verdicts.pop() if len(verdicts) == 1 else None


def _verdict(name: str, value: object) -> Outcome | None:
    if name in _YES_OR_NO_SCORES and value in (0, 1):
        return outcome_named(value == 1)
    return outcome_named(value) if name in _YES_OR_NO_SCORES or name in _OPINION_SCORES else None
