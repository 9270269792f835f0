"""Decide an episode's outcome, and keep its `result` and `avoid` in line with the decision."""

from extractor.llm.backends import profile_of
from extractor.records import Outcome, OutcomeSource, StoredEpisode
from extractor.records.episode import Account
from extractor.transcripts import phrases
from extractor.transcripts.signals import Kind, Signal

_RESULT: dict[Outcome, str] = {
    "success": "The request was met",
    "partial": "The request was only partly met",
    "failure": "The request was not met",
    "unknown": "It is not known whether the request was met",
}
_INSTEAD: dict[Kind | None, str] = {
    "tool_error": "Read the error and correct the call or take another route; never report it as done.",
    "refusal": "Check what is possible early, and offer the closest alternative before closing.",
    "objection": "Confirm what the user needs and change the approach instead of repeating it.",
    "gave_up": "Ask only for what is needed and reach a concrete offer sooner.",
    None: "Do not repeat these steps as they are; confirm the result with the user before closing.",
}


def judge(
    episode: StoredEpisode,
    signal: Signal | None,
    supplied: Outcome | None,
    reason: str | None,
    trust_model: bool,
) -> StoredEpisode:
    """The order of trust: supplied, hard signals, the model. A weak model comes after any signal."""
    if supplied:
        kind = signal.kind if signal and signal.is_hard else None
        return with_outcome(episode, supplied, "supplied", reason, kind)
    if signal and (signal.is_hard or not trust_model):
        # Trouble at the end does not undo what a capable model saw succeed before it.
        keeps_partial = trust_model and episode.outcome == "partial" and signal.outcome == "failure"
        outcome = episode.outcome if keeps_partial else signal.outcome
        return with_outcome(episode, outcome, "signal", signal.reason, signal.kind)
    return with_outcome(episode, episode.outcome, episode.outcome_source, None)


def with_outcome(
    episode: StoredEpisode,
    outcome: Outcome,
    source: OutcomeSource,
    reason: str | None,
    kind: Kind | None = None,
) -> StoredEpisode:
    """What was first written is kept in `overruled`, and returns if a later outcome agrees with it."""
    result = episode.content.get("result")
    written = episode.overruled or Account(
        outcome=episode.outcome, result=result if isinstance(result, str) else None, avoid=episode.avoid
    )
    content = dict(episode.content)
    if written.result is not None:
        content["result"] = written.result
        if _contradicts(written, outcome, episode.model):
            verdict = f"{_RESULT[outcome]}: {reason.rstrip('.')}." if reason else f"{_RESULT[outcome]}."
            content["result"] = (
                f"{verdict} It ended: {written.result}"
                if not profile_of(episode.model).writes_prose
                else verdict
            )
    avoid = None
    if outcome in ("failure", "partial"):
        cause = reason or _RESULT[outcome]
        avoid = written.avoid if written.outcome in ("failure", "partial") else None
        avoid = avoid or f"{cause[0].upper()}{cause[1:].rstrip('.')}. {_INSTEAD.get(kind, _INSTEAD[None])}"
    if isinstance(content.get("avoid"), str) and avoid:
        content["avoid"] = avoid
    is_changed = written.outcome != outcome or content.get("result", written.result) != written.result
    return episode.model_copy(
        update={
            "content": content,
            "outcome": outcome,
            "outcome_source": source,
            "outcome_reason": reason,
            "avoid": avoid,
            "overruled": written if is_changed else None,
        }
    )


def _contradicts(written: Account, outcome: Outcome, model: str) -> bool:
    profile = profile_of(model)
    if not profile.writes_prose:
        return outcome in ("failure", "partial")
    if (written.outcome == "success") != (outcome == "success"):
        return True
    text = written.result or ""
    is_negative = bool(phrases.NEGATION.search(text) or phrases.REFUSAL.search(text))
    if outcome == "success":
        return profile.is_small and bool(phrases.REFUSAL.search(text)) and not phrases.COMPLETION.search(text)
    # A small model writes a happy ending under any label, in ever new words.
    sounds_done = profile.is_small or bool(phrases.COMPLETION.search(text) or phrases.THANKS.search(text))
    return outcome == "failure" and sounds_done and not is_negative
