"""Turn drafts into episodes: the model wrote the prose, and code attaches the facts."""

from extractor.errors import InputError
from extractor.pipeline.extract.draft import Draft
from extractor.pipeline.extract.recipe import Recipe
from extractor.pipeline.judge.outcome import DISPUTED, with_outcome
from extractor.records import Message, Outcome, StoredEpisode, Transcript, utc_now
from extractor.records.base import digest, storable
from extractor.records.conversation import Conversation
from extractor.sharing import with_personal_phrases
from extractor.text import facts
from extractor.text.signals import Signal, claims_success, doubt_about_success, read_signals


def judge_drafts(
    recipe: Recipe, conversation: Conversation, transcript: Transcript, drafts: list[Draft]
) -> list[StoredEpisode]:
    """One episode for each draft. A supplied outcome wins over the model's, and that over code's guess."""
    episodes = []
    for position, draft in enumerate(drafts):
        signal = None if draft.outcome else read_signals(transcript.messages, draft.first, draft.last)
        episode = _episode(recipe, conversation, transcript, draft, position, signal)
        episode = _decided(episode, conversation, draft, signal)
        if episode.outcome_source == "model" and episode.outcome == "success" and episode.state == "active":
            # Models like to end a span at the good news, so the evidence is read up to the next case.
            later = [other.first - 1 for other in drafts if other.first > draft.last]
            episode = _checked(episode, transcript.messages, min(later, default=len(transcript.messages)))
        if draft.outcome and not recipe.model.profile.is_small:
            episode = with_personal_phrases(episode, [])
        episodes.append(_with_metadata(recipe, episode, transcript))
    return episodes


def _episode(
    recipe: Recipe,
    conversation: Conversation,
    transcript: Transcript,
    draft: Draft,
    position: int,
    signal: Signal | None,
) -> StoredEpisode:
    messages = transcript.messages
    span = (draft.first, draft.last)
    trouble = [signal.message] if signal and signal.outcome == "failure" else []
    episode = StoredEpisode(
        id=digest(conversation.key, position)[:16],
        conversation_id=conversation.id,
        scope=conversation.scope,
        user=conversation.user,
        kind=recipe.schema.name if recipe.requests else "Episode",
        content=draft.content,
        takeaway=draft.takeaway,
        outcome=draft.outcome or "unknown",
        unaided_outcome=None if conversation.outcome else draft.outcome,
        conduct=draft.conduct,
        told_outcome=conversation.outcome if recipe.requests else None,
        avoid=draft.avoid,
        thoughts_source=facts.thoughts_source(messages, *span) if "thoughts" in draft.content else None,
        first_message=draft.first,
        last_message=draft.last,
        user_turns=facts.user_turns(messages, *span),
        steps=facts.steps(messages, *span),
        evidence=facts.quotes(messages, trouble + draft.evidence, *span),
        state="flagged" if draft.flaw else "active",
        hold="ungrounded" if draft.flaw else None,
        state_reason=f"Not grounded: {draft.flaw}." if draft.flaw else None,
        tags=_tags(transcript),
        metadata=transcript.metadata,
        occurred_at=conversation.occurred_at,
        recorded_at=utc_now(),
        model=recipe.model.name,
        recipe=recipe.id,
    )
    if recipe.model.profile.is_small:
        guess = signal.outcome if signal else None
        return _as_told(episode, conversation.outcome or draft.outcome or guess)
    return episode


def _as_told(episode: StoredEpisode, outcome: Outcome | None) -> StoredEpisode:
    """A small model is told the outcome, and may write the account of a success all the same."""
    result = episode.content.get("result")
    if outcome in ("failure", "partial") and isinstance(result, str) and claims_success(result):
        return episode.model_copy(update={"outcome": "success"})
    return episode.model_copy(update={"outcome": outcome or "unknown"})


def _decided(
    episode: StoredEpisode, conversation: Conversation, draft: Draft, signal: Signal | None
) -> StoredEpisode:
    if conversation.outcome:
        return with_outcome(episode, conversation.outcome, "supplied", conversation.outcome_reason)
    if signal:
        return with_outcome(episode, signal.outcome, "signal", signal.reason, signal.kind)
    return with_outcome(episode, draft.outcome or "unknown", "model" if draft.outcome else "none", None)


def _checked(episode: StoredEpisode, messages: list[Message], last: int) -> StoredEpisode:
    """A success that the tool results speak against waits for a person, with the model's words untouched."""
    doubt = doubt_about_success(messages, episode.first_message, last)
    if doubt is None or episode.purpose != "example":
        return episode
    return episode.model_copy(
        update={"state": "flagged", "hold": "disputed", "state_reason": f"{DISPUTED}: {doubt}."}
    )


def _with_metadata(recipe: Recipe, episode: StoredEpisode, transcript: Transcript) -> StoredEpisode:
    computed = {}
    for name, compute in recipe.metadata_fns.items():
        try:
            computed[name] = storable(
                compute(episode.model_copy(deep=True), transcript.model_copy(deep=True))
            )
        except Exception as error:
            raise InputError(f"metadata_fns['{name}'] raised {type(error).__name__}.") from error
    return episode.model_copy(update={"metadata": episode.metadata | computed}) if computed else episode


def _tags(transcript: Transcript) -> list[str]:
    tags = transcript.metadata.get("tags")
    return [tag for tag in tags if isinstance(tag, str)] if isinstance(tags, list) else []
