"""When a conversation is extracted again: which episodes stay, change, go and come."""

from dataclasses import dataclass, field

from extractor.pipeline.judge.outcome import with_outcome
from extractor.records import StoredEpisode
from extractor.records.base import digest


@dataclass
class Plan:
    kept: list[StoredEpisode] = field(default_factory=list)
    changed: list[StoredEpisode] = field(default_factory=list)
    added: list[StoredEpisode] = field(default_factory=list)
    removed: list[StoredEpisode] = field(default_factory=list)

    @property
    def episodes(self) -> list[StoredEpisode]:
        return sorted([*self.kept, *self.changed, *self.added], key=lambda episode: episode.first_message)


def plan_replacement(old: list[StoredEpisode], new: list[StoredEpisode]) -> Plan:
    """A replacement inherits its predecessor's id and history; what a person vouched for stays."""
    plan, unmatched = Plan(), list(old)
    for episode in new:
        before = max(unmatched, key=lambda candidate: _overlap(candidate, episode), default=None)
        if before is None or _overlap(before, episode) < 0.5 or _has_outgrown(episode, before):
            if any(episode.id == other.id for other in old):
                episode = episode.model_copy(update={"id": digest(episode.id, episode.recorded_at)[:16]})
            plan.added.append(episode)
            continue
        unmatched.remove(before)
        if not _is_vouched_for(before):
            plan.changed.append(_inheriting(episode, before))
        elif (
            episode.outcome_source == "supplied"
            and before.outcome_source != "person"
            and episode.outcome != before.outcome
        ):
            plan.changed.append(with_outcome(before, episode.outcome, "supplied", episode.outcome_reason))
        else:
            plan.kept.append(before)
    plan.kept += filter(_is_vouched_for, unmatched)
    plan.removed = [episode for episode in unmatched if not _is_vouched_for(episode)]
    return plan


def _is_vouched_for(episode: StoredEpisode) -> bool:
    return episode.edited or episode.approved


def _has_outgrown(episode: StoredEpisode, before: StoredEpisode) -> bool:
    """The chat went on far past a vouched-for episode, which must not hide the rest."""
    more = episode.last_message - before.last_message
    return _is_vouched_for(before) and more > before.last_message - before.first_message + 1


def _overlap(one: StoredEpisode, other: StoredEpisode) -> float:
    shared = min(one.last_message, other.last_message) - max(one.first_message, other.first_message) + 1
    return shared / min(e.last_message - e.first_message + 1 for e in (one, other))


def _inheriting(episode: StoredEpisode, before: StoredEpisode) -> StoredEpisode:
    inherited: dict[str, object] = {"id": before.id, "usefulness": before.usefulness}
    if before.state == "retired":
        inherited |= {"state": before.state, "state_reason": before.state_reason}
    episode = episode.model_copy(update=inherited)
    if before.outcome_source == "person":
        return with_outcome(episode, before.outcome, "person", before.outcome_reason)
    return episode
