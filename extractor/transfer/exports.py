"""Export and import: a whole db, or one scope, as JSON Lines.

The first line is a header, the last counts the records, and each has a `type`. A record comes after those
that it refers to. Vectors are left out, and computed again.
"""

import codecs
import gzip
import logging
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any, get_args

import orjson
from pydantic import ValidationError

from extractor.errors import DamagedError, InputError, SetupError, describe_invalid
from extractor.learning.lifecycle import revise_lessons_citing
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.configuration import SCHEMA_SETTING
from extractor.pipeline.replacement import add_preference
from extractor.readers.sources import bounded_lines
from extractor.records import Record, StoredEpisode, Transcript
from extractor.records.conversation import TASK, Conversation, conversation_key
from extractor.records.knowledge import Preference, TaskLog
from extractor.records.report import Imported
from extractor.sharing import Sharing
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.dependents import exported_tables, validated_row
from extractor.storage.index_search import APPROVED_ONLY
from extractor.storage.learning import FiledLesson, source_key
from extractor.storage.term_owners import SHARING

FORMAT = 3
"""Formats 1 and 2 have no last line, and their records are brought up to date as a migration would."""
SETTINGS = (SCHEMA_SETTING, APPROVED_ONLY, SHARING)
PUBLISH_EVERY = 100
_FIRST_WITH_AN_END = 3

Line = dict[str, Any]

log = logging.getLogger(__name__)


class ConversationLine(Record):
    """A conversation with its transcript, unless that was pruned, and its episodes."""

    conversation: Conversation
    transcript: Transcript | None
    episodes: list[StoredEpisode]


class _End(Record):
    type: str
    records: int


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
        for line in _records(catalog, scope, on_problem):
            file.write(orjson.dumps(line) + b"\n")
            count += 1
        file.write(orjson.dumps({"type": "end", "records": count}) + b"\n")
    return count


