"""When a conversation is extracted again: which records stay, and what the new ones inherit.

Whatever a person decided holds, and nothing else does. A tag stays a tag, and does not keep a success after
the customer has come back to say that it failed.
"""

from collections.abc import Collection, Sequence
from typing import Any

from extractor.pipeline.judge import with_outcome
from extractor.records import Step, StoredEpisode
from extractor.records.base import Link, digest
from extractor.records.conversation import TASK, Conversation
from extractor.records.episode import QUOTING_WRITERS, joined_steps
from extractor.records.knowledge import Preference
from extractor.storage.catalog import Transaction
from extractor.text.words import keywords

SAME_CASE = 0.5
"""Two episodes are about one case when they share this much of the shorter one's messages."""
SHORTEST_QUOTE = 12
"""Fewer characters of a step may stand in the prose by chance."""

Span = tuple[int, int]

# Episodes


def replaced(
    old: Sequence[StoredEpisode],
    new: Sequence[StoredEpisode],
    sealed: Collection[str],
    deleted: Sequence[Span] = (),
) -> list[StoredEpisode]:
    """A conversation's episodes once `new` have been extracted from it.

    Those with `sealed` ids stay as they are, and the cases that a person has `deleted` stay out.
    """
    result = [episode for episode in old if episode.id in sealed]
    earlier = [episode for episode in old if episode.id not in sealed]
    new = [one for one in new if not any(_is_same_case(one, span) for span in deleted)]
    unmatched = list(earlier)
    for episode in new:
        # A model may split a case in two, or join two, and a decision on it then holds for each part.
        related = [other for other in earlier if _is_same_case(episode, span_of(other))]
        for other in related:
            episode = _with_decisions_on(other, episode)
        candidates = [other for other in related if other in unmatched and not _has_outgrown(episode, other)]
        if before := max(candidates, key=lambda one: _overlap(span_of(episode), span_of(one)), default=None):
            unmatched.remove(before)
            result.append(_succeeding(before, episode))
        elif any(episode.id == other.id for other in old):
            result.append(episode.model_copy(update={"id": digest(episode.id, episode.recorded_at)[:16]}))
        else:
            result.append(episode)
    for before in unmatched:
        heirs = [episode for episode in new if _is_same_case(episode, span_of(before))]
        if before.is_vouched_for:
            result.append(_succeeding(before, heirs[-1]) if heirs else before)
        elif not heirs and (before.edited or before.outcome_source == "person" or _is_held_back(before)):
            result.append(before)
    return result


def successor(before: StoredEpisode, episode: StoredEpisode) -> StoredEpisode:
    """What is stored when `episode` is written in the place of `before`."""
    return _succeeding(before, _with_decisions_on(before, episode))


def span_of(episode: StoredEpisode) -> Span:
    return episode.first_message, episode.last_message


def with_steps(episode: StoredEpisode, steps: Sequence[Step]) -> StoredEpisode:
    """The episode with a person's steps, and with no quotation left of those that they replace."""
    gone = [step for step in episode.steps if not any(is_same_step(step, kept) for kept in steps)]
    quotes = {step.text.rstrip(".!") for step in gone if len(step.text) >= SHORTEST_QUOTE}
    quotes = {quote for quote in quotes if not any(quote in step.text for step in steps)}

    def without_quotes(name: str, value: Any) -> Any:
        if name in episode.edited_fields or not isinstance(value, str):
            return value
        for quote in sorted(quotes, key=len, reverse=True):
            value = value.replace(quote, "…")
        return value

    content = {name: without_quotes(name, value) for name, value in episode.content.items()}
    first_account = {name: without_quotes(name, value) for name, value in episode.overruled or ()}
    if episode.model in QUOTING_WRITERS:
        # Where no model wrote the episode, these are only its steps in another form.
        copied = {"action": joined_steps(steps) or "(no step was kept)"}
        if gone and episode.model != TASK:
            copied["result"] = joined_steps(steps[-1:]) or copied["action"]
        copied = {name: text for name, text in copied.items() if name not in episode.edited_fields}
        content |= copied
        first_account |= {"result": copied["result"]} if "result" in copied else {}
    messages = {step.message for step in gone}
    return episode.model_copy(
        update={
            "steps": list(steps),
            "content": content,
            "takeaway": without_quotes("takeaway", episode.takeaway),
            "avoid": without_quotes("avoid", episode.avoid),
            "overruled": episode.overruled and episode.overruled.model_copy(update=first_account),
            "evidence": [quote for quote in episode.evidence if quote.message not in messages],
        }
    )


def is_same_step(one: Step, other: Step) -> bool:
    """Whatever the model or a person has marked them as."""
    marks = {"detour", "edited"}
    return one.model_dump(exclude=marks) == other.model_dump(exclude=marks)


