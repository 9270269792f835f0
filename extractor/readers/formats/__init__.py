"""A reader for each format, and here what they have in common."""

import json
import pickle
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Generic, Self, TypeVar

from extractor.errors import StorageError, TooLargeError
from extractor.readers.accounting import Doubt, Item, Items, Origin, reported, unread_fields
from extractor.readers.messages import MessageDecoder, message_fields, speaker_label, stated_role
from extractor.readers.options import MAX_GROUP_BYTES, ReadOptions, check_count, too_large
from extractor.readers.speakers import GUESSED_ROLES, cast_speakers, is_named_agent, role_within
from extractor.readers.times import Dates
from extractor.readers.values import Fields, as_name, pick
from extractor.records import Message, Role

UNKNOWN_AUTHOR = "a message's author has no known role, so the message was kept as a system note"
_ODD_ROLE = "its role is unknown, so it was kept as a system note; if it is the agent, name it with --agent"

UNNAMED = "\0"
"""Starts a key that groups records but is no id of the source."""
_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class JsonRecord:
    """One JSON object, row or thread, with the doubts that reading it has raised."""

    fields: Fields
    origin: Origin
    dates: Dates
    array: int = 0
    """Which of the file's arrays held it; 0 for none."""
    doubts: list[Doubt] = field(default_factory=list)
    read: list[Message] = field(default_factory=list)
    """The messages that have been decoded from it."""

    def read_by(self, read: Callable[[Self], Items]) -> Iterator[Item]:
        """What `read` makes of this record, and then its doubts. An error becomes a problem at its place."""
        yield from reported(self.origin, read, self)
        yield from self.doubts

    def doubt(self, *causes: str | None) -> None:
        self.doubts.extend(Doubt(self.origin, cause) for cause in causes if cause)

    def decode(self, items: Sequence[object], agents: Sequence[str] = ()) -> list[Message]:
        """Decode messages from this record, noting what was guessed or left out."""
        messages = _ListDecoder(self, items, agents).decode(items)
        self.read.extend(messages)
        return messages

    def decode_line(self, *items: Fields) -> list[Message]:
        """Decode what a line of a log says, as said at the line's `timestamp`."""
        return self.decode([{**item, "at": self.fields.get("timestamp")} for item in items])

    def post(self, fields: Fields, role: Role, text: str, author: object) -> Message:
        """What a person wrote at a help desk or in a channel, with the id and time in its `fields`."""
        key, at = as_name(pick(fields, "ts", "id")), self.dates.parse(pick(fields, "ts", "created_at"))
        return Message(role=role, content=text, name=as_name(author), id=key, at=at)

    def account_for(self, fields: Fields, read: Iterable[Message], *known: str) -> None:
        """Warn of any text or call in `fields` that is neither in `read` nor under a `known` name."""
        self.doubt(*unread_fields(fields, read, known))


class JsonReader:
    """Receives the records that it recognises. One instance serves all the files of a `read` call."""

    name: ClassVar[str]
    takes_messages: ClassVar[bool] = False
    """True if its records may have a field named `messages`. It is then asked first about those."""
    left_out: ClassVar[Sequence[str]] = ()
    """A record's fields, in snake case, that are left out on purpose or are accounted for by themselves."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.held = 0
        """How many messages it holds of a conversation that later records may add to."""

    def recognises(self, fields: Fields) -> bool:
        raise NotImplementedError

    def add(self, record: JsonRecord) -> Items:
        """Take a record, and return what it completes."""
        raise NotImplementedError

    def report_unknown(self, origin: Origin, kind: str, holds_speech: bool) -> Iterator[Item]:
        """Account for a record in this reader's file that no reader recognised."""
        yield origin.problem("the record is in no known format; give it a list named messages")

    def end_file(self, name: str) -> Iterable[Item]:
        """What is complete now that this file has ended."""
        return ()

    def finish(self) -> Iterable[Item]:
        """The conversations that had to wait for the last file, since any file could add to them."""
        return ()


