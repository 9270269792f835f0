"""Turn drafts into episodes: the model wrote the prose, and code attaches the facts."""

from extractor.errors import InputError
from extractor.pipeline.extract.draft import Draft
from extractor.pipeline.extract.recipe import Recipe
from extractor.pipeline.judge.outcome import judge
from extractor.records import StoredEpisode, Transcript, utc_now
from extractor.records.base import digest, storable
from extractor.records.conversation import Conversation
from extractor.transcripts import facts
from extractor.transcripts.signals import read_signals


def judge_drafts(
    recipe: Recipe, conversation: Conversation, transcript: Transcript, drafts: list[Draft]
) -> list[StoredEpisode]:
    following = [draft.first for draft in drafts[1:]] + [len(transcript.messages) + 1]
    return [
        _episode(recipe, conversation, transcript, draft, position, following[position])
        for position, draft in enumerate(drafts)
    ]


def _episode(
    recipe: Recipe,
    conversation: Conversation,
    transcript: Transcript,
    draft: Draft,
    position: int,
    next_start: int,
) -> StoredEpisode:
    messages, first, last = transcript.messages, draft.first, draft.last
    # Models like to end a span at the good news, so signals are read up to the next case.
    signal = read_signals(messages, first, max(last, next_start - 1))
    is_recorded = facts.recorded_reasoning(messages, first, last)
    if signal and signal.outcome == "failure":
        last = max(last, signal.message)
    episode = StoredEpisode(
        id=digest(conversation.key, position)[:16],
        conversation_id=conversation.id,
        scope=conversation.scope,
        user=conversation.user,
        kind=recipe.schema.name if recipe.requests else "Episode",
        content=draft.content,
        outcome=draft.outcome or "unknown",
        outcome_source="supplied" if conversation.outcome else "model" if draft.outcome else "none",
        told_outcome=conversation.outcome if recipe.requests else None,
        avoid=draft.avoid,
        thoughts_source=None
        if "thoughts" not in draft.content
        else "recorded"
        if is_recorded
        else "inferred",
        first_message=first,
        last_message=last,
        user_turns=facts.user_turns(messages, first, last),
        steps=facts.steps(messages, first, last),
        evidence=facts.quotes(messages, ([signal.message] if signal else []) + draft.evidence, first, last),
        state="flagged" if draft.flaw else "active",
        state_reason=f"Not grounded: {draft.flaw}." if draft.flaw else None,
        tags=_tags(transcript),
        metadata=transcript.metadata,
        occurred_at=conversation.occurred_at,
        recorded_at=utc_now(),
        model=recipe.model.name,
        recipe=recipe.id,
    )
    episode = judge(
        episode, signal, conversation.outcome, conversation.outcome_reason, recipe.model.profile.is_trusted
    )
    return _with_metadata(recipe, episode, transcript)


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
