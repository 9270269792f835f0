"""Export and import: a whole db, or one scope, as JSON Lines.

The first line is a header, the last counts the records, and each has a `type`. A record comes after those
that it refers to. Vectors are left out, and computed again.
"""

import codecs
import gzip
import itertools
import logging
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, get_args

import orjson
from pydantic import BaseModel, ValidationError

from extractor.errors import DamagedError, InputError, SetupError, describe_invalid
from extractor.files import replacing
from extractor.learning.lifecycle import revise_lessons_citing
from extractor.pipeline.accept.acceptor import Acceptor
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.configuration import SCHEMA_SETTING
from extractor.pipeline.replacement import add_preference
from extractor.readers.sources import bounded_lines
from extractor.records import Record, StoredEpisode, Transcript, utc_now
from extractor.records.conversation import TASK, Conversation, conversation_key
from extractor.records.knowledge import Preference, TaskLog
from extractor.records.report import Imported
from extractor.sharing import Sharing
from extractor.storage.catalog import Catalog
from extractor.storage.dependents import EXPORTED, row_model
from extractor.storage.index_search import APPROVED_ONLY
from extractor.storage.learning import LESSONS, FiledLesson, source_key
from extractor.storage.store import Address
from extractor.storage.term_owners import SHARING

FORMAT = 3
"""Formats 1 and 2 have no last line, and their records are brought up to date as a migration would."""
PUBLISH_EVERY = 100
SETTINGS: dict[str, Callable[[Any], bool]] = {
    SCHEMA_SETTING: lambda value: isinstance(value, dict) and value.keys() >= {"name", "shape", "definition"},
    APPROVED_ONLY: lambda value: isinstance(value, int),
    SHARING: lambda value: value in get_args(Sharing),
    "daily_budget": lambda value: (
        isinstance(value, dict) and isinstance(value.get("dollars", 0), float | None)
    ),
}
"""The settings that travel, each with its check: a new db would keep a damaged one for good."""

Fields = dict[str, Any]

log = logging.getLogger(__name__)


class _Line(BaseModel, extra="allow"):
    type: str
    records: int = 0


class _ConversationLine(Record):
    conversation: Conversation
    transcript: Transcript | None
    episodes: list[StoredEpisode]


def export_file(
    catalog: Catalog,
    path: str | os.PathLike[str],
    scope: str | None,
    on_problem: Callable[[str], None] = log.warning,
) -> int:
    """Write the export, and return the number of its records. What is damaged is reported and left out."""
    with catalog.read() as transaction:
        settings = {name: value for name in SETTINGS if (value := transaction.settings.get(name)) is not None}
    count = 0
    with _private_file(path) as file:
        file.write(orjson.dumps({"type": "header", "format": FORMAT, "settings": settings}) + b"\n")
        for name, lines in _sections(catalog, scope, on_problem):
            try:
                for line in lines:
                    file.write(orjson.dumps(line) + b"\n")
                    count += 1
            except DamagedError as error:
                on_problem(f"The {name} is damaged, and is left out. {error}")
        file.write(orjson.dumps({"type": "end", "records": count}) + b"\n")
    return count


@contextmanager
def _private_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes] | BufferedIOBase]:
    """It takes the path's place once it is whole, so that a failed export does not replace a good one."""
    if path == "-":
        # A shell makes the file behind `>` readable by every account.
        with suppress(OSError, AttributeError):  # It is no file of ours, or the system has no such modes.
            if stat.S_ISREG(mode := os.fstat(sys.stdout.fileno()).st_mode):
                os.fchmod(sys.stdout.fileno(), stat.S_IMODE(mode) & 0o700)
        yield sys.stdout.buffer
        return
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            with target.open("wb") as pipe:
                yield pipe
            return
        with replacing(target) as partial:
            partial.touch(0o600)
            with gzip.open(partial, "wb") if target.suffix == ".gz" else partial.open("wb") as file:
                yield file
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error


def _sections(
    catalog: Catalog, scope: str | None, on_problem: Callable[[str], None]
) -> Iterator[tuple[str, Iterable[Fields]]]:
    """The lines in their order, in named groups, so that damage in one costs no other."""
    conversations: Iterator[Conversation] = catalog.stream(lambda t, last: t.conversations.page(scope, last))
    lessons: Iterator[Address] = catalog.stream(lambda t, last: t.lessons.page(scope, last))
    preferences: Iterator[Address] = catalog.stream(lambda t, last: t.preferences.page(scope, last))
    # First, so that even an export that was cut short brings back nothing that was forgotten.
    yield "list of tombstones", _rows(catalog, "tombstone", scope)
    for one in conversations:
        yield f"conversation {one.id} in scope {one.scope}", _conversation(catalog, one.key, on_problem)
    for kind in sorted(EXPORTED.keys() - {"tombstone"}):
        yield f"list of {kind}s", _rows(catalog, kind, scope)
    for at in itertools.chain(lessons, preferences):
        yield f"record {at.record_id} among the {at.collection} of scope {at.scope}", _learnt(catalog, at)


