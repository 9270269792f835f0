"""Group similar episodes, and have the model write each group's lesson and name its contradictions."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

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

Item = TypeVar("Item")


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


@dataclass(eq=False)
class _Case:
    """One line of a request. It stands for all the episodes that teach the same in the same words."""

    label: str
    teaching: str
    episodes: list[StoredEpisode]
    """Oldest first."""

    def __str__(self) -> str:
        dates = dict.fromkeys(f"{self.episodes[at].occurred_at:%Y-%m-%d}" for at in (0, -1))
        times = f" ({len(self.episodes)} cases)" if len(self.episodes) > 1 else ""
        situation = shorten(self.episodes[-1].situation, 200)
        return one_line(f"{' to '.join(dates)}{times} {self.label}: {situation} {self.teaching}")


@dataclass
class _Change:
    """A contradiction as the model named it."""

    older: list[_Case]
    newer: list[_Case]

    def is_like(self, known: FiledContradiction) -> bool:
        return bool(_ids(self.older) & known.older and _ids(self.newer) & known.newer)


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
        counts = {"groups": 0, "unchanged": 0, "contradictions": 0, "calls": 0}
        written: list[Lesson] = []
        failures: list[str] = []
        for members, sample in self._groups(scope, min_support):
            with self._catalog.read() as transaction:
                episodes = transaction.episodes.by_ids(sample)
                is_known = transaction.lessons.has_group(_hash(episodes))
            if not _outline(episodes, min_support):
                continue
            counts["groups"] += 1
            counts["unchanged"] += is_known
            meter = Meter(scope=episodes[0].scope)
            try:
                if not is_known:
                    lesson, contradictions = self._consolidate(episodes, members, min_support, meter)
                    written += [lesson] if lesson else []
                    counts["contradictions"] += contradictions
            except PausedError:
                raise
            except ModelError as error:
                failures.append(f"The group of episode {episodes[0].id}: {error}")
            counts["calls"] += meter.usage.calls
            on_group()
        return Consolidation(written=written, failures=failures, **counts)

    def _groups(self, scope: str | None, smallest: int) -> Iterator[tuple[list[str], list[str]]]:
        """The ids in each group, oldest first, and those that speak for it: at most one for each person."""
        with self._catalog.read() as transaction:
            scopes = [scope] if scope else transaction.episodes.scopes()
        for name in scopes:
            judged = Filters(scope=name, states=("active",), outcomes=("success", "partial", "failure"))
            with self._catalog.read() as transaction:
                people = transaction.rows(CaseRows).people(judged)
            for members in _similar_groups(self._index, list(people)):
                latest = set({people[member]: member for member in members}.values())
                voices = [member for member in members if member in latest]
                if len(voices) >= smallest:
                    yield members, _spread(voices[:-LATEST_CASES], EARLIER_CASES) + voices[-LATEST_CASES:]

    def _consolidate(
        self, episodes: list[StoredEpisode], members: list[str], min_support: int, meter: Meter
    ) -> tuple[Lesson | None, int]:
        """Gives the lesson, if today's rule has enough support, and the number of new contradictions."""
        scope = episodes[0].scope
        group_hash = _hash(episodes)
        shown = self._fitting(self._cases(episodes))
        texts, changes = self._write(shown, meter, checks=not self._model.profile.is_small)
        with self._catalog.read() as transaction:
            dismissed = [one for one in transaction.rows(ContradictionRows).in_scope(scope) if one.dismissed]
            rejected = transaction.lessons.rejected(scope)
        changes = [change for change in changes if not any(map(change.is_like, dismissed))]
        for change in changes:
            self._sweep(change, shown, members, meter)

        outdated = _ids([case for change in changes for case in change.older])
        evidence = [episode for episode in episodes if episode.id not in outdated]
        lesson = _outline(evidence, min_support)
        if lesson and changes:
            texts, _ = self._write(self._fitting(self._cases(evidence)), meter, checks=False)
        if lesson:
            lesson = lesson.model_copy(update=Redactor(self._redaction).value(texts))
            like = lifecycle.like_rejected(self._index, lesson, rejected)
            lesson = lesson.model_copy(update={"model": self._model.name, "rejected_before": like})

        with self._catalog.write() as transaction:
            # During the calls, a case may have been forgotten or edited, or another process was quicker.
            current = transaction.episodes.by_ids([episode.id for episode in episodes], lock=True)
            if _hash(current) != group_hash or transaction.lessons.has_group(group_hash):
                return None, 0
            if lesson:
                words = lifecycle.shared_words(lesson, evidence)
                filed = FiledLesson(lesson=lesson, evidence=words, group_hash=group_hash)
                lesson = lifecycle.file_successor(transaction, filed, members)
            news = sum(_file(transaction, scope, one, None if lesson else group_hash) for one in changes)
        return lesson, news

    def _cases(self, episodes: Sequence[StoredEpisode]) -> list[_Case]:
        """The episodes in their shared form, ordered by when each teaching was last seen."""
        episodes = sorted(episodes, key=lambda episode: (episode.occurred_at, episode.id))
        copies = self._sharer.show(None, episodes, sharing="depersonalised").episodes
        cases: dict[tuple[str, str], _Case] = {}
        for copy in filter(None, copies):
            key = (_LABELS[copy.purpose], _teaching(copy))
            earlier = cases.pop(key).episodes if key in cases else []
            cases[key] = _Case(*key, [*earlier, copy])
        return list(cases.values())

    def _fitting(self, cases: Sequence[_Case]) -> list[_Case]:
        """As many as the model can read, from both ends of the group's history, and of both outcomes."""
        if not cases:
            raise ModelError(
                "Its episodes say too little without their owners' details to draw a lesson from."
            )
        room = CHARACTERS_SHOWN_TO_SMALL if self._model.profile.is_small else CHARACTERS_SHOWN
        sides = [[case for case in cases if (case.label == "Failure") == bad] for bad in (False, True)]
        for most in range(LATEST_CASES + EARLIER_CASES, 0, -1):
            chosen = {case for side in sides for case in _spread(side, most)}
            shown = [case for case in cases if case in chosen]
            if len(_numbered(shown)) <= room:
                break
        return shown

    def _write(
        self, shown: Sequence[_Case], meter: Meter, *, checks: bool
    ) -> tuple[dict[str, str], list[_Change]]:
        """The lesson's texts; and if it `checks`, the contradictions."""
        facts = Facts([Message(role="user", content=_numbered(shown))], "")
        failures = sum(case.label == "Failure" for case in shown)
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

    def _ask(self, shown: Sequence[_Case], meter: Meter, checks: bool, problem: str | None) -> dict[str, Any]:
        note = [prompt("lesson_request")]
        note += [prompt("lesson_contradictions")] if checks else []
        note += [prompt("correction", problem=problem)] if problem else []
        shape = CheckedLesson if checks else WrittenLesson
        answer = ask(self._model, Request(prompt("lesson"), _numbered(shown), shape, "\n".join(note)), meter)
        return shape.model_validate(answer).model_dump()

    def _sweep(self, change: _Change, shown: Sequence[_Case], members: Sequence[str], meter: Meter) -> None:
        """Add the rest of the group's cases that follow the older rule, so that one action retires all."""
        seen = _ids(shown)
        with self._catalog.read() as transaction:
            rest = transaction.episodes.by_ids([one for one in members if one not in seen][-SWEPT_CASES:])
        latest = change.newer[-1].episodes[-1].occurred_at
        cases = self._cases([episode for episode in rest if episode.occurred_at < latest])
        judged = {case.teaching: case in change.older for case in shown}
        change.older += [case for case in cases if judged.get(case.teaching)]
        unjudged = [case for case in cases if case.teaching not in judged]
        witnesses = change.newer[-3:]
        while unjudged:
            page = self._fitting(unjudged)
            unjudged = [case for case in unjudged if case not in page]
            for more in _changes(self._ask(page + witnesses, meter, True, None), page + witnesses):
                if any(case in witnesses for case in more.newer):
                    change.older += [case for case in more.older if case in page]


