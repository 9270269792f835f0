"""What the logs of coding agents share: every line is accounted for, and a fork's history is learnt once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from extractor.readers.accounting import holds_speech, unknown_kind
from extractor.readers.formats.base import JsonReader, JsonRecord
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Found, Item, Origin, reported
from extractor.readers.spool import Spool
from extractor.readers.values import Fields, as_text
from extractor.records import Transcript
from extractor.records.base import digest


@dataclass(frozen=True)
class Session:
    """A log that has been read, with what it says of being a fork."""

    origin: Origin
    transcript: Transcript
    forked_from: str | None = None


class SessionReader(JsonReader):
    """Once it has recognised a line, it is given the rest of that file.

    Its sessions come after all the files, because any of them may be a fork of another.
    """

    bookkeeping: ClassVar[tuple[str, ...]] = ()
    """Patterns for the kinds of line that are no part of the conversation, or that repeat a part of it."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._sessions = _Forks()

    def take(self, record: JsonRecord) -> bool:
        """Read one line. False if this reader has no use for it."""
        raise NotImplementedError

    def end_sessions(self) -> Iterable[Session]:
        """Give up the sessions of the file that has just ended."""
        raise NotImplementedError

    def kind_of(self, line: Fields) -> str:
        return as_text(line.get("type"))

    def add(self, record: JsonRecord) -> Iterable[Item]:
        if not self.take(record):
            self.account_for(record.fields, record)
        return ()

    def account_for(self, unread: Fields, record: JsonRecord) -> None:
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


@dataclass(frozen=True)
class _Age:
    id: str | None
    prompt_times: list[float]
    length: int


class _Forks:
    """Keeps sessions on disk, then gives each one without the start that it shares with an older one."""

    def __init__(self) -> None:
        self._sessions = Spool[Session]()
        self._first_said_in = Spool[str]()
        self._parents: dict[str, str] = {}
        self._ages: list[_Age] = []

    def add(self, session: Session) -> None:
        transcript = session.transcript
        self._sessions.add(str(len(self._ages)), session)
        if transcript.id and session.forked_from:
            self._parents[transcript.id] = session.forked_from
        prompt_times = [m.at.timestamp() for m in transcript.messages if m.role == "user" and m.at]
        self._ages.append(_Age(transcript.id, prompt_times, len(transcript.messages)))

    def without_shared_history(self) -> Iterator[Item]:
        starts = self._own_starts() if len(self._ages) > 1 else {}
        for key, session in self._sessions.groups():
            transcript = session.transcript
            start, original = starts.get(key, (0, None))
            if start:
                metadata = {**transcript.metadata, "forked_from": original}
                transcript = transcript.model_copy(
                    update={"messages": transcript.messages[start:], "metadata": metadata}
                )
            if transcript.messages:
                yield Found(session.origin, transcript)

    def close(self) -> None:
        self._sessions.close()
        self._first_said_in.close()

    def _own_starts(self) -> dict[str, tuple[int, str | None]]:
        # Originals go first. The order does not change as sessions grow, so neither do their shares.
        ranks = [
            (len(self._ancestors(age.id)), age.prompt_times, age.length, age.id or "") for age in self._ages
        ]
        ordered = sorted(range(len(ranks)), key=ranks.__getitem__)
        return {str(n): self._own_start(session) for n in ordered for session in self._sessions.each(str(n))}

    def _own_start(self, session: Session) -> tuple[int, str | None]:
        """Where the session's own messages start, and which session has those before."""
        transcript = session.transcript
        messages = transcript.messages
        identity = transcript.identity
        family = (self._ancestors(transcript.id) or [identity])[-1]
        spoken = [
            (index, said)
            for index, said in enumerate(transcript.spoken())
            if messages[index].role != "system"
        ]
        shared = 0
        original = None
        for position, (index, said) in enumerate(spoken):
            # A copied line keeps its id, or else the fork names its parent.
            keys = [digest(family, position, said)]
            keys += [digest(messages[index].id, messages[index].at, said)] if messages[index].id else []
            said_in = (
                next(filter(None, map(self._first_said_in.last, keys)), None) if position == shared else None
            )
            if said_in and said_in != identity:
                shared += 1
                original = said_in
            else:
                for key in keys:
                    self._first_said_in.add(key, identity)
        if not shared or shared == len(spoken):
            return (len(messages) if shared else 0), original
        # A fork in the middle of a turn keeps that turn's prompt.
        first_own = spoken[shared][0]
        return next((n for n in range(first_own, -1, -1) if messages[n].role == "user"), first_own), original

    def _ancestors(self, session_id: str | None) -> list[str]:
        ancestors: list[str] = []
        while session_id in self._parents and self._parents[session_id] not in ancestors:
            session_id = self._parents[session_id]
            ancestors.append(session_id)
        return ancestors
