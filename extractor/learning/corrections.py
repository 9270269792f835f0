"""What people say of episodes afterwards: edits, outcomes, ratings, approval, retirement and deletion.

Each change of state can be undone exactly, and doing it twice is the same as doing it once.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from extractor.errors import InputError, NotFoundError
from extractor.learning import lifecycle
from extractor.learning.consolidate import open_contradictions
from extractor.learning.edits import Correction, check_unchanged, rewritten
from extractor.pipeline.commit.committer import Change, Committer, Stored
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.judge import with_outcome
from extractor.pipeline.replacement import span_of
from extractor.pipeline.run import queued_for_rewriting, with_supplied_outcome
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import EpisodeState, Filters, Outcome, StoredEpisode
from extractor.records.base import storable
from extractor.records.conversation import conversation_key
from extractor.records.episode import Hold
from extractor.records.filters import phrase_pattern
from extractor.records.knowledge import Contradiction, Lesson, Retired
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.learning import CaseRows, ContradictionRows
from extractor.text.grounding import Facts

RETIRE_AFTER_UNHELPFUL = 5
RETIRE_BELOW = -0.5
PER_TRANSACTION = 200

_COUNTS_DUE = "counts_due"
_RETIRED_BY_PERSON = "A person retired it."
_Why = tuple[Hold | None, str | None]
_Changer = Callable[[StoredEpisode], StoredEpisode]


@dataclass
class Corrections:
    """Implements the manager's `update`, `set_outcome`, `feedback`, `delete`, `retire` and `restore`."""

    catalog: Catalog
    committer: Committer
    configuration: Configuration
    redaction: Redaction

    def __post_init__(self) -> None:
        self.catalog.on_first_use.append(self._finish_upgrade)

    def _finish_upgrade(self) -> None:
        """Count an upgraded db's ratings from feedback alone, and its lessons' support in people."""
        with self.catalog.read() as transaction:
            if not transaction.settings.get(_COUNTS_DUE):
                return
        with self.catalog.write() as transaction:
            for episode_id in transaction.uses.rated():
                self.committer.recount(transaction, [episode_id])
            lifecycle.recount_all(transaction)
            transaction.settings.put(_COUNTS_DUE, False)

    # One episode

    def update(self, episode_id: str, edit: Correction, based_on: StoredEpisode | None) -> StoredEpisode:
        if based_on is not None and not (isinstance(based_on, StoredEpisode) and based_on.id == episode_id):
            raise InputError(f"based_on must be episode {episode_id}, as `get` returned it.")

        def change(episode: StoredEpisode) -> StoredEpisode:
            edited = self._edited(episode, edit)
            if based_on and edited != episode:
                check_unchanged(based_on, episode)
            return edited

        return self._change(episode_id, change)

    def retire_episode(self, episode_id: str, reason: str | None) -> StoredEpisode:
        reason = self._cleaned(reason) or _RETIRED_BY_PERSON
        return self._change(episode_id, lambda episode: _retired(episode, state_reason=reason))

    def restore_episode(self, episode_id: str) -> StoredEpisode:
        """Undo a retirement. Unlike `state="active"`, a second call does not go on to clear a flag."""
        return self._change(episode_id, _restored)

    def delete(self, episode_id: str) -> None:
        def decide(stored: Stored) -> Stored:
            episode, others = self._picked(stored, episode_id)
            conversation = stored.conversation
            if conversation and episode.id not in conversation.sealed:
                spans = [*conversation.deleted_spans, span_of(episode)]
                conversation = conversation.model_copy(update={"deleted_spans": spans})
            return Stored(conversation, others)

        self.committer.commit(_key_of(self._get(episode_id)), decide)

    def set_outcome(
        self, scope: str, conversation_id: str, outcome: Outcome, reason: str | None
    ) -> list[StoredEpisode]:
        """Set the outcome of a conversation's episodes, present and future, except those a person judged."""
        if outcome not in get_args(Outcome):
            raise InputError(f"outcome must be one of {', '.join(get_args(Outcome))}, not {outcome!r}.")
        key = conversation_key(scope, conversation_id)
        verdict = {"outcome": outcome, "outcome_reason": self._cleaned(reason)}

        def decide(stored: Stored) -> Stored | None:
            if stored.conversation is None:
                return None
            conversation = stored.conversation.model_copy(update=verdict)
            episodes = [with_supplied_outcome(episode, conversation) for episode in stored.episodes]
            with self.catalog.read() as transaction:
                if transaction.transcripts.has(key):
                    conversation = queued_for_rewriting(conversation, episodes)
            return Stored(conversation, episodes)

        if stored := self.committer.commit(key, decide):
            return stored.episodes
        raise NotFoundError(f"There is no conversation {conversation_id} in scope {scope}.")

    # Use

    def record_shown(self, ids: Sequence[str], scope: str, conversation_id: str, user: str | None) -> None:
        """Note the episodes and lessons that reached a conversation's prompts."""
        if not ids:
            return
        with self.catalog.write() as transaction:
            if not transaction.tombstones.forbid(conversation_key(scope, conversation_id), scope, user, None):
                transaction.uses.add_shown(ids, scope, conversation_id, user)

    def rate(self, episode_id: str, helpful: bool, conversation_id: str | None) -> StoredEpisode:
        """A rating that names a conversation replaces any earlier one from there, so a repeat is harmless."""
        with self.catalog.write() as transaction:
            transaction.uses.rate(transaction.episodes.get(episode_id, lock=True), helpful, conversation_id)
            self.committer.recount(transaction, [episode_id])
            episode = transaction.episodes.get(episode_id)
            good, bad, pardoned = transaction.uses.tally(episode_id, explicit=True)
            keeps_failing = bad - pardoned >= RETIRE_AFTER_UNHELPFUL and episode.rating <= RETIRE_BELOW
            if episode.state != "active" or not keeps_failing:
                return episode
            reason = f"It was rated as unhelpful {bad} times out of {good + bad}."
            retired = _retired(episode, hold="kept_failing", state_reason=reason)
            self.committer.apply(transaction, Change(changed=[retired], before={episode_id: episode}))
            return retired

    # Many at once

    def retire(
        self, matching: str | Contradiction, filters: Filters, reason: str | None, dry_run: bool
    ) -> Retired:
        """Retire every episode and lesson within the filters that has the phrase or calls the tool."""
        if isinstance(matching, Contradiction):
            if filters not in (Filters(), Filters(scope=matching.scope)):
                raise InputError("Filters go with a phrase. A contradiction's older side is retired whole.")
            return self.retire_older(matching.id, reason, dry_run)
        phrase = phrase_pattern(matching)
        with self.catalog.read() as transaction:
            episodes = [e for e in transaction.browsing.matching(filters, matching) if e.state != "retired"]
            lessons = transaction.lessons.in_scope(filters.scope, include_past=True)
            lessons = [one for one in lessons if phrase.search(one.text)]
            lessons = [one for one in lessons if _is_within(transaction, one, filters)]
        return self._retire(episodes, lessons, reason, dry_run)

    def retire_older(self, contradiction_id: str, reason: str | None, dry_run: bool) -> Retired:
        """Retire the older side of a contradiction, with the lessons that rest mostly on it."""
        with self.catalog.read() as transaction:
            scope = transaction.rows(ContradictionRows).get(contradiction_id).scope
            found = open_contradictions(transaction, scope)
            episodes = [episode for one in found if one.id == contradiction_id for episode in one.older]
            older = {episode.id for episode in episodes}
            citing = transaction.lessons.citing(sorted(older))
        lessons = [one for one in citing if 2 * len(older & {*one.supporting}) > len(one.supporting)]
        return self._retire(episodes, lessons, reason or "Newer cases contradict it.", dry_run)

    def retirement(self, retirement: str) -> Retired:
        """What this retirement still keeps out of recall."""
        with self.catalog.read() as transaction:
            episodes = transaction.rows(CaseRows).of_retirement(retirement)
            return Retired(retirement, episodes, transaction.lessons.of_retirement(retirement))

    def restore(self, retirement: Retired | str) -> Retired:
        """Undo a retirement, and give what came back. A lesson that has a successor by now stays out."""
        name = retirement.id if isinstance(retirement, Retired) else retirement
        if name is None and isinstance(retirement, Retired):
            return Retired(None)
        if not (isinstance(name, str) and name.startswith("r-")):
            raise InputError("restore takes what `retire` returned, or its id, which begins with r-.")
        held = self.retirement(name)
        episodes = self._set_states(held, lambda e: _restored(e) if e.retirement == name else e)
        with self.catalog.write() as transaction:
            lessons = [
                lifecycle.restored(transaction, lesson)
                for lesson in transaction.lessons.of_retirement(name, lock=True)
                if not (lesson.is_erased or lifecycle.successor_of(transaction, lesson))
            ]
        return Retired(name, episodes, lessons)

    def _retire(
        self, episodes: list[StoredEpisode], lessons: list[Lesson], reason: str | None, dry_run: bool
    ) -> Retired:
        lessons = list(filter(_can_be_withdrawn, lessons))
        reason = self._cleaned(reason) or _RETIRED_BY_PERSON
        with self.catalog.read() as transaction:
            lost = lifecycle.lost_without(transaction, [episode.id for episode in episodes], kept=True)
        unsupported = [lesson for lesson in lost if lesson.id not in {one.id for one in lessons}]
        if dry_run or not (episodes or lessons):
            return Retired(None, episodes, lessons, unsupported)
        name = f"r-{uuid.uuid4().hex[:14]}"
        with self.catalog.write() as transaction:
            lessons = [
                transaction.lessons.change(lifecycle.withdrawn(lesson, "person", reason), retirement=name)
                for lesson in transaction.lessons.by_ids([one.id for one in lessons], lock=True)
                if _can_be_withdrawn(lesson)
            ]
        episodes = self._set_states(episodes, lambda e: _retired(e, state_reason=reason, retirement=name))
        return Retired(name, episodes, lessons, unsupported)

    def _set_states(self, episodes: Sequence[StoredEpisode], change: _Changer) -> list[StoredEpisode]:
        """Gives those that changed, newest first. Short transactions let other writers in between."""
        done = []
        for start in range(0, len(episodes), PER_TRANSACTION):
            ids = [episode.id for episode in episodes[start : start + PER_TRANSACTION]]
            with self.catalog.write() as transaction:
                before = {episode.id: episode for episode in transaction.episodes.by_ids(ids, lock=True)}
                changed = [after for episode in before.values() if (after := change(episode)) != episode]
                self.committer.apply(transaction, Change(changed=changed, before=before))
            done += changed
        return sorted(done, key=lambda episode: (episode.occurred_at, episode.id), reverse=True)

    def _change(self, episode_id: str, change: _Changer) -> StoredEpisode:
        known = self._get(episode_id)

        def decide(stored: Stored) -> Stored:
            episode, others = self._picked(stored, episode_id)
            return replace(stored, episodes=[*others, change(episode)])

        def pardon(transaction: Transaction) -> None:
            if known.hold == "kept_failing":
                transaction.uses.pardon(episode_id)

        return self._picked(self.committer.commit(_key_of(known), decide, pardon), episode_id)[0]

    def _get(self, episode_id: str) -> StoredEpisode:
        with self.catalog.read() as transaction:
            return transaction.episodes.get(episode_id)

    def _picked(self, stored: Stored | None, episode_id: str) -> tuple[StoredEpisode, list[StoredEpisode]]:
        """The episode with this id, and the others of its conversation."""
        episodes = {episode.id: episode for episode in stored.episodes} if stored else {}
        if episode_id not in episodes:
            raise NotFoundError(f"There is no episode {episode_id} in {self.catalog}.")
        return episodes.pop(episode_id), list(episodes.values())

    def _edited(self, episode: StoredEpisode, edit: Correction) -> StoredEpisode:
        # The texts come first, so that the outcome knows which of them are a person's.
        schema = self.configuration.schema_named(episode.kind)
        edited = rewritten(episode, edit, schema, Redactor(self.redaction))
        if edited != episode and "ungrounded" in (edited.hold, edited.lifted_hold):
            edited = self._with_flag_reworded(edited)
        if edit.outcome is not None:
            edited = with_outcome(edited, edit.outcome, "person", None)
        return StoredEpisode.model_validate(vars(_with_state(edited, edit.state, edit.approved)))

    def _with_flag_reworded(self, episode: StoredEpisode) -> StoredEpisode:
        """After an edit, a flag for invented text names what is still invented, or says that nothing is."""
        with self.catalog.read() as transaction:
            transcript = transaction.transcripts.get(_key_of(episode))
        if transcript is None:
            return episode
        # What a person adds needs no support in the transcript.
        facts = Facts(transcript.messages, " ".join(episode.written_in_review))
        flaw = facts.flaw([episode.content, episode.takeaway, episode.avoid], had_example=False)
        reason = f"Not grounded: {flaw}." if flaw else "A person has corrected it. It waits for approval."
        field = "state_reason" if episode.hold == "ungrounded" else "lifted_flag"
        return episode.model_copy(update={field: reason})

    def _cleaned(self, reason: str | None) -> str | None:
        if not isinstance(reason, str | None):
            raise InputError(f"reason must be text, not a {type(reason).__name__}.")
        return Redactor(self.redaction).text(storable(reason.strip())) if reason else None


