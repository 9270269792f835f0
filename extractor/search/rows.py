"""Changes to the index's rows, alike on both backends."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, select

from extractor.records import StoredEpisode
from extractor.search.backend import Backend
from extractor.search.entries import facets
from extractor.storage.index_tables import entries

IDS_PER_STATEMENT = 500


def batches(episode_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(episode_ids), IDS_PER_STATEMENT):
        yield episode_ids[start : start + IDS_PER_STATEMENT]


def insert(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    if rows:
        connection.execute(entries.insert(), list(rows))


def remove(connection: Connection, backend: Backend, episode_ids: Sequence[str]) -> None:
    """From every space, so that a reindex under way cannot bring back what is gone or changed."""
    for batch in batches(episode_ids):
        _delete(connection, backend, entries.c.episode_id.in_(batch))


def update(connection: Connection, backend: Backend, episodes: Sequence[StoredEpisode]) -> None:
    wanted = {episode.id: facets(episode) for episode in episodes}
    for batch in batches(list(wanted)):
        found = select(entries).where(entries.c.episode_id.in_(batch)).with_for_update()
        for row in connection.execute(found).mappings().all():
            changes = wanted[row["episode_id"]]
            if any(row[name] != value for name, value in changes.items()):
                _change(connection, backend, dict(row), changes)


def _change(connection: Connection, backend: Backend, row: dict[str, Any], changes: dict[str, Any]) -> None:
    this_row = entries.c.seq == row.pop("seq")
    if connection.dialect.name == "postgresql":
        connection.execute(entries.update().where(this_row).values(changes))
    else:
        # A folder's readers follow only new and removed rows.
        _delete(connection, backend, this_row)
        insert(connection, [row | changes])


def _delete(connection: Connection, backend: Backend, condition: ColumnElement[bool]) -> None:
    removed = connection.scalars(delete(entries).where(condition).returning(entries.c.seq)).all()
    backend.note_removed(connection, removed)
