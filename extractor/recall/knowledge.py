"""Choose the lessons and preferences that bear on a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from extractor.recall.embedder import Vectors, unit
from extractor.recall.entries import packed
from extractor.recall.index import RecallIndex
from extractor.recall.query import Query
from extractor.recall.space import Space
from extractor.recent import Recent
from extractor.records.knowledge import ALWAYS, Lesson, Preference
from extractor.sharing import DEFAULT_SHARING, Sharer
from extractor.storage.catalog import Catalog
from extractor.storage.index_lessons import NOBODY, IndexedLesson, LessonIndexRows
from extractor.storage.standing import Standing
from extractor.text.words import keywords

LESSONS_RECALLED = 2
LESSONS_READ = 6
"""More than are recalled, since some may not be shown to this user."""
PREFERENCES_RECALLED = 4
CITATION_MERIT = 2
CACHED_OWNERS = 1024


@dataclass(frozen=True)
class _Situations:
    """When each of one owner's lessons applies."""

    stamp: tuple[int, int]
    ids: list[str]
    is_verified: list[bool]
    vectors: Vectors


class Knowledge:
    """Finds lessons and preferences. It keeps the lessons' vectors, and reads only the best lessons."""

    def __init__(self, catalog: Catalog, index: RecallIndex, sharer: Sharer) -> None:
        self._catalog = catalog
        self._index = index
        self._sharer = sharer
        self._situations: Recent[_Situations] = Recent(CACHED_OWNERS)

    def lessons(
        self, asked: Query, recalled: Sequence[str], scope: str, user: str | None, standing: Standing
    ) -> list[Lesson]:
        """Those that cite a recalled episode or whose situation is like the request, as `user` may see them.

        A lesson from another user's task is found only through that task's episode.
        """
        if not standing.has_lessons or not asked.turns:
            return []
        merits: dict[str, float] = {}
        for owner, stamp in ((NOBODY, standing.common_lessons), (user, standing.own_lessons)):
            if owner is not None and stamp is not None:
                merits |= self._most_similar(asked, scope, owner, stamp, bool(standing.approved_only))
        with self._catalog.read() as transaction:
            rows = transaction.rows(LessonIndexRows)
            for lesson_id, is_verified in rows.citing(recalled).items():
                if is_verified or not standing.approved_only:
                    merits[lesson_id] = merits.get(lesson_id, 0) + CITATION_MERIT
            best = sorted(merits, key=lambda lesson_id: -merits[lesson_id])[:LESSONS_READ]
            records = rows.records(best)
        found = [records[name] for name in best if name in records and records[name].is_current]
        shown: list[Lesson] = []
        while found and len(shown) < LESSONS_RECALLED:
            batch = found[: LESSONS_RECALLED - len(shown)]
            del found[: len(batch)]
            copies = self._sharer.show(user, (), batch, standing.sharing or DEFAULT_SHARING).lessons
            shown += filter(None, copies)
        return shown

    def preferences(self, asked: Query, scope: str, user: str | None, standing: Standing) -> list[Preference]:
        """Those that hold everywhere, and those whose context the user's request names or resembles."""
        if not user or not standing.has_preferences:
            return []
        with self._catalog.read() as transaction:
            current = [p for p in transaction.preferences.of_owner(scope, user) if p.state == "current"]
        said = keywords(" ".join(turn.text for turn in asked.turns))
        fitting = []
        for preference in reversed(current):
            named = keywords(preference.context)
            is_named = preference.context.lower() == ALWAYS or len(named & said) > len(named) / 2
            if is_named or self._resembles(asked, preference.context):
                fitting.append(preference)
        return fitting[:PREFERENCES_RECALLED]

    def _resembles(self, asked: Query, context: str) -> bool:
        if not asked.turns:
            return False
        space = self._index.space
        return bool(self._margins(asked, self._index.embed_turns([context], space), space)[0] >= 0)

    def _margins(self, asked: Query, vectors: Vectors, space: Space) -> Vectors:
        """For each vector, its best similarity to a turn, less the level at which two are alike."""
        turns = self._index.embed_turns([turn.text for turn in asked.turns], space)
        return np.asarray((vectors @ turns.T).max(axis=1) - space.similar_above)

    def _most_similar(
        self, asked: Query, scope: str, owner: str, stamp: int, verified_only: bool
    ) -> dict[str, float]:
        space = self._index.space
        known = self._situations.get((scope, owner))
        if known is None or known.stamp != (space.number, stamp):
            known = self._situations.put((scope, owner), self._read_situations(scope, owner, space, stamp))
        margins = self._margins(asked, known.vectors, space)
        alike = np.flatnonzero((margins >= 0) & (known.is_verified if verified_only else True))
        best = alike[(-margins[alike]).argsort(kind="stable")[:LESSONS_READ]]
        return {known.ids[at]: float(margins[at]) for at in best}

    def _read_situations(self, scope: str, owner: str, space: Space, stamp: int) -> _Situations:
        with self._catalog.read() as transaction:
            rows = transaction.rows(LessonIndexRows).of_owner(scope, owner)
        vectors = {row.seq: row.vector for row in rows if row.vector and row.space == space.number}
        if new := [row for row in rows if row.seq not in vectors]:
            vectors |= self._embed(new, space)
        rows = [row for row in rows if row.seq in vectors]
        matrix = np.frombuffer(b"".join(vectors[row.seq] for row in rows), np.int8)
        return _Situations(
            stamp=(space.number, stamp),
            ids=[row.lesson_id for row in rows],
            is_verified=[row.verified for row in rows],
            vectors=unit(matrix.reshape(-1, space.dimensions)),
        )

    def _embed(self, rows: Sequence[IndexedLesson], space: Space) -> dict[int, bytes]:
        """The vectors are stored too, so that no other process has to make them."""
        with self._catalog.read() as transaction:
            lessons = transaction.rows(LessonIndexRows).records([row.lesson_id for row in rows])
        texts = {row.seq: lessons[row.lesson_id].applies_when for row in rows if row.lesson_id in lessons}
        distinct = list(dict.fromkeys(texts.values()))
        by_text = dict(zip(distinct, map(packed, self._index.embed(distinct, space)), strict=True))
        vectors = {seq: by_text[text] for seq, text in texts.items()}
        with self._catalog.write() as transaction:
            transaction.rows(LessonIndexRows).keep_vectors(space.number, vectors)
        return vectors
