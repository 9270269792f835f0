"""Lossless export and import, as JSON Lines. Vectors are left out and computed again."""

import functools
import gzip
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import orjson
from pydantic import TypeAdapter, ValidationError
from sqlalchemy import Table, select

from extractor.errors import InputError, SetupError, describe_invalid
from extractor.records import Record, StoredEpisode, Transcript
from extractor.records.base import digest
from extractor.records.conversation import Conversation, conversation_key
from extractor.records.report import Imported
from extractor.storage import tables, tombstones
from extractor.storage.catalog import Catalog

FORMAT = 1
_SETTINGS = ("schema", "approved_only")
_ROWS = {"tombstone": tables.tombstones, "use": tables.uses, "usage": tables.usage}
_adapter = functools.cache(TypeAdapter)


class _Entry(Record):
    conversation: Conversation
    transcript: Transcript | None
    episodes: list[StoredEpisode]


def export_file(catalog: Catalog, path: str | os.PathLike[str], scope: str | None) -> int:
    def write(file: IO[bytes] | gzip.GzipFile) -> int:
        return sum(bool(file.write(orjson.dumps(line) + b"\n")) for line in _export_lines(catalog, scope)) - 1

    if path == "-":
        return write(sys.stdout.buffer)
    target = Path(path)
    # Renamed when whole, so that a failed export does not replace a good one.
    partial = target.with_name(f".{target.name}.partial")
    try:
        with gzip.open(partial, "wb") if target.suffix == ".gz" else partial.open("wb") as file:
            count = write(file)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)
    return count


def import_file(
    catalog: Catalog, path: str | os.PathLike[str], on_line: Callable[[], None] | None = None
) -> Imported:
    if path == "-":
        return _import_lines(catalog, sys.stdin.buffer, "standard input", on_line)
    try:
        with gzip.open(path) if Path(path).suffix == ".gz" else Path(path).open("rb") as file:
            return _import_lines(catalog, file, str(path), on_line)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _export_lines(catalog: Catalog, scope: str | None) -> Iterator[dict[str, Any]]:
    database = catalog.database
    with database.read() as connection:
        settings = {
            name: value for name in _SETTINGS if (value := database.setting(connection, name)) is not None
        }
    yield {"type": "header", "format": FORMAT, "settings": settings}
    yield from _rows(catalog, "tombstone")
    for conversation in catalog.conversations.stream(
        *([tables.conversations.c.scope == scope] if scope else [])
    ):
        with database.read() as connection:
            transcript = catalog.conversations.transcript(connection, conversation.key)
            episodes = catalog.episodes.of_conversation(connection, conversation.key)
        entry = _Entry(conversation=conversation, transcript=transcript, episodes=episodes)
        yield {"type": "conversation", **entry.model_dump(mode="json")}
    yield from (row for row in _rows(catalog, "use") if scope in (None, row["scope"]))
    yield from (
        row for row in _rows(catalog, "usage") if scope is None or row["scope_digest"] == digest(scope)
    )
    for derived in catalog.derived:
        yield from derived.export(scope)


def _import_lines(
    catalog: Catalog, lines: Iterable[bytes], place: str, on_line: Callable[[], None] | None
) -> Imported:
    """What the db has already, or has forgotten, is left as it is; so running it twice is harmless."""
    catalog.store.check_owner()
    added = skipped = 0
    problems: list[str] = []
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    _adopt_header(catalog, next(numbered, (1, b""))[1], place)
    for number, line in numbered:
        try:
            is_new = _import_line(catalog, orjson.loads(line))
        except ValidationError as error:
            problems.append(f"{place}:{number}: {describe_invalid(error)}")
        except orjson.JSONDecodeError:
            problems.append(f"{place}:{number}: the line is not JSON")
        except InputError as error:
            problems.append(f"{place}:{number}: {error}")
        else:
            added, skipped = added + is_new, skipped + (not is_new)
        if number % 100 == 0:
            catalog.outbox.publish(wait=False)
        if on_line:
            on_line()
    catalog.outbox.publish()
    return Imported(added=added, skipped=skipped, problems=problems)


