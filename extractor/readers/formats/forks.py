"""A fork's log starts with a copy of its original's history, which must be learnt only once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from extractor.readers.problems import Found, Item, Origin
from extractor.readers.spool import Spool
from extractor.records import Transcript
from extractor.records.base import digest


@dataclass(frozen=True)
class Session:
    """A log that has been read, with what it says of being a fork."""

    origin: Origin
    transcript: Transcript
    forked_from: str | None = None


class _Mark(NamedTuple):
    """What is needed of a message to recognise a copy of it."""

    position: int
    is_prompt: bool
    said: str
    line: str | None
    """The hash with the message's id and time, if it has an id."""


@dataclass(frozen=True)
class _Summary:
    """What stays in memory of a session."""

    key: str
    identity: str
    prompt_times: list[float]
    length: int
    opening_line: str | None


class Forks:
    """Keeps sessions on disk, then gives each one without the start that it shares with an older one."""

    def __init__(self) -> None:
        self._sessions = Spool[Session]()
        self._marks = Spool[list[_Mark]]()
        self._first_said_in = Spool[str]()
        self._parents: dict[str, str] = {}
        self._summaries: list[_Summary] = []

    def add(self, session: Session) -> None:
        transcript = session.transcript
        marks = list(_marks(transcript))
        summary = _Summary(
            key=str(len(self._summaries)),
            identity=transcript.identity,
            prompt_times=[m.at.timestamp() for m in transcript.messages if m.role == "user" and m.at],
            length=len(transcript.messages),
            opening_line=marks[0].line if marks else None,
        )
        self._summaries.append(summary)
        self._sessions.add(summary.key, session)
        self._marks.add(summary.key, marks)
        if session.forked_from:
            self._parents[summary.identity] = session.forked_from

    def without_shared_history(self) -> Iterator[Item]:
        # Originals go first. This order does not change as sessions grow, so neither do their shares.
        ordered = sorted(
            self._related(),
            key=lambda s: (len(self._ancestors(s.identity)), s.prompt_times, s.length, s.identity),
        )
        starts = {summary.key: self._own_start(summary) for summary in ordered}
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
        for spool in (self._sessions, self._marks, self._first_said_in):
            spool.close()

    def _related(self) -> list[_Summary]:
        """The few sessions that are linked by name, or in which one holds the opening line of another."""
        related = {*self._parents, *self._parents.values()}
        opened_by = {summary.opening_line: summary.identity for summary in self._summaries}
        for summary in self._summaries:
            lines = (mark.line for mark in self._marks.last(summary.key) or () if mark.line)
            if others := {opened_by[line] for line in lines if line in opened_by} - {summary.identity}:
                related |= {summary.identity, *others}
        return [summary for summary in self._summaries if summary.identity in related]

    def _own_start(self, summary: _Summary) -> tuple[int, str | None]:
        """Where the session's own messages start, and which session has those before."""
        marks = self._marks.last(summary.key) or []
        family = (self._ancestors(summary.identity) or [summary.identity])[-1]
        # A copy has its original's line id, or else the same place in the same family of named forks.
        keys = [(f"{family} {number} {mark.said}", mark.line) for number, mark in enumerate(marks)]
        shared = 0
        original = None
        for either in keys:
            said_in = next(filter(None, map(self._first_said_in.last, filter(None, either))), None)
            if said_in in (None, summary.identity):
                break
            shared += 1
            original = said_in
        for key in filter(None, (key for either in keys[shared:] for key in either)):
            self._first_said_in.add(key, summary.identity)
        if not shared:
            return 0, None
        if shared == len(marks):
            return summary.length, original
        # A fork in the middle of a turn keeps that turn's prompt.
        first = next((mark for mark in reversed(marks[: shared + 1]) if mark.is_prompt), marks[shared])
        return first.position, original

    def _ancestors(self, identity: str) -> list[str]:
        ancestors: list[str] = []
        while identity in self._parents and self._parents[identity] not in ancestors:
            identity = self._parents[identity]
            ancestors.append(identity)
        return ancestors


def _marks(transcript: Transcript) -> Iterator[_Mark]:
    """System messages have none: a fork adds its own, such as the command that made it."""
    for position, (message, spoken) in enumerate(zip(transcript.messages, transcript.spoken(), strict=True)):
        if message.role != "system":
            said = digest(spoken)
            yield _Mark(
                position, message.role == "user", said, message.id and digest(message.id, message.at, said)
            )
