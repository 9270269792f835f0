"""The recall index: its tables, how records and filters are coded in them, and every change to them.

Episodes and lessons share one table. Names and words are stored as hashes, so it holds nothing readable.
"""

import functools
import hashlib
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Float,
    Index,
    Integer,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    delete,
    exists,
    func,
    select,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, BIT

from extractor.records import EpisodeState, Filters, Outcome, StoredEpisode
from extractor.records.base import digest, microseconds
from extractor.records.episode import Purpose
from extractor.records.filters import labels
from extractor.records.knowledge import Lesson
from extractor.storage.database import PAGE, Rows
from extractor.storage.tables import Serial, episodes, metadata, settings

SPACE_SETTING = "embeddings"
OUTDATED = "index_outdated_after"
"""A setting of an upgraded db: the rows of the episodes with higher ids are still to be worked out again."""
CODE_BITS = 512
KEPT_REMOVALS = 50_000

# The `outcome` column holds a place in this list, or one of the two numbers for lessons.
VERDICTS: tuple[tuple[Outcome, Purpose], ...] = (
    ("success", "example"),
    ("partial", "warning"),
    ("failure", "warning"),
    ("unknown", "example"),
    ("success", "warning"),
    ("partial", "limit"),
    ("failure", "limit"),
    ("unknown", "warning"),
)
LESSON, PINNED_LESSON = 8, 9
STATES: tuple[EpisodeState, ...] = ("active", "flagged", "retired")

UNEMBEDDED = -1
"""The space of a lesson that has no vector yet. Lessons change in transactions, where no model may run."""

entries = Table(
    "episode_index",
    metadata,
    Column("seq", Serial, primary_key=True),
    # Or a lesson's id.
    Column("episode_id", Text, nullable=False),
    # Which embedding model; two are present during a reindex.
    Column("space", Integer, nullable=False),
    Column("scope", BigInteger, nullable=False),
    # A hash of an episode's id. Those with the lowest draws are a scope's random sample; lessons come last.
    Column("draw", BigInteger, nullable=False),
    Column("user", BigInteger, nullable=False),
    Column("conversation", BigInteger, nullable=False),
    Column("outcome", SmallInteger, nullable=False),
    Column("state", SmallInteger, nullable=False),
    Column("approved", Boolean, nullable=False),
    # Microseconds since 1970.
    Column("occurred", BigInteger, nullable=False),
    Column("labels", LargeBinary, nullable=False),
    # A signed byte for each dimension.
    Column("vector", LargeBinary, nullable=False),
    Column("terms", LargeBinary, nullable=False),
    # How many of the terms, from the front, say what the record is about.
    Column("leading", SmallInteger, nullable=False),
    # The vector and the terms as Postgres can index them. SQLite leaves these two, and their indexes, empty.
    Column("code", Text().with_variant(BIT(CODE_BITS), "postgresql")),
    Column("term_list", Text().with_variant(ARRAY(Integer), "postgresql")),
    Column("rating", Float, nullable=False, server_default="0"),
    # Hashes of the takeaway's words, by which repeats are known. For a lesson, one hash of its text.
    Column("advice", LargeBinary),
    # An episode's steps, as `recall.trails` packs them.
    Column("trail", LargeBinary),
    Index("episode_index_episode", "episode_id", "space", unique=True),
    Index("episode_index_scope", "space", "scope", "seq"),
    Index("episode_index_latest", "space", "scope", "occurred", sqlite_where=text("0")),
    Index("episode_index_sample", "space", "scope", "draw", "seq"),
    Index(
        "episode_index_lessons",
        *("scope", "outcome", "space", "user"),
        sqlite_where=text(f"outcome >= {LESSON}"),
        postgresql_where=text(f"outcome >= {LESSON}"),
    ),
    Index("episode_index_terms", "term_list", postgresql_using="gin", sqlite_where=text("0")),
    Index(
        "episode_index_nearest",
        "code",
        postgresql_using="hnsw",
        postgresql_ops={"code": "bit_hamming_ops"},
        sqlite_where=text("0"),
    ),
    sqlite_autoincrement=True,
)

# The latest removed rows, for processes that hold a folder's index in memory.
removals = Table(
    "episode_index_removals",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("entry", BigInteger, nullable=False),
    sqlite_autoincrement=True,
)