def _succeeding(before: StoredEpisode, episode: StoredEpisode) -> StoredEpisode:
    """`episode` with the id and history of `before`; or `before`, if a person vouched for its account."""
    if not before.is_vouched_for:
        inherited = before.model_dump(include={"id", "usefulness", "rating"})
        inherited["unaided_outcome"] = episode.unaided_outcome or before.unaided_outcome
        return episode.model_copy(update=inherited)
    # The person vouched for what had been said by then, and could not know how it would go on.
    went_wrong = _has_gone_on(episode, before) and episode.outcome in ("failure", "partial")
    is_news = episode.outcome_source == "supplied" or (went_wrong and before.outcome_source != "supplied")
    if is_news and episode.outcome != before.outcome and before.outcome_source != "person":
        return with_outcome(before, episode.outcome, episode.outcome_source, episode.outcome_reason)
    return before


def _with_decisions_on(before: StoredEpisode, episode: StoredEpisode) -> StoredEpisode:
    if "steps" in before.edited_fields:
        first, last = span_of(before)
        steps = [step for step in episode.steps if not first <= step.message <= last]
        steps += [one for one in before.steps if episode.first_message <= one.message <= episode.last_message]
        episode = with_steps(episode, sorted(steps, key=lambda step: step.message))
    if labels := [name for name in ("tags", "metadata") if name in before.edited_fields]:
        kept = {"tags": before.tags, "metadata": episode.metadata | before.metadata}
        marks = {"edited": True, "edited_fields": list(dict.fromkeys([*episode.edited_fields, *labels]))}
        episode = episode.model_copy(update={name: kept[name] for name in labels} | marks)
    if before.outcome_source == "person" and not _has_outgrown(episode, before):
        episode = with_outcome(episode, before.outcome, "person", before.outcome_reason)
    if _is_held_back(before):
        held = before.model_dump(include={"state", "hold", "state_reason", "retirement"})
        if before.lifted_hold == "person" or before.state == "flagged":
            held |= before.model_dump(include={"lifted_hold", "lifted_flag"})
        elif episode.state == "flagged":
            held |= {"lifted_hold": episode.hold, "lifted_flag": episode.state_reason}
        episode = episode.model_copy(update=held)
    return episode


def _is_held_back(episode: StoredEpisode) -> bool:
    """A flag that code set goes with the text that caused it; a person's stays."""
    return episode.state == "retired" or episode.hold == "person"


def _has_gone_on(episode: StoredEpisode, before: StoredEpisode) -> bool:
    return episode.last_message > max(before.last_message, before.messages_read)


def _has_outgrown(episode: StoredEpisode, before: StoredEpisode) -> bool:
    """The chat went on far past a vouched-for episode, or was put right since. That must not stay hidden."""
    is_far = episode.last_message - before.last_message > before.last_message - before.first_message + 1
    is_put_right = before.outcome in ("failure", "partial") and episode.outcome == "success"
    is_put_right = is_put_right and before.outcome_source != "person" and _has_gone_on(episode, before)
    return before.is_vouched_for and (is_far or is_put_right)


def _is_same_case(episode: StoredEpisode, span: Span) -> bool:
    return _overlap(span_of(episode), span) >= SAME_CASE


def _overlap(one: Span, other: Span) -> float:
    shared = min(one[1], other[1]) - max(one[0], other[0]) + 1
    return shared / min(last - first + 1 for first, last in (one, other))


# Preferences


def add_preference(transaction: Transaction, new: Preference) -> Preference:
    """The one that was stated later holds, so that importing an old log does not undo a correction."""
    transaction.preferences.lock_user(new.scope, new.user)
    for other in transaction.preferences.of_owner(new.scope, new.user):
        if other.id == new.id or not other.is_current or _topic(other) != _topic(new):
            continue
        if (new.stated_at, new.message or 0) >= (other.stated_at, other.message or 0):
            new, other = _superseding(new, other)
        else:
            other, new = _superseding(other, new)
        transaction.preferences.put(other)
    transaction.preferences.put(new)
    return new


def replace_preferences(
    transaction: Transaction, conversation: Conversation, stated: Sequence[Preference], first: int
) -> None:
    """What the messages from number `first` on give now takes the place of what they gave before."""
    before = {p.id: p for p in transaction.preferences.of_conversations([conversation.key])}
    earlier = [p.id for p in before.values() if (p.message or 1) < first]
    staying = {*conversation.sealed, *earlier, *(preference.id for preference in stated)}
    transaction.preferences.remove([p for p in before.values() if p.id not in staying])
    for preference in stated:
        links = before[preference.id].links if preference.id in before else []
        own_links = [link for link in links if link.source == preference.id]
        add_preference(transaction, preference.model_copy(update={"links": own_links}))


def _superseding(later: Preference, earlier: Preference) -> tuple[Preference, Preference]:
    link = Link(source=later.id, kind="supersedes", target=earlier.id)
    return (
        later.model_copy(update={"links": [*dict.fromkeys([*later.links, link])]}),
        earlier.model_copy(update={"links": [*earlier.links, link], "state": "superseded"}),
    )


def _topic(preference: Preference) -> list[set[str]]:
    return [keywords(text) or {text.lower().strip()} for text in (preference.subject, preference.context)]
