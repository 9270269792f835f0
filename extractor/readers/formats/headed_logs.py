"""What the logs of Gemini CLI and Copilot CLI share: a header line starts each session."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from extractor.readers.conversation import assemble
from extractor.readers.formats.base import JsonRecord
from extractor.readers.formats.forks import Session
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Origin
from extractor.readers.repeats import join_steps
from extractor.readers.values import Fields, dig
from extractor.records import Message


@dataclass
class Log:
    """One session, as far as it has been read."""

    origin: Origin
    header: Fields
    entries: dict[object, list[Message]] = field(default_factory=dict)
    """The messages by the id of their line, so that a later version of a line replaces the earlier."""
    call_ids: set[str | None] = field(default_factory=set)
    hook_entries: set[object] = field(default_factory=set)
    """The prompts that a hook saw. They stand in until the log proves to have prompts of its own."""
    has_prompts: bool = False


class HeadedLogReader(SessionReader):
    """Sorts a file's lines into sessions. A subclass reads each line into its session's `entries`."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._logs: list[Log] = []

    def log_for(self, record: JsonRecord, header: Fields) -> Log:
        """The session that a line belongs to. A resumed session repeats its header."""
        session_id = header.get("sessionId")
        if not self._logs or session_id not in (None, self._logs[-1].header.get("sessionId")):
            self._logs.append(Log(record.origin, header))
        return self._logs[-1]

    def end_sessions(self) -> Iterator[Session]:
        logs = self._logs
        self._logs = []
        for log in logs:
            transcript = assemble(
                join_steps([message for entry in log.entries.values() for message in entry]),
                id=log.header.get("sessionId"),
                folder=dig(log.header, "context", "cwd"),
                branch=dig(log.header, "context", "branch"),
            )
            yield Session(log.origin, transcript)
