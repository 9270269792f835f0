"""Add an export's records to a db. What it has already, or has forgotten, is left as it is."""

import codecs
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, get_args

import orjson
from pydantic import ValidationError

from extractor.errors import InputError, SetupError, describe_invalid
from extractor.learning.lesson_evidence import revise_lessons_citing
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.commit.preferences import add_preference
from extractor.pipeline.configuration import SCHEMA_SETTING
from extractor.readers.sources import bounded_lines
from extractor.records import Transcript
from extractor.records.conversation import Conversation, conversation_key
from extractor.records.knowledge import Preference, TaskLog
from extractor.records.report import Imported
from extractor.sharing import Sharing
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.dependents import exported_tables, validated_row
from extractor.storage.lessons import FiledLesson
from extractor.storage.preferences import source_key
from extractor.storage.term_owners import SHARING
from extractor.transfer.lines import FORMAT, SETTINGS, ConversationLine

PUBLISH_EVERY = 100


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
        self._apply_header(header, place)
        for number, line in numbered:
            try:
                is_new = self._import_line(orjson.loads(line))
            except ValidationError as error:
                problems.append(f"{place}:{number}: {describe_invalid(error)}")
            except orjson.JSONDecodeError:
                problems.append(f"{place}:{number}: the line is not JSON")
            except InputError as error:
                problems.append(f"{place}:{number}: {error}")
            else:
                added += is_new
                skipped += not is_new
            if number % PUBLISH_EVERY == 0:
                self.catalog.publish(wait=False)
            if on_line:
                on_line()
        self.catalog.publish()
        return Imported(added=added, skipped=skipped, problems=problems)

    def _apply_header(self, line: bytes, place: str) -> None:
        """Check the header, and take over those of its settings that the db does not have yet."""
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
            # The first release had only strict sharing, and an import must not show more than it did.
            settings[SHARING] = "strict"
        for name in filter(settings.__contains__, SETTINGS):
            settled = self.catalog.settle(name, settings[name])
            if name == SCHEMA_SETTING and settled["shape"] != settings[name]["shape"]:
                raise SetupError(
                    f"{place} holds {settings[name]['name']} episodes and this db "
                    f"{settled['name']} ones. Import into a new db."
                )

    def _import_line(self, line: object) -> bool:
        """Import one record, and return whether it was new."""
        if not isinstance(line, dict) or not isinstance(kind := line.get("type"), str):
            raise InputError("the line has no type")
        fields = {name: value for name, value in line.items() if name != "type"}
        if kind == "conversation":
            return self._import_conversation(ConversationLine.model_validate(fields))
        with self.catalog.write(publish=False) as transaction:
            if kind in exported_tables():
                return _import_row(transaction, kind, validated_row(kind, fields))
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
        source_key(saved) or "", saved.scope, saved.user, saved.recorded_at
    )
    if is_forgotten or transaction.preferences.find(saved.id):
        return False
    if saved.state == "current":
        add_preference(transaction, saved)
    else:
        transaction.preferences.put(saved)
    return True