def _rows(catalog: Catalog, kind: str) -> Iterator[dict[str, Any]]:
    table = _ROWS[kind]
    columns = [column for column in table.c if column.name != "seq"]
    with catalog.database.read() as connection:
        for row in connection.execution_options(yield_per=1000).execute(
            select(*columns).order_by(*columns[:2])
        ):
            yield {"type": kind, **{str(name): value for name, value in row._asdict().items()}}


def _adopt_header(catalog: Catalog, line: bytes, place: str) -> None:
    try:
        header = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
        version, settings = int(header["format"]), dict(header["settings"])
    except (ValueError, TypeError, KeyError):
        raise InputError(
            f"{place} is not an export: its first line is no header. For chat logs, use `episodes extract`."
        ) from None
    if version > FORMAT:
        raise SetupError(
            f"{place} has export format {version}; this version reads up to {FORMAT}. Upgrade "
            "episode-extractor."
        )
    for name in _SETTINGS:
        if name in settings:
            settled = catalog.database.settle(name, settings[name])
            if name == "schema" and settled["shape"] != settings[name]["shape"]:
                raise SetupError(
                    f"{place} holds {settings[name]['name']} episodes and this db "
                    f"{settled['name']} ones. Import into a new db."
                )


def _import_line(catalog: Catalog, line: object) -> bool:
    if not isinstance(line, dict) or not isinstance(kind := line.get("type"), str):
        raise InputError("the line has no type")
    fields = {name: value for name, value in line.items() if name != "type"}
    if kind == "conversation":
        return _import_conversation(catalog, _Entry.model_validate(fields))
    if kind in _ROWS:
        return _import_row(catalog, _ROWS[kind], fields)
    for derived in catalog.derived:
        if (is_new := derived.restore(line)) is not None:
            return is_new
    raise InputError("the line's type is unknown")


def _import_conversation(catalog: Catalog, entry: _Entry) -> bool:
    conversation, key = entry.conversation, entry.conversation.key
    if any(conversation_key(episode.scope, episode.conversation_id) != key for episode in entry.episodes):
        raise InputError("an episode belongs to another conversation")
    with catalog.database.read() as connection:
        if catalog.conversations.get(connection, key):
            return False
    entries = catalog.index.prepare(entry.episodes) if entry.episodes else []
    with catalog.database.write() as connection:
        is_known = catalog.conversations.lock(connection, key)
        if is_known or tombstones.forbids(
            connection, key, conversation.scope, conversation.user, conversation.submitted_at
        ):
            return False
        catalog.conversations.save(connection, conversation, is_new=True)
        if entry.transcript:
            catalog.conversations.put_transcript(connection, key, entry.transcript)
        catalog.episodes.add(connection, entry.episodes, entries)
    return True


def _import_row(catalog: Catalog, table: Table, fields: dict[str, Any]) -> bool:
    columns = [column for column in table.c if column.name != "seq"]
    row: dict[str, Any] = {}
    for column in columns:
        value, is_time = fields.get(column.name), isinstance(column.type, tables.UtcTime)
        kind: Any = datetime if is_time else column.type.python_type
        row[column.name] = (
            None if value is None and column.nullable else _adapter(kind).validate_python(value)
        )
    same = [column == row[column.name] for column in (table.primary_key if "seq" not in table.c else columns)]
    with catalog.database.write() as connection:
        if connection.execute(select(1).where(*same).limit(1)).first():
            return False
        if table is tables.uses and (
            not catalog.episodes.by_ids(connection, [row["episode_id"]])
            or tombstones.forbids(
                connection, row["conversation_key"], row["scope"], row["user"], row["shown_at"]
            )
        ):
            return False
        connection.execute(table.insert(), row)
    return True
