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
    """A log that has been read. `forked_from` is the id of its original, if the log names one."""

    origin: Origin
    transcript: Transcript
    forked_from: str | None = None


class _Fingerprint(NamedTuple):
    """What is needed of a message to recognise a copy of it."""

    position: int
    is_prompt: bool
    words_hash: str
    line_hash: str | None
    """The hash of the words with the message's id and time; None for a message without an id."""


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
        self._fingerprints = Spool[list[_Fingerprint]]()
        self._first_said_in = Spool[str]()
        self._parents: dict[str, str] = {}
        self._summaries: list[_Summary] = []

    def add(self, session: Session) -> None:
        transcript = session.transcript
        fingerprints = list(_fingerprints(transcript))
        summary = _Summary(
            key=str(len(self._summaries)),
            identity=transcript.identity,
            prompt_times=[m.at.timestamp() for m in transcript.messages if m.role == "user" and m.at],
            length=len(transcript.messages),
            opening_line=fingerprints[0].line_hash if fingerprints else None,
        )
        self._summaries.append(summary)
        self._sessions.add(summary.key, session)
        self._fingerprints.add(summary.key, fingerprints)
        if session.forked_from:
            self._parents[summary.identity] = session.forked_from

    def without_shared_history(self) -> Iterator[Item]:
        # Originals go first. The order holds as sessions grow, so a message stays with the same session.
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
        for spool in (self._sessions, self._fingerprints, self._first_said_in):
            spool.close()

    def _related(self) -> list[_Summary]:
        """The few sessions that are linked by name, or in which one holds the opening line of another."""
        related = {*self._parents, *self._parents.values()}
        opened_by = {summary.opening_line: summary.identity for summary in self._summaries}
        for summary in self._summaries:
            fingerprints = self._fingerprints.last(summary.key) or []
            lines = (fingerprint.line_hash for fingerprint in fingerprints if fingerprint.line_hash)
            if others := {opened_by[line] for line in lines if line in opened_by} - {summary.identity}:
                related |= {summary.identity, *others}
        return [summary for summary in self._summaries if summary.identity in related]

    def _own_start(self, summary: _Summary) -> tuple[int, str | None]:
        """Where the session's own messages start, and which session has those before."""
        fingerprints = self._fingerprints.last(summary.key) or []
        family = (self._ancestors(summary.identity) or [summary.identity])[-1]
        # A copy has its original's line id, or else the same place in the same family of named forks.
        keys = [
            (f"{family} {number} {fingerprint.words_hash}", fingerprint.line_hash)
            for number, fingerprint in enumerate(fingerprints)
        ]
        shared = 0
        original = None
        for pair in keys:
            sessions = (self._first_said_in.last(key) for key in pair if key)
            said_in = next(filter(None, sessions), None)
            if said_in in (None, summary.identity):
                break
            shared += 1
            original = said_in
        for key in (key for pair in keys[shared:] for key in pair if key):
            self._first_said_in.add(key, summary.identity)
        if not shared:
            return 0, None
        if shared == len(fingerprints):
            return summary.length, original
        # A fork in the middle of a turn keeps that turn's prompt.
        prompts = [fingerprint for fingerprint in fingerprints[: shared + 1] if fingerprint.is_prompt]
        first = prompts[-1] if prompts else fingerprints[shared]
        return first.position, original

    def _ancestors(self, identity: str) -> list[str]:
        ancestors: list[str] = []
        while identity in self._parents and self._parents[identity] not in ancestors:
            identity = self._parents[identity]
            ancestors.append(identity)
        return ancestors


def _fingerprints(transcript: Transcript) -> Iterator[_Fingerprint]:
    """System messages are passed over, since a fork adds its own, such as the command that made it."""
    for position, (message, spoken) in enumerate(zip(transcript.messages, transcript.spoken(), strict=True)):
        if message.role != "system":
            words_hash = digest(spoken)
            line_hash = message.id and digest(message.id, message.at, words_hash)
            yield _Fingerprint(position, message.role == "user", words_hash, line_hash)
