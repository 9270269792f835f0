"""What the logs of coding agents share: each line is read, known as bookkeeping, or warned of."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import ClassVar

from extractor.readers.accounting import holds_speech, unknown_kind
from extractor.readers.formats.base import JsonReader, JsonRecord
from extractor.readers.formats.forks import Forks, Session
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Item, Origin, reported
from extractor.readers.values import Fields, as_text


class SessionReader(JsonReader):
    """A reader of logs. Once it has recognised one line, it is given the rest of that file.

    Its sessions come after all the files, because any of them may be a fork of another.
    """

    bookkeeping: ClassVar[tuple[str, ...]] = ()
    """Patterns for the kinds of line that are no part of the conversation, or that repeat a part of it."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._sessions = Forks()

    def take(self, record: JsonRecord) -> bool:
        """Read one line. False if this reader has no use for it."""
        raise NotImplementedError

    def end_sessions(self) -> Iterable[Session]:
        """Hand over the sessions of the file that has just ended."""
        raise NotImplementedError

    def kind_of(self, line: Fields) -> str:
        return as_text(line.get("type"))

    def add(self, record: JsonRecord) -> Iterable[Item]:
        if not self.take(record):
            self.account_for(record.fields, record)
        return ()

    def account_for(self, unread: Fields, record: JsonRecord) -> None:
        """Warn of a line that was not read, unless it is bookkeeping or holds no text or call."""
        kind = self.kind_of(unread)
        if not self.is_bookkeeping(kind) and holds_speech(unread):
            record.doubt(unknown_kind("log entry", kind))

    def is_bookkeeping(self, kind: str) -> bool:
        return any(fnmatchcase(kind, pattern) for pattern in self.bookkeeping)

    def end_file(self, name: str) -> Iterator[Item]:
        return reported(Origin(name), self._keep_sessions)

    def finish(self) -> Iterator[Item]:
        return self._sessions.without_shared_history()

    def close(self) -> None:
        self._sessions.close()

    def _keep_sessions(self) -> Iterable[Item]:
        for session in self.end_sessions():
            if session.transcript.messages:
                self._sessions.add(session)
        return ()
