"""What memory does for each event of a coding agent's session."""

import logging
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from filelock import FileLock, Timeout

from extractor.agents.hooks.events import Event
from extractor.agents.hooks.workspace import Workspace
from extractor.agents.shown import fitted_part, lasting_part, sources_of
from extractor.errors import InputError, ModelError, NotFoundError
from extractor.manager import EpisodeManager
from extractor.readers import ReadProblem, read
from extractor.recall.result import MAX_TOKENS, Recall
from extractor.records import Message, ToolCall, Transcript
from extractor.records.moments import Fix

POLL_SECONDS = 15
LONGEST_WAIT_SECONDS = 4 * 3600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """One event, and the memory of its repository."""

    memory: EpisodeManager
    scope: str
    event: Event
    workspace: Workspace

    def context_for_prompt(self, *, is_opening: bool) -> str:
        """The block for the user's prompt, without what this session has been shown already."""
        found = self._recall([Message(role="user", content=self.event.text)], k=2)
        seen = {key for _, key in sources_of(found) if self.workspace.has_seen(self.event, key)}
        news = fitted_part(lasting_part(found, without=seen), MAX_TOKENS, "text")
        news = replace(news, fixes=self._new_fixes(found))
        if is_opening:
            # Later on, one prompt is too little to tell how far the work has come.
            news = replace(news, next_steps=found.next_steps, cautions=found.cautions)
        shown = fitted_part(news, MAX_TOKENS, "text")
        for _, key in sources_of(shown):
            self.workspace.mark_seen(self.event, key)
        hits = [hit.id for hit in [*shown.episodes, *shown.warnings]]
        self.memory.components.feedback.record_shown(hits, self.scope, self.event.session, None)
        return news.as_prompt()

    def context_for_failure(self) -> str:
        event = self.event
        call = ToolCall(name=event.tool or "tool", arguments=event.arguments, id="failed")
        messages = [
            Message(role="assistant", tool_calls=[call]),
            Message(role="tool", content=event.text, name=call.name, tool_call_id=call.id, is_error=True),
        ]
        return Recall(fixes=self._new_fixes(self._recall(messages, k=0))).as_note()

    def submit_log(self, after: timedelta) -> None:
        transcripts = self._read_log()
        for transcript in transcripts:
            is_session = len(transcripts) == 1 or transcript.id == self.event.session
            self.memory.submit(
                _with_last_reply(transcript, self.event.text) if is_session else transcript,
                conversation_id=self.event.session if is_session else transcript.id,
                scope=self.scope,
                after=after,
            )

    def submit_unfinished_turn(self) -> None:
        """Submit the log if it has grown since the last stop: an interrupted turn sends no stop event."""
        try:
            stored = self.memory.transcript(self.event.session, scope=self.scope)
        except NotFoundError:
            stored = None
        known = _count_inputs([stored]) if isinstance(stored, Transcript) else 0
        if _count_inputs(self._read_log()) > known:
            self.submit_log(timedelta())

    def has_pending(self) -> bool:
        return self.memory.status().pending > 0

    def extract_now(self) -> None:
        self._drain(due_only=False)
        self.workspace.drop_old_sessions()

    def extract_when_quiet(self) -> None:
        """One process waits for all the sessions of a db, and ends when nothing is pending."""
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        # Look again after releasing the lock: a process that found it taken has left its work to this one.
        while self._is_waiting(deadline):
            try:
                with FileLock(self.workspace.waiting_lock, timeout=0):
                    while self._is_waiting(deadline):
                        self._drain(due_only=True)
                        time.sleep(POLL_SECONDS)
            except Timeout:
                return

    def _is_waiting(self, deadline: float) -> bool:
        return time.monotonic() < deadline and self.workspace.folder.exists() and self.has_pending()

    def _drain(self, *, due_only: bool) -> None:
        summary = self.memory.drain(due_only=due_only)
        if summary.stopped:
            raise ModelError(summary.stopped)
        if summary.failed:
            log.error("%d conversations could not be extracted; `episodes status` says why.", summary.failed)

    def _recall(self, messages: list[Message], k: int) -> Recall:
        session = self.event.session
        return self.memory.recall(messages, scope=self.scope, k=k, conversation_id=session, record=False)

    def _new_fixes(self, found: Recall) -> list[Fix]:
        return [
            fix
            for fix in found.fixes
            if self.workspace.mark_seen(self.event, f"fix {fix.conversation_id} {fix.message}")
        ]

    def _read_log(self) -> list[Transcript]:
        path = self.event.log and Path(self.event.log).expanduser()
        if not path or not path.is_file():
            if self.event.kind == "end":
                return []  # It was closed before anything was said.
            raise InputError(f"The {self.event.name} event's transcript_path is no file: {self.event.log}")
        transcripts = []
        for item in read([path]):
            if not isinstance(item, ReadProblem):
                if item.messages:
                    transcripts.append(item)
            elif not item.is_warning:
                log.warning("%s", item)
        return transcripts


def _count_inputs(transcripts: list[Transcript]) -> int:
    """The number of prompts and tool results. Replies are left out, as the log may get the last one late."""
    return sum(message.role in ("user", "tool") for one in transcripts for message in one.messages)


def _with_last_reply(transcript: Transcript, reply: str) -> Transcript:
    """The log is written a moment late, so it may still lack the reply that the event carries."""
    last = next((message for message in reversed(transcript.messages) if message.role != "system"), None)
    if not reply.strip() or (last and last.role == "assistant" and last.content and not last.tool_calls):
        return transcript
    messages = [*transcript.messages, Message(role="assistant", content=reply)]
    return transcript.model_copy(update={"messages": messages})
