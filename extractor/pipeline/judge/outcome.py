"""Decide an episode's outcome, and keep its `result` and `avoid` in line with the decision."""

from extractor.llm.backends import profile_of
from extractor.records import Outcome, OutcomeSource, StoredEpisode
from extractor.records.episode import QUOTING_WRITERS, Account
from extractor.text.signals import Kind

DISPUTED = "The outcome is in doubt"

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
    "circling": "Explain it another way, or in smaller steps, once the same answer comes back twice.",
    None: "Do not handle it the same way; confirm the result with the user before closing.",
}


def with_outcome(
    episode: StoredEpisode,
    outcome: Outcome,
    source: OutcomeSource,
    reason: str | None,
    kind: Kind | None = None,
) -> StoredEpisode:
    """The episode with this outcome, and with a `result` and an `avoid` that agree with it.

    What was first written is kept in `overruled`, and returns if a later outcome agrees with it.
    What a person wrote is never changed.
    """
    written = episode.overruled or _account_of(episode)
    account = written.model_copy(update={"outcome": outcome})
    if written.is_contradicted_by(outcome):
        is_quoted = not profile_of(episode.model).writes_prose
        account = _stand_in(written, outcome, reason, kind, is_quoted)
    elif outcome in ("failure", "partial") and not written.avoid and written.conduct != "sound":
        account = account.model_copy(update={"avoid": general_advice(outcome, reason, kind)})
    elif source == "person" and outcome == "success" and written.conduct == "mistaken":
        account = account.model_copy(update={"conduct": None})
    edited = edited_fields_of(episode)
    texts = {"result": account.result, "avoid": account.avoid, "takeaway": account.takeaway}
    texts = {name: text for name, text in texts.items() if name not in edited}
    content = {
        name: (texts[name] or "") if name in texts and isinstance(value, str) else value
        for name, value in episode.content.items()
    }
    is_own_verdict = episode.outcome_source == "model"
    return episode.model_copy(
        update={
            "content": content,
            "outcome": outcome,
            "outcome_source": source,
            "outcome_reason": reason,
            "conduct": account.conduct,
            "avoid": texts.get("avoid", episode.avoid),
            "takeaway": texts.get("takeaway", episode.takeaway),
            "overruled": None if account == written else written,
            "unaided_outcome": episode.outcome if is_own_verdict else episode.unaided_outcome,
            "edited_fields": edited,
        }
        | (_without_dispute(episode) if source in ("person", "supplied") else {})
    )


def needs_rewriting(episode: StoredEpisode) -> bool:
    """Whether a supplied outcome contradicts a model's account, and the model has not been told yet."""
    return (
        episode.outcome_source == "supplied"
        and episode.is_contradicted
        and episode.told_outcome != episode.outcome
        and episode.model not in QUOTING_WRITERS
        and not episode.is_vouched_for
    )


def _without_dispute(episode: StoredEpisode) -> dict[str, str | None]:
    """The changes that end a doubt about the model's outcome, once somebody who knows has spoken."""
    if episode.hold == "disputed":
        return {"state": "active", "hold": None, "state_reason": None}
    return {"lifted_hold": None, "lifted_flag": None} if episode.lifted_hold == "disputed" else {}


def _account_of(episode: StoredEpisode) -> Account:
    texts = {name: value for name, value in episode.content.items() if isinstance(value, str)}
    return Account(
        outcome=episode.outcome,
        result=texts.get("result"),
        avoid=episode.avoid or texts.get("avoid") or None,
        takeaway=episode.takeaway or texts.get("takeaway") or None,
        conduct=episode.conduct,
    )


def _stand_in(
    written: Account, outcome: Outcome, reason: str | None, kind: Kind | None, is_quoted: bool
) -> Account:
    """What code can say in place of an account that turned out to be wrong."""
    result = f"{_RESULT[outcome]}: {reason.rstrip('.')}." if reason else f"{_RESULT[outcome]}."
    if is_quoted:
        result = (written.result or "") if outcome == "success" else f"{result} It ended: {written.result}"
    avoid = None if outcome == "success" else general_advice(outcome, reason, kind)
    return Account(outcome=outcome, result=result, avoid=avoid)


def general_advice(outcome: Outcome, reason: str | None, kind: Kind | None) -> str:
    """An `avoid` line for a failure that nobody explained."""
    cause = reason or _RESULT[outcome]
    return f"{cause[0].upper()}{cause[1:].rstrip('.')}. {_INSTEAD.get(kind, _INSTEAD[None])}"


def edited_fields_of(episode: StoredEpisode) -> list[str]:
    """The first release noted only that an episode was edited, so any of its texts may be a person's."""
    if not episode.edited or episode.edited_fields or episode.overruled:
        return episode.edited_fields
    texts = {"result": episode.content.get("result"), "avoid": episode.avoid}
    return [name for name, text in texts.items() if text]
