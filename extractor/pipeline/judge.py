"""The third stage: a draft gets the transcript's facts and an outcome, and becomes an episode.

The model wrote the prose. Code attaches the facts, and keeps `result` and `avoid` in line with the outcome.
"""

from copy import deepcopy

from extractor.errors import InputError
from extractor.pipeline.extract.recipe import Recipe
from extractor.pipeline.extract.replies import Draft
from extractor.records import Message, Outcome, OutcomeSource, StoredEpisode, Transcript, utc_now
from extractor.records.base import digest, storable
from extractor.records.conversation import Conversation
from extractor.records.episode import QUOTING_WRITERS, Account, Hold
from extractor.sharing.masking import with_personal_phrases
from extractor.sharing.orders import PLANTED, PlantedOrders
from extractor.text import facts
from extractor.text.signals import Kind, Signal, claims_success, doubt_about_success, read_signals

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


def judge_drafts(
    recipe: Recipe,
    conversation: Conversation,
    transcript: Transcript,
    drafts: list[Draft],
    earlier: list[StoredEpisode],
    after: int = 0,
) -> list[StoredEpisode]:
    """One episode for each draft, numbered on `after` the conversation's finished ones.

    A supplied outcome wins over the model's, and that over code's guess.
    """
    messages = transcript.messages
    personal = [phrase for draft in drafts for phrase in draft.personal]
    orders = PlantedOrders(messages if drafts else [], has_owner=conversation.user is not None)
    episodes = []
    for position, draft in enumerate(drafts, after):
        signal = None if draft.outcome else read_signals(messages, draft.first, draft.last)
        if signal and signal.outcome == "failure":
            draft.evidence.insert(0, signal.message)
        episode = _episode(recipe, conversation, transcript, draft, position)
        episode = _as_of_then(episode, earlier, transcript)
        episode = _decided(episode, conversation, draft, signal, recipe.is_small)
        # Models like to end a span at the good news, so the evidence is read up to the next case.
        later = [other.first - 1 for other in drafts if other.first > draft.last]
        episode = _checked(episode, draft, orders, messages, min(later, default=len(messages)))
        episode = _with_metadata(recipe, episode, transcript)
        is_capable = recipe.writes_prose and not recipe.is_small
        episodes.append(with_personal_phrases(episode, personal) if is_capable else episode)
    return episodes


def span_digest(transcript: Transcript, first: int, last: int) -> str:
    return digest(Transcript.model_construct(messages=transcript.messages[first - 1 : last]).spoken())[:16]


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
        account = _stand_in(written, outcome, reason, kind, is_quoted=episode.model == "verbatim")
    elif outcome in ("failure", "partial") and not written.avoid and written.conduct != "sound":
        account = account.model_copy(update={"avoid": general_advice(outcome, reason, kind)})
    elif source == "person" and outcome == "success" and written.conduct == "mistaken":
        account = account.model_copy(update={"conduct": None})
    texts = account.model_dump(include={"result", "avoid", "takeaway"}, exclude=set(episode.edited_fields))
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
        }
        | (_without_dispute(episode) if source in ("person", "supplied") else {})
    )


def needs_rewriting(episode: StoredEpisode) -> bool:
    """Whether a supplied outcome contradicts a model's account, and the model has not been told yet."""
    is_news = episode.outcome_source == "supplied" and episode.told_outcome != episode.outcome
    is_a_models = episode.model not in QUOTING_WRITERS and not episode.is_vouched_for
    return is_news and is_a_models and episode.is_contradicted


def general_advice(outcome: Outcome, reason: str | None, kind: Kind | None) -> str:
    """An `avoid` line for a failure that nobody explained."""
    cause = reason or _RESULT[outcome]
    return f"{cause[0].upper()}{cause[1:].rstrip('.')}. {_INSTEAD.get(kind, _INSTEAD[None])}"


