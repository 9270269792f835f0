"""Group similar episodes, and have the model write each group's lesson and name its contradictions."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from extractor.errors import InputError, ModelError, PausedError
from extractor.learning import lifecycle
from extractor.llm.ask import Request, ask
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.privacy.redact import Redaction, Redactor
from extractor.prompt_files import prompt
from extractor.recall.index import RecallIndex
from extractor.records import Filters, Message, StoredEpisode, utc_now
from extractor.records.base import digest
from extractor.records.knowledge import Consolidation, Contradiction, Lesson
from extractor.sharing import Sharer
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.database import PAGE
from extractor.storage.learning import CaseRows, ContradictionRows, FiledContradiction, FiledLesson
from extractor.text.compact import one_line
from extractor.text.grounding import Facts
from extractor.text.strings import shorten

MIN_SUPPORT = 3
LATEST_CASES = 40
EARLIER_CASES = 10
"""A large group is judged by its latest cases, and by a few from all its past, where an older rule shows."""
SWEPT_CASES = 500
"""Once a rule is known to have changed, this many more of the group's cases are checked against it."""
CHARACTERS_SHOWN = 14_000
"""With its answer, a request then fits the 8,000 tokens a minute of Groq's free tier."""
CHARACTERS_SHOWN_TO_SMALL = 2_400
TRIES = 2

_TALLY = re.compile(r"\b\d+ (?:out )?of \d+ (?:\w+ )?cases\b")
_LABELS = {"example": "Success", "limit": "Rightly refused", "warning": "Failure"}

Cases = list[StoredEpisode]
"""Oldest first."""


class WrittenLesson(BaseModel):
    """What the cases teach."""

    applies_when: str = Field(description="The kind of situation")
    do: str = Field("", description="What worked")
    avoid: str = Field("", description="What did not")


class RuleChange(BaseModel):
    """Cases that handled the same situation by rules that cannot both hold."""

    older: list[int] = Field(description="The numbers of the cases that followed the earlier rule")
    newer: list[int] = Field(description="The numbers of the cases that followed the later rule")


class CheckedLesson(WrittenLesson):
    """What the cases teach, and where they contradict each other."""

    contradictions: list[RuleChange] = []