def _learnt(catalog: Catalog, at: Address) -> Iterator[Fields]:
    with catalog.read() as transaction:
        lesson = transaction.lessons.filed(at.record_id) if at.collection == LESSONS else None
        preference = None if lesson else transaction.preferences.find(at.record_id)
    if lesson:
        yield {"type": "lesson", **lesson.model_dump(mode="json")}
    elif preference:
        yield {"type": "preference", "preference": preference.model_dump(mode="json")}


def _conversation(catalog: Catalog, key: str, on_problem: Callable[[str], None]) -> Iterator[Fields]:
    with catalog.read() as transaction:
        transaction.begin_snapshot()
        conversation = transaction.conversations.get(key)
        if conversation is None:
            return
        episodes = transaction.episodes.of_conversation(key)
        entries = transaction.tasks.entries(key) if conversation.recipe == TASK else []
        try:
            transcript = transaction.transcripts.get(key)
        except DamagedError as error:
            on_problem(f"{error} The export has its episodes without it.")
            transcript = None
            lost = {"status": "stored" if episodes else "skipped", "reason": "Its transcript was damaged."}
            conversation = conversation.model_copy(update=lost)
    line = _ConversationLine(conversation=conversation, transcript=transcript, episodes=episodes)
    yield {"type": "conversation", **line.model_dump(mode="json")}
    if entries:
        task = TaskLog(id=conversation.id, scope=conversation.scope, entries=entries)
        yield {"type": "task", "task": task.model_dump(mode="json")}


def _rows(catalog: Catalog, kind: str, scope: str | None) -> Iterator[Fields]:
    rows: Iterator[Fields] = catalog.stream(lambda t, last: t.dependents.page(kind, scope, last))
    return ({"type": kind, **{name: row[name] for name in row_model(kind).model_fields}} for row in rows)