def _episode(
    recipe: Recipe, conversation: Conversation, transcript: Transcript, draft: Draft, position: int
) -> StoredEpisode:
    messages = transcript.messages
    span = (draft.first, draft.last)
    steps = facts.steps(messages, *span)
    tags = transcript.metadata.get("tags")
    return StoredEpisode(
        id=digest(conversation.key, position)[:16],
        conversation_id=conversation.id,
        scope=conversation.scope,
        user=conversation.user,
        kind=recipe.schema.name if recipe.writes_prose else "Episode",
        content=draft.content,
        takeaway=draft.takeaway,
        outcome=draft.outcome or "unknown",
        unaided_outcome=None if conversation.outcome else draft.outcome,
        conduct=draft.conduct,
        told_outcome=conversation.outcome if recipe.writes_prose else None,
        avoid=draft.avoid,
        thoughts_source=facts.thoughts_source(messages, *span) if "thoughts" in draft.content else None,
        first_message=draft.first,
        last_message=draft.last,
        user_turns=facts.user_turns(messages, *span),
        steps=[step.model_copy(update={"detour": step.message in draft.detours}) for step in steps],
        evidence=facts.quotes(messages, draft.evidence, *span),
        tags=[tag for tag in tags if isinstance(tag, str)] if isinstance(tags, list) else [],
        metadata=transcript.metadata,
        occurred_at=conversation.occurred_at,
        recorded_at=utc_now(),
        model=recipe.model.name,
        recipe=recipe.id,
        messages_read=len(messages),
        span_digest=span_digest(transcript, *span),
    )


def _as_of_then(
    episode: StoredEpisode, earlier: list[StoredEpisode], transcript: Transcript
) -> StoredEpisode:
    """A case that was over before the latest turns keeps its date and labels, or an old rule would be new."""
    for then in earlier:
        was_over = then.first_message <= episode.last_message <= then.messages_read < episode.messages_read
        if was_over and then.span_digest == span_digest(transcript, then.first_message, then.last_message):
            kept = then.model_dump(include={"occurred_at", "messages_read", "metadata", "tags"})
            return episode.model_copy(update=kept)
    return episode


def _decided(
    episode: StoredEpisode, conversation: Conversation, draft: Draft, signal: Signal | None, is_small: bool
) -> StoredEpisode:
    outcome = conversation.outcome or (signal.outcome if signal else episode.outcome)
    if is_small:
        # It was told the outcome, and may have written the account of a success all the same.
        result = episode.content.get("result")
        is_rosy = outcome in ("failure", "partial") and isinstance(result, str) and claims_success(result)
        episode = episode.model_copy(update={"outcome": "success" if is_rosy else outcome})
    if conversation.outcome:
        return with_outcome(episode, outcome, "supplied", conversation.outcome_reason)
    if signal:
        return with_outcome(episode, outcome, "signal", signal.reason, signal.kind)
    return with_outcome(episode, outcome, "model" if draft.outcome else "none", None)


def _checked(
    episode: StoredEpisode, draft: Draft, orders: PlantedOrders, messages: list[Message], last: int
) -> StoredEpisode:
    """An episode that code has reason to doubt waits for a person, with the model's words untouched."""
    hold: Hold
    verdict = (episode.outcome_source, episode.outcome, episode.purpose)
    is_models_example = verdict == ("model", "success", "example")
    if orders.are_repeated_by(episode):
        hold, reason = "planted", PLANTED
    elif draft.flaw:
        hold, reason = "ungrounded", f"Not grounded: {draft.flaw}."
    elif is_models_example and (doubt := doubt_about_success(messages, episode.first_message, last)):
        hold, reason = "disputed", f"The outcome is in doubt: {doubt}."
    else:
        return episode
    return episode.model_copy(update={"state": "flagged", "hold": hold, "state_reason": reason})


def _with_metadata(recipe: Recipe, episode: StoredEpisode, transcript: Transcript) -> StoredEpisode:
    computed = {}
    for name, compute in recipe.metadata_fns.items():
        try:
            computed[name] = storable(compute(deepcopy(episode), deepcopy(transcript)))
        except Exception as error:
            raise InputError(f"metadata_fns['{name}'] raised {type(error).__name__}.") from error
    return episode.model_copy(update={"metadata": episode.metadata | computed}) if computed else episode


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