def open_contradictions(transaction: Transaction, scope: str) -> list[Contradiction]:
    """Those that nobody has dismissed and whose sides are both still recalled, the latest first."""

    def active(ids: frozenset[str]) -> list[StoredEpisode]:
        found = [episode for episode in transaction.episodes.by_ids(sorted(ids)) if episode.state == "active"]
        return sorted(found, key=lambda episode: episode.occurred_at, reverse=True)

    found = [
        Contradiction(id=filed.id, scope=scope, older=older, newer=newer)
        for filed in transaction.rows(ContradictionRows).in_scope(scope)
        if not filed.dismissed and (newer := active(filed.newer)) and (older := active(filed.older))
    ]
    return sorted(found, key=lambda one: one.newer[0].occurred_at, reverse=True)


def _file(transaction: Transaction, scope: str, change: _Change, group_hash: str | None) -> bool:
    """Store a contradiction, joined to one that names the same change. Returns whether it is news."""
    rows = transaction.rows(ContradictionRows)
    older, newer = _ids(change.older), _ids(change.newer)
    known = next(filter(change.is_like, rows.in_scope(scope, lock=True)), None)
    filed = known or FiledContradiction(f"c-{digest(sorted(older), sorted(newer))[:14]}", scope, older, newer)
    newer |= filed.newer - older
    rows.put(filed._replace(older=(older | filed.older) - newer, newer=newer, group_hash=group_hash))
    return known is None or not older <= known.older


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
    mistakes = sum(episode.purpose == "warning" for episode in episodes)
    lesson = Lesson(
        id=f"l-{digest(_hash(episodes), now)[:14]}",
        scope=episodes[0].scope,
        applies_when="",
        origin="consolidated",
        side="failure" if 2 * mistakes > len(episodes) else "success",
        min_support=min_support,
        recorded_at=now,
    )
    lesson = lifecycle.counted(lesson, episodes)
    return lesson if lesson.cases_for >= min_support else None


