"""The recall index's rows. `search` decides what is in them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam, delete, exists, func, select

from extractor.storage.database import Rows
from extractor.storage.index_tables import entries, removals, trails
from extractor.storage.tables import episodes, settings

SPACE_SETTING = "embeddings"
OUTDATED_SETTING = "index_outdated_after"
"""The rows of episodes with a later id than this are as an older version wrote them."""
IDS_PER_STATEMENT = 500
KEPT_REMOVALS = 50_000

SHEET_COLUMNS = ("episode_id", "vector", "terms", "leading", "outcome", "usefulness")
"""What ranking needs of a row."""
FACET_COLUMNS = ("seq", "draw", "user", "conversation", "occurred", "state", "approved")

_CHANGE_LOCK = int.from_bytes(b"ep:index")
SPACE_NUMBER = select(settings.c.value["number"].as_integer()).where(settings.c.name == SPACE_SETTING)
_IN_SCOPE = (entries.c.space == bindparam("space"), entries.c.scope == bindparam("scope"))
_STAMP = select(
    select(func.coalesce(func.max(entries.c.seq), 0)).where(*_IN_SCOPE).scalar_subquery(),
    select(func.coalesce(func.max(removals.c.seq), 0)).scalar_subquery(),
)
_ROWS_AFTER = (
    select(*(entries.c[name] for name in (*SHEET_COLUMNS, "labels", *FACET_COLUMNS)))
    .where(*_IN_SCOPE, entries.c.seq > bindparam("after"))
    .order_by(entries.c.seq)
    .limit(bindparam("count"))
)
_TRAILS = select(trails).where(trails.c.episode_id.in_(bindparam("ids", expanding=True)))
_ADD = entries.insert()
_ADD_TRAILS = trails.insert()
_REMOVE_TRAILS = delete(trails).where(trails.c.episode_id.in_(bindparam("ids", expanding=True)))


class IndexRows(Rows):
    """The episodes' vectors and terms. A `space` is the number of an embedding model."""

    def space_number(self) -> int | None:
        number: int | None = self._connection.scalar(SPACE_NUMBER)
        return number

    def guard(self, *, alone: bool = False) -> None:
        """Call it before each change. `alone` excludes all other changes until the commit."""
        if self._database.is_postgres:
            lock = func.pg_advisory_xact_lock if alone else func.pg_advisory_xact_lock_shared
            self._connection.execute(select(lock(_CHANGE_LOCK)))

    def insert(self, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self._connection.execute(_ADD, list(rows))

    def remove(self, episode_ids: Sequence[str]) -> None:
        """From every space, so that a reindex under way cannot bring back what is gone or changed."""
        for batch in _batches(episode_ids):
            self._delete(entries.c.episode_id.in_(batch))

    def update(self, wanted: dict[str, dict[str, Any]]) -> None:
        """`wanted` maps an episode's id to values for some of its columns."""
        for batch in _batches(list(wanted)):
            found = select(entries).where(entries.c.episode_id.in_(batch)).with_for_update()
            for row in self._connection.execute(found).mappings().all():
                changes = wanted[row["episode_id"]]
                if any(row[name] != value for name, value in changes.items()):
                    self._change(dict(row), changes)

    def vectors(self, space: int, episode_ids: Sequence[str]) -> dict[str, bytes]:
        stored = select(entries.c.episode_id, entries.c.vector).where(entries.c.space == space)
        return {
            row.episode_id: row.vector
            for batch in _batches(episode_ids)
            for row in self._connection.execute(stored.where(entries.c.episode_id.in_(batch)))
        }

    def _change(self, row: dict[str, Any], changes: dict[str, Any]) -> None:
        this_row = entries.c.seq == row.pop("seq")
        if self._database.is_postgres:
            self._connection.execute(entries.update().where(this_row).values(changes))
        else:
            # A folder's readers follow only new and removed rows.
            self._delete(this_row)
            self.insert([row | changes])

    def _delete(self, condition: ColumnElement[bool]) -> None:
        removed = self._connection.scalars(delete(entries).where(condition).returning(entries.c.seq)).all()
        if removed and not self._database.is_postgres:
            self._connection.execute(removals.insert(), [{"entry": seq} for seq in removed])
            newest = select(func.max(removals.c.seq)).scalar_subquery()
            self._connection.execute(delete(removals).where(removals.c.seq <= newest - KEPT_REMOVALS))


class TrailRows(Rows):
    """The packed moves of each episode."""

    def of(self, episode_ids: Sequence[str]) -> dict[str, bytes]:
        return dict(self._connection.execute(_TRAILS, {"ids": episode_ids}).all()) if episode_ids else {}

    def add(self, moves: Mapping[str, bytes]) -> None:
        if rows := [{"episode_id": name, "moves": packed} for name, packed in moves.items() if packed]:
            self._connection.execute(_ADD_TRAILS, rows)

    def remove(self, episode_ids: Sequence[str]) -> None:
        for batch in _batches(episode_ids):
            self._connection.execute(_REMOVE_TRAILS, {"ids": batch})


class MirrorRows(Rows):
    """What a process reads to keep its copy of a folder's index up to date."""

    def stamp(self, space: int, scope: int) -> tuple[int, int]:
        """The numbers of the scope's last row, and of the db's last removal."""
        last_row, last_removal = self._connection.execute(_STAMP, {"space": space, "scope": scope}).one()
        return last_row, last_removal

    def rows_after(self, space: int, scope: int, after: int, count: int) -> Sequence[Sequence[Any]]:
        """Each has `SHEET_COLUMNS`, the labels, and `FACET_COLUMNS`."""
        asked = {"space": space, "scope": scope, "after": after, "count": count}
        with self._connection.execute(_ROWS_AFTER, asked) as result:
            # The driver's plain tuples: wrapping each in a Row would double a cold start.
            return result.cursor.fetchall()

    def removed_after(self, removal: int) -> list[int] | None:
        """The rows removed since then, or None if that is too long ago to be known."""
        since = select(removals).where(removals.c.seq > removal).order_by(removals.c.seq)
        notes = self._connection.execute(since).all()
        return None if notes[0].seq > removal + 1 else [note.entry for note in notes]


class ReindexRows(Rows):
    """The episodes that have no row in a new space yet, as their ids and JSON records."""

    def ids_after(self, after: str, limit: int) -> list[str]:
        """Of all episodes, in order."""
        page = select(episodes.c.id).where(episodes.c.id > after).order_by(episodes.c.id).limit(limit)
        return list(self._connection.scalars(page))

    def count_missing(self, space: int) -> int:
        return self._connection.scalar(select(func.count()).select_from(_missing(space).subquery())) or 0

    def missing(self, space: int, after: str = "", limit: int | None = None) -> dict[str, str]:
        page = _missing(space).where(episodes.c.id > after).order_by(episodes.c.id).limit(limit)
        return {row.id: row.record for row in self._connection.execute(page)}

    def missing_among(self, space: int, episode_ids: Sequence[str]) -> dict[str, str]:
        rows = self._connection.execute(_missing(space).where(episodes.c.id.in_(episode_ids)))
        return {row.id: row.record for row in rows}

    def remove_other_spaces(self, keep: int, limit: int) -> int:
        others = select(entries.c.seq).where((entries.c.space < keep) | (entries.c.space > keep)).limit(limit)
        return self._connection.execute(delete(entries).where(entries.c.seq.in_(others))).rowcount


def _missing(space: int) -> Select[str, str]:
    has_row = exists().where(entries.c.episode_id == episodes.c.id, entries.c.space == space)
    return select(episodes.c.id, episodes.c.record).where(~has_row)


def _batches(episode_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(episode_ids), IDS_PER_STATEMENT):
        yield episode_ids[start : start + IDS_PER_STATEMENT]