@dataclass
class Consolidator:
    """Writes lessons. They are for every user of a scope, so the model reads only what all may see."""

    _catalog: Catalog
    _index: RecallIndex
    _sharer: Sharer
    _model: Model
    _redaction: Redaction

    def run(
        self, scope: str | None, min_support: int, on_group: Callable[[], None] = lambda: None
    ) -> Consolidation:
        if min_support < 2:
            raise InputError("A lesson needs at least 2 conversations; one case is an episode.")
        self._catalog.store.check_owner()
        counts: Counter[str] = Counter()
        written: list[Lesson] = []
        failures: list[str] = []
        for members, episodes in self._groups(scope, min_support):
            with self._catalog.read() as transaction:
                is_known = transaction.lessons.has_group(_hash(episodes))
            meter = Meter(scope=episodes[0].scope)
            try:
                if not is_known:
                    lessons, news = self._consolidate(episodes, members, min_support, meter)
                    written += lessons
                    counts.update(contradictions=news)
            except PausedError:
                raise
            except ModelError as error:
                failures.append(f"The group of episode {episodes[0].id}: {error}")
            counts.update(groups=1, unchanged=int(is_known), calls=meter.usage.calls)
            on_group()
        return Consolidation(written=written, failures=failures, **counts)

    def _groups(self, scope: str | None, smallest: int) -> Iterator[tuple[list[str], Cases]]:
        """The ids in each group, oldest first, and the episodes that speak for it: one for each person."""
        with self._catalog.read() as transaction:
            scopes = [scope] if scope else transaction.episodes.scopes()
        for name in scopes:
            judged = Filters(scope=name, states=("active",), outcomes=("success", "partial", "failure"))
            with self._catalog.read() as transaction:
                people = transaction.rows(CaseRows).people(judged)
            for members in _similar_groups(self._index, list(people)):
                latest = set({people[member]: member for member in members}.values())
                voices = [member for member in members if member in latest]
                sample = _spread(voices[:-LATEST_CASES], EARLIER_CASES) + voices[-LATEST_CASES:]
                if len(voices) >= smallest and _outline(episodes := self._read(sample), smallest):
                    yield members, episodes

    def _consolidate(
        self, episodes: Cases, members: list[str], min_support: int, meter: Meter
    ) -> tuple[list[Lesson], int]:
        """Gives the lesson, if today's rule has enough support, and the number of new contradictions."""
        group_hash = _hash(episodes)
        shown = self._fitting(self._copies(episodes))
        texts, changes = self._write(shown, meter, checks=not self._model.profile.is_small)
        with self._catalog.read() as transaction:
            known = transaction.rows(ContradictionRows).in_scope(episodes[0].scope)
        changes = [one for one in changes if not any(k.dismissed and k.is_like(one) for k in known)]
        changes = [self._swept(change, shown, members, meter) for change in changes]

        evidence = [one for one in episodes if not any(one.id in change.older for change in changes)]
        if lesson := _outline(evidence, min_support):
            if changes:
                texts, _ = self._write(self._fitting(self._copies(evidence)), meter, checks=False)
            lesson = lesson.model_copy(update=Redactor(self._redaction).value(texts))
            like = lifecycle.like_rejected(self._catalog, self._index, lesson)
            lesson = lesson.model_copy(update={"model": self._model.name, "rejected_before": like})

        with self._catalog.write() as transaction:
            # During the calls, a case may have been forgotten or edited, or another process was quicker.
            current = transaction.episodes.by_ids([episode.id for episode in episodes], lock=True)
            if _hash(current) != group_hash or transaction.lessons.has_group(group_hash):
                return [], 0
            rows = transaction.rows(ContradictionRows)
            news = sum(rows.add(one._replace(group_hash=None if lesson else group_hash)) for one in changes)
            if lesson is None:
                return [], news
            filed = FiledLesson(
                lesson=lesson, evidence=lifecycle.shared_words(lesson, evidence), group_hash=group_hash
            )
            return [lifecycle.file_successor(transaction, filed, members)], news

    def _read(self, ids: Sequence[str]) -> Cases:
        with self._catalog.read() as transaction:
            return sorted(transaction.episodes.by_ids(ids), key=lambda episode: episode.occurred_at)

    def _copies(self, episodes: Cases) -> Cases:
        return list(filter(None, self._sharer.show(None, episodes, sharing="depersonalised").episodes))

    def _fitting(self, cases: Cases) -> Cases:
        """As many as the model can read, from both ends of the group's history, and of both outcomes."""
        if not cases:
            raise ModelError("Without their owners' details, its episodes say too little for a lesson.")
        room = CHARACTERS_SHOWN_TO_SMALL if self._model.profile.is_small else CHARACTERS_SHOWN
        sides = [[case.id for case in cases if (case.purpose == "warning") == bad] for bad in (False, True)]
        for most in range(LATEST_CASES + EARLIER_CASES, 0, -1):
            chosen = {name for side in sides for name in _spread(side, most)}
            shown = [case for case in cases if case.id in chosen]
            if len(_numbered(shown)) <= room:
                break
        return shown

    def _write(
        self, shown: Cases, meter: Meter, *, checks: bool
    ) -> tuple[dict[str, str], list[FiledContradiction]]:
        """The lesson's texts; and if it `checks`, the contradictions."""
        facts = Facts([Message(role="user", content=_numbered(shown))], "")
        failures = sum(case.purpose == "warning" for case in shown)
        # With no case on one side, whatever the model says of that side is invented.
        has_cases = {"applies_when": True, "do": failures < len(shown), "avoid": failures > 0}
        problem = None
        for _ in range(TRIES):
            try:
                answer = self._ask(shown, meter, checks, problem)
            except UnusableReplyError as error:
                problem = str(error)
                continue
            texts = {name: shorten(answer[name], 600) if has else "" for name, has in has_cases.items()}
            problem = _flaw(texts, facts)
            if problem is None:
                return texts, _changes(answer, shown)
        raise ModelError(f"{self._model.name} wrote no usable lesson: {problem}.")

    def _ask(self, shown: Cases, meter: Meter, checks: bool, problem: str | None) -> dict[str, Any]:
        note = [prompt("lesson_request")]
        note += [prompt("lesson_contradictions")] if checks else []
        note += [prompt("correction", problem=problem)] if problem else []
        shape = CheckedLesson if checks else WrittenLesson
        answer = ask(self._model, Request(prompt("lesson"), _numbered(shown), shape, "\n".join(note)), meter)
        return shape.model_validate(answer).model_dump()

    def _swept(
        self, change: FiledContradiction, shown: Cases, members: list[str], meter: Meter
    ) -> FiledContradiction:
        """With the rest of the group's cases that follow the older rule, so that one action retires all."""
        witnesses = [case for case in shown if case.id in change.newer][-3:]
        seen = {case.id for case in shown}
        rest = self._read([name for name in members if name not in seen][-SWEPT_CASES:])
        unread = self._copies([case for case in rest if case.occurred_at < witnesses[-1].occurred_at])
        while unread:
            page = self._fitting(unread)
            unread = [case for case in unread if case not in page]
            for more in _changes(self._ask(page + witnesses, meter, True, None), page + witnesses):
                if more.newer & change.newer:
                    change = change._replace(older=change.older | (more.older - change.newer))
        return change


