"""A transcript in, its episodes out: the model writes the prose and code attaches the facts."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from extractor.errors import InputError
from extractor.extraction import facts
from extractor.extraction.compact import one_line
from extractor.extraction.draft import Draft
from extractor.extraction.outcome import judge
from extractor.extraction.schema import Schema
from extractor.extraction.signals import is_bare_greeting, last_answer, read_signals
from extractor.extraction.verbatim import verbatim_draft
from extractor.extraction.writer import Writer
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.prompt_files import prompt
from extractor.records import Message, StoredEpisode, Transcript, Usage, utc_now
from extractor.records.base import digest, storable
from extractor.records.conversation import Conversation
from extractor.text import shorten

MetadataFns = Mapping[str, Callable[[StoredEpisode, Transcript], object]]


@dataclass(frozen=True)
class Extraction:
    episodes: list[StoredEpisode] = field(default_factory=list)
    reason: str | None = None
    """Why there are no episodes, or what was lost."""


class Pipeline:
    def __init__(
        self,
        model: Model,
        schema: Schema,
        instructions: str | None,
        keep_system: bool,
        metadata_fns: MetadataFns,
        other_prompts: str = "",
    ) -> None:
        self.model, self.schema = model, schema
        self._metadata_fns = dict(metadata_fns)
        self._writer = None if model.is_verbatim else Writer(model, schema, instructions, keep_system)
        self._trusts_model = not (model.is_verbatim or model.is_local)
        parts = (schema.definition, self._writer.system, keep_system, other_prompts) if self._writer else ()
        self.recipe = digest(model.name, *parts)[:12]

    def run(self, conversation: Conversation, transcript: Transcript, meter: Meter) -> Extraction:
        if reason := _nothing_to_learn(transcript.messages):
            return Extraction(reason=reason)
        if self._writer is None:
            drafts, losses = [verbatim_draft(transcript.messages)], list[str]()
        else:
            hint = functools.partial(self._hint, conversation, transcript.messages)
            drafts, losses = self._writer.write(transcript.messages, hint, meter)
        if not drafts:
            return Extraction(reason="The model found nothing worth keeping.")
        following = [draft.first for draft in drafts[1:]] + [len(transcript.messages) + 1]
        episodes = [
            self._episode(conversation, transcript, draft, position, following[position])
            for position, draft in enumerate(drafts)
        ]
        return Extraction(episodes, " ".join(losses) or None)

    def estimate(self, transcript: Transcript) -> Usage:
        if self._writer is None or _nothing_to_learn(transcript.messages):
            return Usage()
        return self._writer.estimate(transcript.messages)

    def _hint(self, conversation: Conversation, messages: list[Message], first: int, last: int) -> str:
        """Told the outcome beforehand, the model writes a result and an `avoid` that agree with it."""
        signal = read_signals(messages, first, last)
        if self._trusts_model:
            if conversation.outcome:
                reason = conversation.outcome_reason or "it was reported afterwards"
                return prompt("known_outcome", outcome=conversation.outcome, reason=one_line(reason))
            is_known = signal and signal.is_hard
            return (
                prompt("known_outcome", outcome=signal.outcome, reason=signal.reason)
                if signal and is_known
                else ""
            )
        # A small model parrots a reason, and forgets the ending unless it is the last thing it reads.
        outcome, answer = (
            conversation.outcome or (signal and signal.outcome),
            last_answer(messages, first, last),
        )
        ending = prompt("ending_small", answer=one_line(shorten(answer, 200))) if answer else ""
        return f"{prompt('outcome_small', outcome=outcome) if outcome else ''} {ending}".strip()

    def _episode(
        self, conversation: Conversation, transcript: Transcript, draft: Draft, position: int, next_start: int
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
            kind=self.schema.name if self._writer else "Episode",
            content=draft.content,
            outcome=draft.outcome or "unknown",
            outcome_source="model" if draft.outcome else "none",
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
            evidence=facts.quotes(
                messages, ([signal.message] if signal else []) + draft.evidence, first, last
            ),
            state="flagged" if draft.flaw else "active",
            state_reason=f"Not grounded: {draft.flaw}." if draft.flaw else None,
            tags=_tags(transcript),
            metadata=transcript.metadata,
            occurred_at=conversation.occurred_at,
            recorded_at=utc_now(),
            model=self.model.name,
            recipe=self.recipe,
        )
        episode = judge(
            episode, signal, conversation.outcome, conversation.outcome_reason, self._trusts_model
        )
        return self._with_metadata(episode, transcript)

    def _with_metadata(self, episode: StoredEpisode, transcript: Transcript) -> StoredEpisode:
        computed = {}
        for name, compute in self._metadata_fns.items():
            try:
                computed[name] = storable(
                    compute(episode.model_copy(deep=True), transcript.model_copy(deep=True))
                )
            except Exception as error:
                raise InputError(f"metadata_fns['{name}'] raised {type(error).__name__}.") from error
        return episode.model_copy(update={"metadata": episode.metadata | computed}) if computed else episode


def _nothing_to_learn(messages: list[Message]) -> str | None:
    if not any(m.role == "assistant" and (m.content.strip() or m.tool_calls) for m in messages):
        return "The agent never answered."
    return "It is only a greeting." if is_bare_greeting(messages) else None


def _tags(transcript: Transcript) -> list[str]:
    tags = transcript.metadata.get("tags")
    return [tag for tag in tags if isinstance(tag, str)] if isinstance(tags, list) else []
