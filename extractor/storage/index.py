"""The recall index: its tables, how records and filters are coded in them, and every change to them.

Episodes and lessons share one table. Names and words are stored as hashes, so it holds nothing readable.
"""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Float,
    Index,
    Integer,
    LargeBinary,
    Select,
    SmallInteger,
    Table,
    Text,
    bindparam,
    delete,
    exists,
    func,
    literal_column,
    select,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, BIT

from extractor.records import EpisodeState, Filters, Outcome, StoredEpisode
from extractor.records.base import microseconds
from extractor.records.episode import Purpose
from extractor.records.filters import labels
from extractor.records.knowledge import Lesson
from extractor.storage.database import PAGE, Rows
from extractor.storage.tables import Serial, episodes, metadata, settings

SPACE_SETTING = "embeddings"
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
    # A hash of the takeaway or of the lesson's text, or 0 if there is none.
    Column("advice", BigInteger, nullable=False, server_default="0"),
    Index("episode_index_episode", "episode_id", "space", unique=True),
    Index("episode_index_scope", "space", "scope", "seq"),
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

# An episode's steps as `recall.trails` packs them. They do not depend on the embedding model.
trails = Table(
    "episode_trails",
    metadata,
    Column("episode_id", Text, primary_key=True),
    Column("moves", LargeBinary, nullable=False),
)

# With a literal, since SQLite uses a partial index only for a condition that repeats its own.
IS_LESSON = entries.c.outcome >= literal_column(str(LESSON))
SPACE_NUMBER = select(settings.c.value["number"].as_integer()).where(settings.c.name == SPACE_SETTING)

_CHANGE_LOCK = int.from_bytes(b"ep:index")
_ADD = entries.insert()
_ADD_TRAILS = trails.insert()
_REMOVE_TRAILS = delete(trails).where(trails.c.episode_id.in_(bindparam("ids", expanding=True)))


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
        "labels": b"".join(map(packed_label, _label_keys(episode))),
        "rating": episode.rating,
        "advice": key(episode.takeaway or None),
    }


def packed_label(label: int) -> bytes:
    return label.to_bytes(8, "little", signed=True)


def _label_keys(labelled: StoredEpisode | Filters) -> list[int]:
    return sorted(map(key, labels(labelled.tags, labelled.metadata)))


@dataclass(frozen=True)
class RowFilter:
    """Conditions on the rows of one scope."""

    among: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For some columns, the values that they may have."""
    not_conversation: int | None = None
    since: int | None = None
    until: int | None = None
    labels: Sequence[int] = ()

    @classmethod
    def of(cls, filters: Filters) -> "RowFilter":
        """The rows of the episodes that `filters` admits."""
        outcomes = filters.outcomes or [outcome for outcome, _ in VERDICTS]
        among = {"outcome": [place for place, (outcome, _) in enumerate(VERDICTS) if outcome in outcomes]}
        if filters.user is not None:
            among["user"] = [key(filters.user)]
        if filters.conversation_id is not None:
            among["conversation"] = [key(filters.conversation_id)]
        if filters.states:
            among["state"] = [STATES.index(state) for state in filters.states]
        if filters.approved is not None:
            among["approved"] = [filters.approved]
        return cls(
            among=among,
            not_conversation=key(filters.exclude_conversation) if filters.exclude_conversation else None,
            since=microseconds(filters.since) if filters.since else None,
            until=microseconds(filters.until) if filters.until else None,
            labels=_label_keys(filters),
        )

    def narrowed(self, column: str, values: Collection[int]) -> "RowFilter":
        """The rows that also have one of these values in the column."""
        among = {**self.among, column: [value for value in self.among.get(column, values) if value in values]}
        return RowFilter(among, self.not_conversation, self.since, self.until, self.labels)


class IndexRows(Rows):
    """Changes to the index. A `space` is the number of an embedding model."""

    def space_number(self) -> int | None:
        number: int | None = self._connection.scalar(SPACE_NUMBER)
        return number

    def guard(self, *, alone: bool = False) -> None:
        """Call it before each change to an episode's row. `alone` excludes all others until the commit."""
        if self._database.is_postgres:
            lock = func.pg_advisory_xact_lock if alone else func.pg_advisory_xact_lock_shared
            self._connection.execute(select(lock(_CHANGE_LOCK)))

    def insert(self, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self._connection.execute(_ADD, list(rows))

    def update(self, wanted: Mapping[str, Mapping[str, Any]]) -> None:
        """`wanted` maps a record's id to values for some of its columns."""
        for batch in _batches(list(wanted)):
            found = select(entries).where(entries.c.episode_id.in_(batch)).with_for_update()
            for row in self._connection.execute(found).mappings().all():
                self._change(dict(row), wanted[row["episode_id"]])

    def remove_rows(self, record_ids: Sequence[str]) -> None:
        """From every space, so that a reindex under way cannot bring back what is gone or changed."""
        for batch in _batches(record_ids):
            self._delete(entries.c.episode_id.in_(batch))

    def add_trails(self, packed: Mapping[str, bytes]) -> None:
        if rows := [{"episode_id": name, "moves": moves} for name, moves in packed.items() if moves]:
            self._connection.execute(_ADD_TRAILS, rows)

    def remove_trails(self, episode_ids: Sequence[str]) -> None:
        for batch in _batches(episode_ids):
            self._connection.execute(_REMOVE_TRAILS, {"ids": batch})

    def vectors(self, space: int, episode_ids: Sequence[str]) -> dict[str, bytes]:
        stored = select(entries.c.episode_id, entries.c.vector).where(entries.c.space == space)
        return {
            row.episode_id: row.vector
            for batch in _batches(episode_ids)
            for row in self._connection.execute(stored.where(entries.c.episode_id.in_(batch)))
        }

    def _change(self, row: dict[str, Any], changes: Mapping[str, Any]) -> None:
        if all(row[name] == value for name, value in changes.items()):
            return
        this_row = entries.c.seq == row.pop("seq")
        if self._database.is_postgres:
            self._connection.execute(entries.update().where(this_row).values(changes))
        else:
            # A folder's readers follow only new and removed rows.
            self._delete(this_row)
            self.insert([{**row, **changes}])

    def _delete(self, condition: ColumnElement[bool]) -> None:
        removed = self._connection.scalars(delete(entries).where(condition).returning(entries.c.seq)).all()
        if removed and not self._database.is_postgres:
            self._connection.execute(removals.insert(), [{"entry": seq} for seq in removed])
            newest = select(func.max(removals.c.seq)).scalar_subquery()
            self._connection.execute(delete(removals).where(removals.c.seq <= newest - KEPT_REMOVALS))


def lesson_row(lesson: Lesson) -> dict[str, Any]:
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
        "advice": key("\n".join([lesson.applies_when, lesson.do, lesson.avoid])),
    }