@dataclass(frozen=True)
class Importer:
    """Imports each line in a transaction of its own, so an import that was cut short can be run again."""

    catalog: Catalog
    committer: Committer
    acceptor: Acceptor

    def import_file(
        self, path: str | os.PathLike[str], on_line: Callable[[], None] = lambda: None
    ) -> Imported:
        self.catalog.store.check_owner()
        if path == "-":
            return self._import_lines(sys.stdin.buffer, "standard input", on_line)
        try:
            return self._import_lines(bounded_lines(path), str(path), on_line)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error

    def _import_lines(self, lines: Iterable[bytes], place: str, on_line: Callable[[], None]) -> Imported:
        numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        _, header = next(numbered, (1, b""))
        version = self._apply_header(header, place)
        added = count = 0
        promised = None
        problems: list[str] = []
        for number, text in numbered:
            try:
                line = _Line.model_validate_json(text)
                if line.type == "end":
                    promised = line.records
                    continue
                added += self._import_record(line.type, line.model_extra or {}, version)
            except (ValidationError, InputError) as error:
                cause = describe_invalid(error) if isinstance(error, ValidationError) else error
                problems.append(f"{place}:{number}: {cause}")
            count += 1
            if count % PUBLISH_EVERY == 0:
                self.catalog.publish(wait=False)
            on_line()
        self.catalog.publish()
        skipped = count - added - len(problems)
        if version == FORMAT and (promised is None or count < promised):
            lack = (
                "its last line" if promised is None else f"{promised - count:,} of its {promised:,} records"
            )
            problems.append(f"{place} is not whole: it lacks {lack}. Export again, and import that too.")
        return Imported(added=added, skipped=skipped, problems=problems)

    def _apply_header(self, line: bytes, place: str) -> int:
        """Check the header, take over the settings that the db does not have yet, and return the format."""
        try:
            header = orjson.loads(line.removeprefix(codecs.BOM_UTF8))
            version = int(header["format"])
            settings = {name: header["settings"][name] for name in SETTINGS if name in header["settings"]}
        except (ValueError, TypeError, KeyError):
            raise InputError(
                f"{place} is not an export: it has no header. For chat logs, use `episodes extract`."
            ) from None
        if version > FORMAT:
            raise SetupError(
                f"{place} has export format {version}; this version reads up to {FORMAT}. "
                "Upgrade episode-extractor."
            )
        if damaged := [name for name, value in settings.items() if not SETTINGS[name](value)]:
            raise InputError(f"{place}: the header is damaged at its setting {damaged[0]}. Export it again.")
        if version == 1:
            # Release 0.1 had only strict sharing, and an import must not show more than it did.
            settings[SHARING] = "strict"
        with self.catalog.read() as transaction:
            if transaction.conversations.page(None, None):
                # A db that is in use must not come to show more, nor to stop at another's budget.
                settings = {k: v for k, v in settings.items() if k != "daily_budget" and v != "whole"}
        for name, value in settings.items():
            settled = self.catalog.settle(name, value)
            if name == SCHEMA_SETTING and settled["shape"] != value["shape"]:
                raise SetupError(
                    f"{place} holds {value['name']} episodes and this db {settled['name']} ones. "
                    "Import into a new db."
                )
        return version

    def _import_record(self, kind: str, fields: Fields, version: int) -> bool:
        """Returns whether it was new."""
        if version < FORMAT:
            fields = _upgraded(kind, fields)
        if kind == "conversation":
            return self._import_conversation(_ConversationLine.model_validate(fields))
        if kind == "task":
            return self._import_task(TaskLog.model_validate(fields.get("task")))
        if kind == "lesson":
            return self._import_lesson(FiledLesson.model_validate(fields))
        if kind == "preference":
            return self._import_preference(Preference.model_validate(fields.get("preference")))
        if kind not in EXPORTED:
            raise InputError("the line's type is unknown")
        return self._import_row(kind, row_model(kind).model_validate(fields).model_dump(), version)

    def _import_conversation(self, line: _ConversationLine) -> bool:
        conversation = line.conversation
        if any(conversation_key(e.scope, e.conversation_id) != conversation.key for e in line.episodes):
            raise InputError("an episode belongs to another conversation")
        if conversation.occurred_at > utc_now():  # It would outlast retention.
            conversation = conversation.model_copy(update={"occurred_at": conversation.submitted_at})

        def decide(stored: Stored) -> Stored | None:
            if not (known := stored.conversation):
                return Stored(conversation, line.episodes)
            if self._is_unrelated(known, line):
                raise InputError(
                    f"an unrelated conversation in scope {known.scope} has the id {known.id}, so this one "
                    "is left out. Import into a new db to keep it"
                )
            return None

        return bool(
            self.committer.commit(conversation.key, decide, publish=False, transcript=line.transcript)
        )

    def _is_unrelated(self, known: Conversation, line: _ConversationLine) -> bool:
        """Whether it is another conversation than the stored one, and not an earlier or a later version."""
        if known.user and line.conversation.user and known.user != line.conversation.user:
            return True
        differs = known.content_hash != line.conversation.content_hash
        replaced = self.acceptor.would_replace(line.transcript) if differs and line.transcript else None
        return bool(replaced and replaced.is_unrelated)

    def _import_task(self, task: TaskLog) -> bool:
        key = conversation_key(task.scope, task.id)
        with self.catalog.write() as transaction:
            known = transaction.conversations.lock(key)
            if not (task.entries and known and known.recipe == TASK) or transaction.tasks.entries(key):
                return False
            transaction.tasks.append(key, task.entries)
        return True

    def _import_lesson(self, filed: FiledLesson) -> bool:
        lesson = filed.lesson
        with self.catalog.write(publish=False) as transaction:
            is_orphan = filed.conversation_key and not transaction.conversations.get(filed.conversation_key)
            is_forgotten = transaction.tombstones.forbid("", lesson.scope, None, lesson.recorded_at)
            if is_orphan or is_forgotten or transaction.lessons.find(lesson.id):
                return False
            transaction.lessons.add(filed)
            if lesson.origin == "consolidated":
                # Some of its evidence may have been forgotten here.
                revise_lessons_citing(transaction, list(filed.evidence))
        return True

    def _import_preference(self, saved: Preference) -> bool:
        with self.catalog.write(publish=False) as transaction:
            is_forgotten = transaction.tombstones.forbid(
                source_key(saved) or "",
                saved.scope,
                saved.user,
                saved.recorded_at,
                occurred_at=saved.stated_at,
            )
            if is_forgotten or transaction.preferences.find(saved.id):
                return False
            if saved.state == "current":
                add_preference(transaction, saved)
            else:
                transaction.preferences.put(saved)
        return True

    def _import_row(self, kind: str, row: Fields, version: int) -> bool:
        with self.catalog.write(publish=False) as transaction:
            whose: list[Any] = [row.get(name) for name in ("conversation_key", "scope", "user", "shown_at")]
            is_forgotten = kind == "use" and transaction.tombstones.forbid(*whose)
            if is_forgotten or not transaction.dependents.add_if_new(kind, row):
                return False
            if kind == "use" and row["explicit"] and version < FORMAT:
                self.committer.recount(transaction, [row["episode_id"]])
        return True


def _upgraded(kind: str, fields: Fields) -> Fields:
    """An older format's record, as the migrations would have left it."""
    # Imported late, since it loads Alembic.
    from extractor.storage.migrations.versions import v0009_release_three as migration

    with suppress(KeyError, TypeError, AttributeError):  # It is malformed, and validation will say where.
        if kind == "conversation":
            episodes = [migration.upgraded_episode(episode) for episode in fields["episodes"]]
            conversation = migration.with_rewrite(fields["conversation"])
            return fields | {"conversation": conversation, "episodes": episodes}
        if kind == "lesson":
            return fields | {"lesson": migration.upgraded_lesson(fields["lesson"])}
    return fields