_NUMBER = settings.c.value["number"].as_integer()
SPACE_NUMBER = select(_NUMBER).where(settings.c.name == SPACE_SETTING).scalar_subquery()

_CHANGE_LOCK = int.from_bytes(b"ep:index")


def key(name: str | None) -> int:
    """A name as a signed 64-bit hash, and None as 0."""
    if name is None:
        return 0
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


def filter_columns(episode: StoredEpisode) -> dict[str, Any]:
    """The columns of an episode's row that filters and the order of hits go by."""
    return {
        "scope": key(episode.scope),
        "user": key(episode.user),
        "conversation": key(episode.conversation_id),
        "outcome": VERDICTS.index((episode.outcome, episode.purpose)),
        "state": STATES.index(episode.state),
        "approved": episode.approved,
        "occurred": microseconds(episode.occurred_at),
        "labels": b"".join(_labels(episode)),
        "rating": episode.rating,
    }


def _labels(labelled: StoredEpisode | Filters) -> list[bytes]:
    keys = sorted(map(key, labels(labelled.tags, labelled.metadata)))
    return [one.to_bytes(8, "little", signed=True) for one in keys]


def is_among(column: Any, values: Iterable[int]) -> Any:
    return functools.reduce(operator.or_, (column == value for value in values))


class RowFilter(NamedTuple):
    """Conditions on the rows of one scope. The same tests serve for SQL's columns and for numpy's."""

    tests: tuple[tuple[str, Callable[[Any, Any], Any], Any], ...] = ()
    """Each is a column's name, a comparison and a value."""
    labels: Sequence[bytes] = ()

    @classmethod
    def of(cls, filters: Filters) -> "RowFilter":
        """The rows of the episodes that a recall's `filters` admit."""
        outcomes = [place for place, (outcome, _) in enumerate(VERDICTS) if outcome in filters.outcomes]
        tests = (
            ("outcome", is_among, outcomes) if outcomes else ("outcome", operator.lt, LESSON),
            ("state", is_among, [STATES.index(state) for state in filters.states] or None),
            ("approved", operator.eq, filters.approved),
            ("user", operator.eq, key(filters.user) or None),
            ("conversation", operator.ne, key(filters.exclude_conversation) or None),
            ("occurred", operator.ge, filters.since and microseconds(filters.since)),
            ("occurred", operator.lt, filters.until and microseconds(filters.until)),
        )
        return cls(tuple(test for test in tests if test[2] is not None), _labels(filters))

    def narrowed(self, column: str, value: object, test: Callable[[Any, Any], Any] = is_among) -> "RowFilter":
        return RowFilter((*self.tests, (column, test, value)), self.labels)

    def applied_to(self, columns: Any) -> Any:
        """Whether each row passes the tests. The caller sees to the labels."""
        results = (test(columns[name], value) for name, test, value in self.tests)
        return functools.reduce(operator.and_, results)