def _hash(episodes: Sequence[StoredEpisode]) -> str:
    """Stored with lessons. A change to it would have every group sent to the model again."""

    def texts(episode: StoredEpisode) -> str:
        return digest(episode.content, episode.avoid, *filter(None, [episode.takeaway]))

    return digest(
        sorted((episode.id, episode.outcome, episode.state, texts(episode)) for episode in episodes)
    )


def _teaching(copy: StoredEpisode) -> str:
    """The takeaway, or for lack of one what happened."""
    account = [
        shorten(text, 260)
        for name, text in copy.content.items()
        if isinstance(text, str) and name not in ("thoughts", "takeaway", "avoid") and text != copy.situation
    ]
    parts = [f"Takeaway: {shorten(copy.takeaway, 500)}"] if copy.takeaway else account[:4]
    return " ".join(parts + ([f"Avoid: {shorten(copy.avoid, 260)}"] if copy.avoid else []))


def _numbered(cases: Sequence[_Case]) -> str:
    return "\n".join(f"[{number}] {case}" for number, case in enumerate(cases, 1))


def _changes(answer: dict[str, Any], shown: Sequence[_Case]) -> list[_Change]:
    """The model says which cases disagree. Which of them are the older is a fact, and code checks it."""
    changes = []
    for named in answer.get("contradictions", []):
        newer = [case for number, case in enumerate(shown, 1) if number in named["newer"]]
        older = [
            case for number, case in enumerate(shown, 1) if number in named["older"] and case not in newer
        ]
        if older and newer and older[-1].episodes[-1].occurred_at < newer[-1].episodes[-1].occurred_at:
            changes.append(_Change(older, newer))
    return changes


def _flaw(texts: dict[str, str], facts: Facts) -> str | None:
    if not (texts["applies_when"] and (texts["do"] or texts["avoid"])):
        return "a field was empty"
    if tally := _TALLY.search(" ".join(texts.values())):
        return f"'{tally[0]}' counts the cases, which code does"
    return facts.flaw(texts, had_example=False)


def _ids(cases: Sequence[_Case]) -> frozenset[str]:
    return frozenset(episode.id for case in cases for episode in case.episodes)


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` at even steps, always with the last, and with the first if there is room."""
    if len(items) <= most:
        return list(items)
    return [items[at] for at in np.linspace(len(items) - 1, 0, most).round().astype(int)[::-1]]
