"""When episodes are written again, by a model or by a task: which stay, and what the new ones inherit."""

from collections.abc import Collection, Sequence

from extractor.pipeline.judge.outcome import with_outcome
from extractor.records import StoredEpisode
from extractor.records.base import digest

SAME_CASE = 0.5
"""Two episodes are about one case when they share this much of the shorter one's messages."""


def replaced(
    old: Sequence[StoredEpisode], new: Sequence[StoredEpisode], sealed: Collection[str]
) -> list[StoredEpisode]:
    """A conversation's episodes once `new` have been extracted. Nothing that a person decided is undone."""
    result = [episode for episode in old if episode.id in sealed]
    replaceable = [episode for episode in old if episode.id not in sealed]
    unmatched = list(replaceable)
    for episode in new:
        before = max(unmatched, key=lambda candidate: _overlap(candidate, episode), default=None)
        # A model may split a case in two, or join two, and a decision on it then holds for each part.
        for other in replaceable:
            if _overlap(other, episode) >= SAME_CASE and not _has_outgrown(episode, other):
                episode = _with_decisions_on(other, episode)
        if before and _overlap(before, episode) >= SAME_CASE and not _has_outgrown(episode, before):
            unmatched.remove(before)
            result.append(successor(before, episode))
        elif any(episode.id == other.id for other in old):
            result.append(episode.model_copy(update={"id": digest(episode.id, episode.recorded_at)[:16]}))
        else:
            result.append(episode)
    return result + [episode for episode in unmatched if _must_stay(episode, new)]


def successor(before: StoredEpisode, episode: StoredEpisode) -> StoredEpisode:
    """`episode` with the id and history of the one it replaces; or that one, if a person vouched for it."""
    if not _is_vouched_for(before):
        inherited = {
            "id": before.id,
            "usefulness": before.usefulness,
            "unaided_outcome": episode.unaided_outcome or before.unaided_outcome,
        }
        return _with_decisions_on(before, episode.model_copy(update=inherited))
    has_new_outcome = episode.outcome_source == "supplied" and episode.outcome != before.outcome
    if has_new_outcome and before.outcome_source != "person":
        return with_outcome(before, episode.outcome, "supplied", episode.outcome_reason)
    return before


def _with_decisions_on(before: StoredEpisode, episode: StoredEpisode) -> StoredEpisode:
    if before.outcome_source == "person":
        episode = with_outcome(episode, before.outcome, "person", before.outcome_reason)
    if _is_held_back(before):
        flag = episode.state_reason if episode.state == "flagged" else episode.lifted_flag
        if before.lifted_flag == state_reason_of_person("flagged"):
            flag = before.lifted_flag
        episode = episode.model_copy(
            update={
                "state": before.state,
                "state_reason": before.state_reason,
                "lifted_flag": flag if before.state == "retired" else None,
            }
        )
    return episode


def _must_stay(episode: StoredEpisode, new: Sequence[StoredEpisode]) -> bool:
    is_decided = episode.outcome_source == "person" or _is_held_back(episode)
    has_heir = any(_overlap(episode, other) >= SAME_CASE for other in new)
    return _is_vouched_for(episode) or (is_decided and not has_heir)


def _is_held_back(episode: StoredEpisode) -> bool:
    """A flag that code set goes with the text that caused it; a person's stays."""
    return episode.state == "retired" or episode.state_reason == state_reason_of_person("flagged")


def state_reason_of_person(state: str) -> str:
    return f"A person {state} it."


def _is_vouched_for(episode: StoredEpisode) -> bool:
    return episode.edited or episode.approved


def _has_outgrown(episode: StoredEpisode, before: StoredEpisode) -> bool:
    """The chat went on far past a vouched-for episode, which must not hide the rest."""
    more = episode.last_message - before.last_message
    return _is_vouched_for(before) and more > before.last_message - before.first_message + 1


def _overlap(one: StoredEpisode, other: StoredEpisode) -> float:
    shared = min(one.last_message, other.last_message) - max(one.first_message, other.first_message) + 1
    return shared / min(e.last_message - e.first_message + 1 for e in (one, other))