def _with_state(episode: StoredEpisode, wanted: EpisodeState | None, approved: bool | None) -> StoredEpisode:
    """The episode with the state and the approval that a person asked for.

    An approval or a retirement only lifts a flag, so that undoing it brings the flag back. Making a flagged
    episode `active` clears the flag for good.
    """
    if wanted is None and approved is None:
        return episode
    is_flagged = episode.state == "flagged"
    held: _Why = (episode.hold, episode.state_reason)
    flag: _Why = held if is_flagged else (episode.lifted_hold, episode.lifted_flag)
    is_approved = episode.approved and not is_flagged
    if wanted == "flagged":
        flag = flag if flag[0] and not is_approved else ("person", "A person flagged it.")
        is_approved = False
    elif wanted == "active" and is_flagged:
        flag = (None, None)
    if approved is not None:
        is_approved = approved

    values: dict[str, object] = {"approved": is_approved}
    if (wanted or episode.state) == "retired":
        # Retired once more, it stays so when the bulk retirement that took it is undone.
        values |= {"state": "retired", "retirement": None if wanted else episode.retirement}
        held = held if episode.state == "retired" else ("person", _RETIRED_BY_PERSON)
    elif wanted == "flagged" or (flag[0] and not is_approved):
        values |= {"state": "flagged", "retirement": None}
        held, flag = flag, (None, None)
    else:
        values |= {"state": "active", "retirement": None}
        held = (None, None)
    values |= zip(("hold", "state_reason", "lifted_hold", "lifted_flag"), held + flag, strict=True)
    return episode.model_copy(update=values)


def _retired(episode: StoredEpisode, **why: str) -> StoredEpisode:
    if episode.state == "retired" and ("retirement" in why or not episode.retirement):
        return episode
    return _with_state(episode, "retired", None).model_copy(update=why)


def _restored(episode: StoredEpisode) -> StoredEpisode:
    return _with_state(episode, "active", None) if episode.state == "retired" else episode


def _can_be_withdrawn(lesson: Lesson) -> bool:
    return lesson.state != "superseded" and lesson.hold != "person" and not lesson.is_erased


def _is_within(transaction: Transaction, lesson: Lesson, filters: Filters) -> bool:
    """A lesson is within the filters if an episode that supports it is. A fact has a scope and a date."""
    if sources := transaction.episodes.by_ids(lesson.supporting):
        return any(map(filters.admit, sources))
    is_in_time = (filters.since or lesson.recorded_at) <= lesson.recorded_at
    is_in_time = is_in_time and (filters.until is None or lesson.recorded_at < filters.until)
    return is_in_time and filters == Filters(scope=filters.scope, since=filters.since, until=filters.until)


def _key_of(episode: StoredEpisode) -> str:
    return conversation_key(episode.scope, episode.conversation_id)
