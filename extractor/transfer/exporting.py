"""Write a db, or one scope of it, to a file."""

import gzip
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import orjson

from extractor.errors import InputError
from extractor.records.conversation import TASK, Conversation
from extractor.records.knowledge import Preference, TaskLog
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.dependents import exported_tables
from extractor.storage.lessons import FiledLesson
from extractor.transfer.lines import FORMAT, SETTINGS, ConversationLine

Line = dict[str, Any]


def export_file(catalog: Catalog, path: str | os.PathLike[str], scope: str | None) -> int:
    """Write the export, and return the number of its records, not counting the header."""

    def write(file: IO[bytes] | gzip.GzipFile) -> int:
        count = 0
        for line in _lines(catalog, scope):
            file.write(orjson.dumps(line) + b"\n")
            count += 1
        return count - 1

    if path == "-":
        return write(sys.stdout.buffer)
    target = Path(path)
    if not target.name:
        raise InputError(f"Cannot write {target}: it is a folder. Give the name of a file.")
    # The file is renamed once it is whole, so that a failed export does not replace a good one.
    partial = target.with_name(f".{target.name}.partial")
    try:
        with gzip.open(partial, "wb") if target.suffix == ".gz" else partial.open("wb") as file:
            count = write(file)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error
    finally:
        with suppress(OSError):  # It was renamed, or never made for the reason that is being raised.
            partial.unlink()
    return count


def _lines(catalog: Catalog, scope: str | None) -> Iterator[Line]:
    """The export's lines. Each record comes after those that it refers to."""
    with catalog.read() as transaction:
        settings = {name: value for name in SETTINGS if (value := transaction.settings.get(name)) is not None}
    yield {"type": "header", "format": FORMAT, "settings": settings}
    yield from _ledger(catalog, "tombstone", scope)
    conversations: Iterator[Conversation] = catalog.stream(
        lambda t, after: t.conversations.page(scope, after)
    )
    for conversation in conversations:
        yield from _conversation(catalog, conversation.key)
    for kind in sorted(exported_tables().keys() - {"tombstone"}):
        yield from _ledger(catalog, kind, scope)
    lessons: Iterator[FiledLesson] = catalog.stream(lambda t, after: t.lessons.page(scope, after))
    yield from ({"type": "lesson", **filed.model_dump(mode="json")} for filed in lessons)
    preferences: Iterator[Preference] = catalog.stream(lambda t, after: t.preferences.page(scope, after))
    yield from ({"type": "preference", "preference": p.model_dump(mode="json")} for p in preferences)


def _conversation(catalog: Catalog, key: str) -> Iterator[Line]:
    with catalog.read() as transaction:
        transaction.begin_snapshot()
        conversation = transaction.conversations.get(key)
        if conversation is None:
            return
        transcript = transaction.transcripts.get(key)
        episodes = transaction.episodes.of_conversation(key)
        entries = transaction.tasks.entries(key) if conversation.recipe == TASK else []
    line = ConversationLine(conversation=conversation, transcript=transcript, episodes=episodes)
    yield {"type": "conversation", **line.model_dump(mode="json")}
    if entries:
        task = TaskLog(id=conversation.id, scope=conversation.scope, entries=entries)
        yield {"type": "task", "task": task.model_dump(mode="json")}


def _ledger(catalog: Catalog, kind: str, scope: str | None) -> Iterator[Line]:
    def page(transaction: Transaction, after: Line | None) -> list[Line]:
        return transaction.dependents.page(kind, scope, after)

    for row in catalog.stream(page):
        yield {"type": kind, **{name: value for name, value in row.items() if name != "seq"}}