def open_contradictions(transaction: Transaction, scope: str) -> list[Contradiction]:
    """Those that nobody has dismissed and whose sides are both still recalled, the latest first."""

    def active(ids: set[str]) -> list[StoredEpisode]:
        found = [episode for episode in transaction.episodes.by_ids(sorted(ids)) if episode.state == "active"]
        return sorted(found, key=lambda episode: episode.occurred_at, reverse=True)

    found = [
        Contradiction(id=filed.id, scope=scope, older=older, newer=newer)
        for filed in transaction.rows(ContradictionRows).in_scope(scope)
        if not filed.dismissed and (newer := active(filed.newer)) and (older := active(filed.older))
    ]
    return sorted(found, key=lambda one: one.newer[0].occurred_at, reverse=True)


def _similar_groups(index: RecallIndex, ids: Sequence[str]) -> list[list[str]]:
    """Episodes join the nearest group or start one, oldest first, so a new one never moves an older one."""
    groups: list[list[str]] = []
    sums = centres = np.empty((0, 0), np.float32)
    enough = index.similar_above if ids else 1
    for start in range(0, len(ids), PAGE):
        vectors = index.vectors(ids[start : start + PAGE])
        for episode_id in filter(vectors.__contains__, ids[start : start + PAGE]):
            vector = vectors[episode_id]
            at = len(groups)
            if groups and (likeness := centres[:at] @ vector).max() >= enough:
                at = int(likeness.argmax())
            else:
                if at == len(sums):
                    sums, centres = (np.resize(rows, (2 * at + 64, len(vector))) for rows in (sums, centres))
                sums[at] = 0
                groups.append([])
            groups[at].append(episode_id)
            sums[at] += vector
            centres[at] = sums[at] / max(float(np.linalg.norm(sums[at])), 1e-9)
    return groups


def _outline(episodes: Sequence[StoredEpisode], min_support: int) -> Lesson | None:
    """A lesson without its text yet, on the side of the majority. None if that is too small."""
    if not episodes:
        return None
    now = utc_now()
    lesson = Lesson(
        id=f"l-{digest(_hash(episodes), now)[:14]}",
        scope=episodes[0].scope,
        applies_when="",
        origin="consolidated",
        side=lifecycle.majority(episodes),
        min_support=min_support,
        recorded_at=now,
    )
    lesson = lifecycle.counted(lesson, episodes)
    return lesson if lesson.cases_for >= min_support else None


def _hash(episodes: Sequence[StoredEpisode]) -> str:
    """Stored with lessons. A change to it would have every group sent to the model again."""
    texts = {e.id: digest(e.content, e.avoid, *filter(None, [e.takeaway])) for e in episodes}
    return digest(sorted((e.id, e.outcome, e.state, texts[e.id]) for e in episodes))


def _numbered(cases: Cases) -> str:
    return "\n".join(f"[{number}] {one_line(_line(case))}" for number, case in enumerate(cases, 1))


def _line(case: StoredEpisode) -> str:
    """The date, the situation and the takeaway, or for lack of one what happened."""
    account = [
        shorten(text, 260)
        for name, text in case.content.items()
        if isinstance(text, str) and name not in ("thoughts", "takeaway", "avoid") and text != case.situation
    ]
    parts = [f"{case.occurred_at:%Y-%m-%d} {_LABELS[case.purpose]}:", shorten(case.situation, 200)]
    parts += [f"Takeaway: {shorten(case.takeaway, 500)}"] if case.takeaway else account[:4]
    return " ".join(parts + ([f"Avoid: {shorten(case.avoid, 260)}"] if case.avoid else []))


def _changes(answer: dict[str, Any], shown: Cases) -> list[FiledContradiction]:
    """The model says which cases disagree. Which of them are the older is a fact, and code checks it."""
    changes = []
    for named in answer.get("contradictions", []):
        newer = {case.id: case.occurred_at for at, case in enumerate(shown, 1) if at in named["newer"]}
        older = {case.id: case.occurred_at for at, case in enumerate(shown, 1) if at in named["older"]}
        if older and newer and max(older.values()) < max(newer.values()) and older.keys() - newer.keys():
            name = f"c-{digest(sorted(older), sorted(newer))[:14]}"
            changes.append(FiledContradiction(name, shown[0].scope, older.keys() - newer.keys(), set(newer)))
    return changes


def _flaw(texts: dict[str, str], facts: Facts) -> str | None:
    if not (texts["applies_when"] and (texts["do"] or texts["avoid"])):
        return "a field was empty"
    if tally := _TALLY.search(" ".join(texts.values())):
        return f"'{tally[0]}' counts the cases, which code does"
    return facts.flaw(texts, had_example=False)


def _spread(items: Sequence[str], most: int) -> list[str]:
    """Up to `most` at even steps, always with the last, and with the first if there is room."""
    if len(items) <= most:
        return list(items)
    return [items[at] for at in np.linspace(len(items) - 1, 0, most).round().astype(int)[::-1]]