class IndexRows(Rows):
    """Changes to the index. A `space` is the number of an embedding model."""

    def space_number(self) -> int | None:
        return self._connection.execute(select(SPACE_NUMBER)).scalar()

    def guard(self, *, alone: bool = False) -> Self:
        """Call it before each change to an episode's row. `alone` excludes all others until the commit."""
        if self._database.is_postgres:
            lock = func.pg_advisory_xact_lock if alone else func.pg_advisory_xact_lock_shared
            self._connection.execute(select(lock(_CHANGE_LOCK)))
        return self

    def insert(self, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self._connection.execute(entries.insert(), list(map(self._as_stored, rows)))

    def update(self, wanted: Mapping[str, Mapping[str, Any]]) -> None:
        """`wanted` maps a record's id to values for some of its columns."""
        found = select(entries).where(entries.c.episode_id.in_(wanted)).with_for_update()
        for row in self._connection.execute(found).mappings().all():
            self._change(dict(row), wanted[row["episode_id"]])

    def remove(self, *record_ids: str) -> None:
        """From every space, so that a reindex under way cannot bring back what is gone or changed."""
        self._delete(entries.c.episode_id.in_(record_ids))

    def replace(self, space: int, rows: Sequence[dict[str, Any]]) -> None:
        ids = [row["episode_id"] for row in rows]
        self._delete(entries.c.episode_id.in_(ids) & (entries.c.space == space))
        self.insert(rows)

    def episodes_after(self, after: str, limit: int, lacking: int | None = None) -> list[str]:
        """The next ids in their order: of all episodes, or of those that lack a row in a space."""
        ids = select(episodes.c.id).where(episodes.c.id > after).order_by(episodes.c.id).limit(limit)
        has_row = exists().where(entries.c.episode_id == episodes.c.id, entries.c.space == lacking)
        return list(self._connection.scalars(ids if lacking is None else ids.where(~has_row)))

    def remove_other_spaces(self, keep: int, limit: int) -> int:
        # Two ranges, because the index on `space` cannot serve `!=`.
        is_other = entries.c.space.between(0, keep - 1) | (entries.c.space > keep)
        others = select(entries.c.seq).where(is_other).limit(limit)
        return self._remove(entries, entries.c.seq.in_(others))

    def vectors(self, episode_ids: Sequence[str]) -> dict[str, bytes]:
        stored = select(entries.c.episode_id, entries.c.vector).where(entries.c.space == SPACE_NUMBER)
        pages = (episode_ids[start : start + PAGE] for start in range(0, len(episode_ids), PAGE))
        queries = (stored.where(entries.c.episode_id.in_(page)) for page in pages)
        return {name: vector for query in queries for name, vector in self._connection.execute(query)}

    def _as_stored(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        if not self._database.is_postgres:
            return {**columns, "code": None}
        terms = [term for (term,) in struct.iter_unpack("<i", columns.get("terms", b""))]
        return {**columns, "term_list": terms} if "terms" in columns else dict(columns)

    def _change(self, row: dict[str, Any], changes: Mapping[str, Any]) -> None:
        changes = self._as_stored(changes)
        if all(row[name] == value for name, value in changes.items()):
            return
        this_row = entries.c.seq == row.pop("seq")
        if self._database.is_postgres:
            self._update(entries, this_row, **changes)
        else:
            # A folder's readers follow only new and removed rows.
            self._delete(this_row)
            self.insert([{**row, **changes}])

    def _delete(self, condition: ColumnElement[bool]) -> None:
        removed = self._connection.scalars(delete(entries).where(condition).returning(entries.c.seq)).all()
        if removed and not self._database.is_postgres:
            self._connection.execute(removals.insert(), [{"entry": seq} for seq in removed])
            newest = select(func.max(removals.c.seq)).scalar_subquery()
            self._remove(removals, removals.c.seq <= newest - KEPT_REMOVALS)


def _lesson_row(lesson: Lesson) -> dict[str, Any]:
    """A current lesson's row, less what the first recall that needs it fills in."""
    return {
        "episode_id": lesson.id,
        "space": UNEMBEDDED,
        "scope": key(lesson.scope),
        "draw": 2**63 - 1,
        "user": key(lesson.user),
        "conversation": 0,
        "outcome": PINNED_LESSON if lesson.pinned else LESSON,
        "state": STATES.index("active"),
        "approved": lesson.state == "verified",
        "occurred": microseconds(lesson.recorded_at),
        "labels": b"",
        "vector": b"",
        "terms": b"",
        "leading": 0,
        "advice": digest(lesson.applies_when, lesson.do, lesson.avoid).encode(),
    }


class LessonIndexRows(IndexRows):
    """The rows of the current lessons."""

    def put(self, lesson: Lesson) -> None:
        """It keeps its vector while its text stays the same."""
        row = _lesson_row(lesson)
        advice = self._connection.scalar(select(entries.c.advice).where(entries.c.episode_id == lesson.id))
        if lesson.is_current and advice == row["advice"]:
            self.update({lesson.id: {name: row[name] for name in ("user", "outcome", "approved")}})
        else:
            self.remove(lesson.id)
            self.insert([row] if lesson.is_current else [])

    def fill_in(self, lesson: Lesson, columns: Mapping[str, Any]) -> None:
        """Give a lesson its vector and terms, unless its text has changed since it was read."""
        as_read = (entries.c.episode_id == lesson.id, entries.c.advice == _lesson_row(lesson)["advice"])
        # A writer may hold this row and wait for another of ours. It is then filled in by a later recall.
        found = select(entries).where(*as_read).with_for_update(skip_locked=True)
        if row := self._connection.execute(found).mappings().first():
            self._change(dict(row), columns)

    def unembed(self) -> None:
        self._update(entries, entries.c.outcome >= LESSON, space=UNEMBEDDED, code=None)