class LessonIndexRows(IndexRows):
    """The rows of the current lessons."""

    def put(self, lesson: Lesson) -> None:
        """It keeps its vector while its text stays the same."""
        row = lesson_row(lesson)
        advice = self._connection.scalar(select(entries.c.advice).where(entries.c.episode_id == lesson.id))
        if lesson.is_current and advice == row["advice"]:
            self.update({lesson.id: {name: row[name] for name in ("user", "outcome", "approved")}})
        else:
            self.remove(lesson.id)
            self.insert([row] if lesson.is_current else [])

    def remove(self, lesson_id: str) -> None:
        self.remove_rows([lesson_id])

    def fill_in(self, lesson: Lesson, columns: Mapping[str, Any]) -> None:
        """Give a lesson its vector and terms, unless its text has changed since it was read."""
        as_read = (entries.c.episode_id == lesson.id, entries.c.advice == lesson_row(lesson)["advice"])
        # A writer may hold this row and wait for another of ours. It is then filled in by a later recall.
        found = select(entries).where(*as_read).with_for_update(skip_locked=True)
        if row := self._connection.execute(found).mappings().first():
            self._change(dict(row), columns)


class ReindexRows(IndexRows):
    """The episodes that have no row in a new space yet, as their ids and JSON records."""

    def count_missing(self, space: int) -> int:
        return self._connection.scalar(select(func.count()).select_from(_missing(space).subquery())) or 0

    def missing(self, space: int, after: str = "", limit: int | None = None) -> dict[str, str]:
        page = _missing(space).where(episodes.c.id > after).order_by(episodes.c.id).limit(limit)
        return {row.id: row.record for row in self._connection.execute(page)}

    def missing_among(self, space: int, episode_ids: Sequence[str]) -> dict[str, str]:
        rows = self._connection.execute(_missing(space).where(episodes.c.id.in_(episode_ids)))
        return {row.id: row.record for row in rows}

    def unembed_lessons(self) -> None:
        self._connection.execute(entries.update().where(IS_LESSON).values(space=UNEMBEDDED, code=None))

    def remove_other_spaces(self, keep: int, limit: int) -> int:
        # Two ranges, because the index on `space` cannot serve `!=`.
        is_other = entries.c.space.between(0, keep - 1) | (entries.c.space > keep)
        others = select(entries.c.seq).where(is_other).limit(limit)
        return self._connection.execute(delete(entries).where(entries.c.seq.in_(others))).rowcount


def _missing(space: int) -> Select[str, str]:
    has_row = exists().where(entries.c.episode_id == episodes.c.id, entries.c.space == space)
    return select(episodes.c.id, episodes.c.record).where(~has_row)


def _batches(record_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(record_ids), PAGE):
        yield record_ids[start : start + PAGE]