class _ListDecoder(MessageDecoder):
    """Decodes a list from a file, where one odd message must not cost the conversation."""

    def __init__(self, record: JsonRecord, items: Sequence[object], agents: Sequence[str]) -> None:
        super().__init__(record.dates)
        self._record = record
        self._items = items
        self._agents = agents

    def add(self, item: object) -> None:
        # Bare text among the messages is a notice such as "The chat was transferred."
        item = {"content": item} if isinstance(item, str) else item
        start = max(len(self.messages) - 1, 0)  # A call may join the message before it.
        super().add(item)
        fields = {} if isinstance(item, Message) else message_fields(item)
        if len(fields) > 2 or not isinstance(fields.get("content"), str):
            thoughts = (Message(role="assistant", reasoning=thought) for thought in self.waiting_thoughts)
            for cause in unread_fields(fields, [*self.messages[start:], *thoughts]):
                self._doubt(cause)

    def other_role(self, label: str | None) -> Role | None:
        if label and self._agents:
            return "assistant" if is_named_agent(self._agents, label) else "user"
        if label and (role := self._guessed_roles.get(label)):
            return role
        if not self._speakers:
            return None  # With no role on any message, this is no conversation.
        self._doubt(_ODD_ROLE)
        return "system"

    def _doubt(self, cause: str) -> None:
        number = self.number if len(self._items) > 1 else None
        self._record.doubts.append(Doubt(replace(self._record.origin, message=number), cause))

    @cached_property
    def _speakers(self) -> dict[str, Role | None]:
        """Each label with the role that it states, in order of first appearance."""
        listed = map(message_fields, self._items)
        return {label: stated_role(fields) for fields in listed if (label := speaker_label(fields))}

    @cached_property
    def _guessed_roles(self) -> dict[str, Role]:
        """Where a user and an agent are both stated, another label is more likely a notice than a person."""
        if {"user", "assistant"} <= set(self._speakers.values()):
            return {}
        self._record.doubt(GUESSED_ROLES)
        stated = {label: role or role_within(label) for label, role in self._speakers.items()}
        return cast_speakers(stated, agents=())[0]


class Spool(Generic[_Value]):
    """A dict of lists, kept in a private temporary database that vanishes with this object."""

    @cached_property
    def _database(self) -> sqlite3.Connection:
        # A consumer may resume our generators from another thread, one at a time.
        connection = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, connection.close)
        connection.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000;"
            "CREATE TABLE entries (key TEXT, value BLOB); CREATE INDEX by_key ON entries (key)"
        )
        return connection

    def add(self, key: str, value: _Value) -> None:
        try:
            self._database.execute(
                "INSERT INTO entries VALUES (?, ?)", (json.dumps(key), pickle.dumps(value))
            )
        except sqlite3.OperationalError as error:
            cause = f"the temporary file for grouping rows failed ({error}); free some space, or set TMPDIR"
            raise StorageError(cause) from error

    def groups(self) -> Iterator[tuple[str, _Value]]:
        """Each key with its first value, in order of first appearance."""
        firsts = "SELECT min(rowid) FROM entries GROUP BY key"
        query = f"SELECT key, value FROM entries WHERE rowid IN ({firsts}) ORDER BY rowid"
        return ((json.loads(key), pickle.loads(value)) for key, value in self._database.execute(query))

    def each(self, key: str) -> Iterator[_Value]:
        return (pickle.loads(value) for (value,) in self._select("value", key, "ORDER BY rowid"))

    def all(self, key: str) -> list[_Value]:
        count, size = self._select("count(*), total(length(value))", key).fetchone()
        check_count(count)
        if size > MAX_GROUP_BYTES:
            raise TooLargeError(too_large("the conversation that starts here", MAX_GROUP_BYTES))
        return list(self.each(key))

    def last(self, key: str) -> _Value | None:
        row = self._select("value", key, "ORDER BY rowid DESC LIMIT 1").fetchone()
        return pickle.loads(row[0]) if row else None

    def _select(self, columns: str, key: str, order: str = "") -> sqlite3.Cursor:
        # As JSON, a key can hold a NUL or a lone surrogate.
        query = f"SELECT {columns} FROM entries WHERE key = ? {order}"
        return self._database.execute(query, (json.dumps(key),))