@contextmanager
def _private_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """It takes the path's place once it is whole, so that a failed export does not replace a good one."""
    if path == "-":
        _close_to_others(sys.stdout)
        yield sys.stdout.buffer
        return
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            with target.open("wb") as pipe:
                yield pipe
            return
        real = target.resolve()
        handle, partial = tempfile.mkstemp(".partial", f".{real.name}.", real.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                with (
                    gzip.GzipFile("", "wb", fileobj=file)
                    if target.suffix == ".gz"
                    else nullcontext(file) as packed
                ):
                    yield packed
                file.flush()
                os.fsync(handle)
            Path(partial).replace(real)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error


def _close_to_others(output: IO[str]) -> None:
    """A shell makes the file behind `>` readable by every account."""
    with suppress(OSError, AttributeError):  # It is no file of ours, or the system has no such modes.
        if stat.S_ISREG(mode := os.fstat(output.fileno()).st_mode):
            os.fchmod(output.fileno(), stat.S_IMODE(mode) & 0o700)


def _records(catalog: Catalog, scope: str | None, on_problem: Callable[[str], None]) -> Iterator[Line]:
    yield from _rows(catalog, "tombstone", scope)
    conversations: Iterator[Conversation] = catalog.stream(
        lambda t, after: t.conversations.page(scope, after)
    )
    for conversation in conversations:
        try:
            yield from _conversation(catalog, conversation.key, on_problem)
        except ValidationError:
            on_problem(
                f"An episode or a step of conversation {conversation.id} in scope {conversation.scope} is "
                "damaged, so that conversation is left out."
            )
    for kind in sorted(exported_tables().keys() - {"tombstone"}):
        yield from _rows(catalog, kind, scope)
    lessons: Iterator[FiledLesson] = catalog.stream(lambda t, after: t.lessons.page(scope, after))
    yield from ({"type": "lesson", **filed.model_dump(mode="json")} for filed in lessons)
    preferences: Iterator[Preference] = catalog.stream(lambda t, after: t.preferences.page(scope, after))
    yield from ({"type": "preference", "preference": p.model_dump(mode="json")} for p in preferences)


def _conversation(catalog: Catalog, key: str, on_problem: Callable[[str], None]) -> Iterator[Line]:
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
            if conversation.status in ("pending", "failed"):
                lost = {
                    "status": "stored" if episodes else "skipped",
                    "reason": "Its transcript was damaged.",
                }
                conversation = conversation.model_copy(update=lost)
    line = ConversationLine(conversation=conversation, transcript=transcript, episodes=episodes)
    yield {"type": "conversation", **line.model_dump(mode="json")}
    if entries:
        task = TaskLog(id=conversation.id, scope=conversation.scope, entries=entries)
        yield {"type": "task", "task": task.model_dump(mode="json")}


def _rows(catalog: Catalog, kind: str, scope: str | None) -> Iterator[Line]:
    def page(transaction: Transaction, after: Line | None) -> list[Line]:
        return transaction.dependents.page(kind, scope, after)

    for row in catalog.stream(page):
        yield {"type": kind, **{name: value for name, value in row.items() if name != "seq"}}


class _ForgottenError(Exception):
    """Rolls back the commit of a conversation that was forgotten."""


@dataclass(frozen=True)
class Importer:
    """Imports each line in a transaction of its own, so an import that was cut short can be run again."""

    catalog: Catalog
    committer: Committer

    def import_file(
        self, path: str | os.PathLike[str], on_line: Callable[[], None] | None = None
    ) -> Imported:
        if path == "-":
            return self._import_lines(sys.stdin.buffer, "standard input", on_line)
        try:
            return self._import_lines(bounded_lines(path), str(path), on_line)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error

    def _import_lines(
        self, lines: Iterable[bytes], place: str, on_line: Callable[[], None] | None
    ) -> Imported:
        self.catalog.store.check_owner()
        added = 0
        skipped = 0
        problems: list[str] = []
        numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        _, header = next(numbered, (1, b""))
        version = self._apply_header(header, place)
        count = 0
        promised = None
        for number, line in numbered:
            try:
                fields = orjson.loads(line)
                if isinstance(fields, dict) and fields.get("type") == "end":
                    promised = (promised or 0) + _End.model_validate(fields).records
                    continue
                is_new = self._import_line(fields, version)
            except ValidationError as error:
                problems.append(f"{place}:{number}: {describe_invalid(error)}")
            except orjson.JSONDecodeError:
                problems.append(f"{place}:{number}: the line is not JSON")
            except InputError as error:
                problems.append(f"{place}:{number}: {error}")
            else:
                added += is_new
                skipped += not is_new
            count += 1
            if number % PUBLISH_EVERY == 0:
                self.catalog.publish(wait=False)
            if on_line:
                on_line()
        self.catalog.publish()
        if version >= _FIRST_WITH_AN_END and (promised is None or count < promised):
            missing = (
                "its last line" if promised is None else f"{promised - count:,} of its {promised:,} records"
            )
            problems.append(f"{place} is not whole: it lacks {missing}. Export again, and import that too.")
        return Imported(added=added, skipped=skipped, problems=problems)

    def _apply_header(self, line: bytes, place: str) -> int:
        """Check the header, take over the settings that the db does not have yet, and return the format."""
        try:
            header = orjson.loads(line.removeprefix(codecs.BOM_UTF8))
            version = int(header["format"])
            settings = dict(header["settings"])
        except (ValueError, TypeError, KeyError):
            raise InputError(
                f"{place} is not an export: its first line is no header. "
                "For chat logs, use `episodes extract`."
            ) from None
        if version > FORMAT:
            raise SetupError(
                f"{place} has export format {version}; this version reads up to {FORMAT}. "
                "Upgrade episode-extractor."
            )
        for name in filter(settings.__contains__, SETTINGS):
            if not _is_sound_setting(name, settings[name]):
                raise InputError(f"{place}: the header is damaged at its setting {name}. Export it again.")
        if version == 1:
            # Release 0.1 had only strict sharing, and an import must not show more than it did.
            settings[SHARING] = "strict"
        for name in filter(settings.__contains__, SETTINGS):
            settled = self.catalog.settle(name, settings[name])
            if name == SCHEMA_SETTING and settled["shape"] != settings[name]["shape"]:
                raise SetupError(
                    f"{place} holds {settings[name]['name']} episodes and this db "
                    f"{settled['name']} ones. Import into a new db."
                )
        return version

    def _import_line(self, line: object, version: int) -> bool:
        """Import one record, and return whether it was new."""
        if not isinstance(line, dict) or not isinstance(kind := line.get("type"), str):
            raise InputError("the line has no type")
        fields = {name: value for name, value in line.items() if name != "type"}
        if version < FORMAT:
            fields = _upgraded(kind, fields)
        if kind == "conversation":
            return self._import_conversation(ConversationLine.model_validate(fields))
        with self.catalog.write(publish=False) as transaction:
            if kind in exported_tables():
                row = validated_row(kind, fields)
                is_new = _import_row(transaction, kind, row)
                if is_new and kind == "use" and row["explicit"] and version < FORMAT:
                    self.committer.recount(transaction, [row["episode_id"]])
                return is_new
            if kind == "task":
                return _import_task(transaction, TaskLog.model_validate(fields.get("task")))
            if kind == "lesson":
                return _import_lesson(transaction, FiledLesson.model_validate(fields))
            if kind == "preference":
                return _import_preference(transaction, Preference.model_validate(fields.get("preference")))
        raise InputError("the line's type is unknown")

    def _import_conversation(self, line: ConversationLine) -> bool:
        conversation = line.conversation
        key = conversation.key
        if any(conversation_key(episode.scope, episode.conversation_id) != key for episode in line.episodes):
            raise InputError("an episode belongs to another conversation")

        def decide(stored: Stored) -> Stored | None:
            return None if stored.conversation else Stored(conversation, line.episodes)

        return commit_unless_forgotten(
            self.committer, conversation, conversation.submitted_at, decide, line.transcript
        )


def _upgraded(kind: str, fields: Line) -> Line:
    """An older format's record, as the migrations would have left it."""
    # Imported late, since they load Alembic.
    from extractor.storage.migrations.versions.v0009_shared_copies import with_holds
    from extractor.storage.migrations.versions.v0011_retention import with_rewrite
    from extractor.storage.migrations.versions.v0013_changing_rules import upgraded_lesson

    try:
        if kind == "conversation":
            episodes = [with_holds(episode) for episode in fields["episodes"]]
            return fields | {"conversation": with_rewrite(fields["conversation"]), "episodes": episodes}
        if kind == "lesson":
            return fields | {"lesson": upgraded_lesson(fields["lesson"])}
    except (KeyError, TypeError, AttributeError):
        pass  # It is malformed, and validation will say where.
    return fields


def _is_sound_setting(name: str, value: object) -> bool:
    """A new db keeps the header's settings, so a damaged one must not get that far."""
    if name == SCHEMA_SETTING:
        return isinstance(value, dict) and value.keys() >= {"name", "shape", "definition"}
    return value in get_args(Sharing) if name == SHARING else isinstance(value, bool | int)


def commit_unless_forgotten(
    committer: Committer,
    conversation: Conversation,
    dated: datetime,
    decide: Callable[[Stored], Stored | None],
    transcript: Transcript | None = None,
) -> bool:
    """Commit a conversation, and return whether it was stored.

    It stays out if it was forgotten, or if its user or scope was forgotten after `dated`.
    """
    key = conversation.key

    def alongside(transaction: Transaction) -> None:
        if transaction.tombstones.forbid(
            key, conversation.scope, conversation.user, dated, occurred_at=conversation.occurred_at
        ):
            raise _ForgottenError
        if transcript:
            transaction.transcripts.put(key, transcript)

    try:
        return committer.commit(key, decide, alongside, publish=False, transcript=transcript) is not None
    except _ForgottenError:
        return False


def _import_row(transaction: Transaction, kind: str, row: dict[str, Any]) -> bool:
    _, of = exported_tables()[kind]
    key, episode_id, scope, user, time = (
        row.get(name or "") for name in (of.conversation, of.episode, of.scope, of.user, of.time)
    )
    if (key or scope) and transaction.tombstones.forbid(key or "", scope or "", user, time):
        return False
    if episode_id and not transaction.episodes.by_ids([episode_id]):
        return False
    return transaction.dependents.add_if_new(kind, row)


def _import_task(transaction: Transaction, log: TaskLog) -> bool:
    key = conversation_key(log.scope, log.id)
    conversation = transaction.conversations.lock(key)
    if not log.entries or conversation is None or transaction.tasks.entries(key):
        return False
    transaction.tasks.append(key, log.entries)
    return True


def _import_lesson(transaction: Transaction, filed: FiledLesson) -> bool:
    lesson = filed.lesson
    is_orphan = filed.conversation_key and not transaction.conversations.get(filed.conversation_key)
    is_forgotten = transaction.tombstones.forbid("", lesson.scope, None, lesson.recorded_at)
    if is_orphan or is_forgotten or transaction.lessons.find(lesson.id):
        return False
    transaction.lessons.add(filed)
    if lesson.origin == "consolidated":
        # Some of its evidence may have been forgotten here.
        revise_lessons_citing(transaction, list(filed.evidence))
    return True


def _import_preference(transaction: Transaction, saved: Preference) -> bool:
    is_forgotten = transaction.tombstones.forbid(
        source_key(saved) or "", saved.scope, saved.user, saved.recorded_at, occurred_at=saved.stated_at
    )
    if is_forgotten or transaction.preferences.find(saved.id):
        return False
    if saved.state == "current":
        add_preference(transaction, saved)
    else:
        transaction.preferences.put(saved)
    return True
