"""What memory does for a coding agent's sessions: recall for prompts and errors, and store their logs."""

import json
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

from filelock import FileLock

from extractor.agents.guidance import episode_ids, lasting_part, sources_of
from extractor.agents.hooks.events import Event
from extractor.agents.hooks.workspace import Request, Setup, Workspace, cause_of
from extractor.errors import ModelError, NotFoundError, SetupError, StorageError
from extractor.manager import EpisodeManager
from extractor.readers import ReadProblem
from extractor.readers.content import shell_output
from extractor.readers.formats.sessions import typed_text
from extractor.readers.reading import GrowingLog
from extractor.recall.result import Recall
from extractor.recent import Recent
from extractor.records import Message, ToolCall, Transcript
from extractor.records.moments import Fix
from extractor.settings import app_manager, period

FOLLOWED_LOGS = 16
RETRY_SECONDS = 30.0

log = logging.getLogger(__name__)


@dataclass
class _Log:
    """A session's log, and what this process has stored of it."""

    reader: GrowingLog
    stored: dict[str, tuple[int, list[Message]]] = field(default_factory=dict)
    """By conversation: the version that the db gave it, and its messages before redaction."""


class Sessions:
    """One memory and its sessions. `context_for` may run on many threads, and the rest on one."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._workspace = Workspace(setup)
        if setup.app:
            os.chdir(setup.db)
            self._memory = app_manager(setup.app)
        else:
            self._memory = EpisodeManager(
                setup.model, db=setup.db, schema=setup.schema, embeddings=setup.embeddings
            )
        self._logs: Recent[_Log] = Recent(FOLLOWED_LOGS)
        self._due_at: dict[str, float] = {}
        """When each session that waits for extraction will have been quiet for long enough."""
        self._is_in_a_hurry = False
        """A session has ended or begun, so all that is pending should be extracted now."""

    def close(self) -> None:
        self._memory.close()

    # Recalling

    def warm_up(self, scope: str) -> None:
        """Load the embedder and the index while the user is still typing."""
        self._memory.recall("Run the tests.", scope=scope)

    def context_for(self, request: Request) -> str:
        """The block for a prompt or the note for an error, without what the session has been shown."""
        event = request.event
        # Gemini CLI announces a compression before every turn, so only its log tells of a real one.
        if event.is_from_gemini and event.log:
            summaries = [line for line in self._workspace.unread_lines(event) if b"<state_snapshot>" in line]
            if summaries:
                self._workspace.forget_seen(event)
        if event.kind == "failure":
            news = self._for_error(request)
            context = news.as_note()
        else:
            news = self._for_prompt(request)
            context = news.as_prompt()
        shown = episode_ids(sources_of(news))
        self._memory.components.corrections.record_shown(shown, request.scope, event.session, None)
        return context

    def _for_prompt(self, request: Request) -> Recall:
        event = request.event
        if not (typed := typed_text(event.text)):
            return Recall()
        found = self._recall(request, [Message(role="user", content=typed)], k=2)
        sources = sources_of(found)
        sources += [("example", takeaway.episode_id) for takeaway in found.takeaways]
        seen = {source for source in sources if self._workspace.has_seen(event, source)}
        news = replace(lasting_part(found, without=seen), fixes=self._new_fixes(event, found))
        if self._workspace.mark_begun(event):
            # Later on, one prompt is too little to tell how far the work has come.
            news = replace(news, next_steps=found.next_steps, cautions=found.cautions)
            self._is_in_a_hurry = True  # The session before this one may hold the fix that it will need.
        news = news.shown()
        for source in sources_of(lasting_part(news)):
            self._workspace.mark_seen(event, source)
        return news

    def _for_error(self, request: Request) -> Recall:
        event = request.event
        output = shell_output(event.text)
        if output.exit_code == 0:
            return Recall()
        call = ToolCall(name=event.tool or "tool", arguments=event.arguments, id="failed")
        messages = [
            Message(role="assistant", tool_calls=[call]),
            Message(role="tool", content=output.text, name=call.name, tool_call_id=call.id, is_error=True),
        ]
        return Recall(fixes=self._new_fixes(event, self._recall(request, messages, k=0)))

    def _recall(self, request: Request, messages: list[Message], k: int) -> Recall:
        session = request.event.session
        return self._memory.recall(messages, scope=request.scope, k=k, conversation_id=session, record=False)

    def _new_fixes(self, event: Event, found: Recall) -> list[Fix]:
        is_new = self._workspace.mark_seen
        return [fix for fix in found.fixes if is_new(event, (fix.conversation_id, fix.message))]

    # Storing and extracting

    def due_at(self) -> float | None:
        """When `catch_up` next has something to do, by the monotonic clock. None if nothing waits."""
        return min(self._due_at.copy().values(), default=None)

    def catch_up(self, turns: Sequence[Request]) -> None:
        """Store all that was handed over, and extract the sessions that are due.

        `turns` have ended since the last call. A helper on its way out may have stored them already.
        """
        now = time.monotonic()
        was_any_due = any(at <= now for at in self._due_at.values())
        self._due_at = {session: at for session, at in self._due_at.items() if at > now}
        try:
            self._extract([*self._store_handed_over(), *turns], is_any_due=was_any_due)
        except StorageError:
            self._due_at[""] = time.monotonic() + RETRY_SECONDS
            raise

    def _extract(self, turns: Sequence[Request], *, is_any_due: bool) -> None:
        if not self._setup.extracts:
            return
        for turn in turns:
            self._is_in_a_hurry |= turn.event.kind == "end"
            if wait := self._wait_of(turn).total_seconds():
                self._due_at[turn.event.session] = time.monotonic() + wait
            else:
                is_any_due = True
        is_in_a_hurry, self._is_in_a_hurry = self._is_in_a_hurry, False
        if is_in_a_hurry:
            self._due_at = {}
        if is_any_due or is_in_a_hurry:
            summary = self._memory.drain(due_only=not is_in_a_hurry)
            if summary.stopped:
                raise ModelError(summary.stopped)
            if summary.failed:
                log.error("%d sessions could not be extracted; `episodes status` says why.", summary.failed)

    def store(self, request: Request) -> None:
        """Store what a session's log has gained."""
        event = request.event
        if event.kind == "end":
            self._workspace.drop_old_sessions()
        if not event.log:
            return
        if self._workspace.is_kept_out(event):
            log.warning("Session %s is not recorded, since memory was turned off in it.", event.session)
            return
        place = (event.log, request.scope)
        followed = self._logs.get(place) or self._logs.put(place, _Log(GrowingLog(Path(event.log))))
        transcripts = _transcripts(followed.reader)
        for transcript in transcripts:
            if len(transcripts) == 1 or transcript.id == event.session:
                messages = _with_last_reply(transcript.messages, event)
                transcript = transcript.model_copy(update={"id": event.session, "messages": messages})
            self._submit(transcript, request, followed)

    def _store_handed_over(self) -> list[Request]:
        """A turn stays in its file while the db or the setup is at fault, since that can be mended."""
        stored = []
        with FileLock(self._workspace.storing_lock):
            for path in self._workspace.handed_over():
                try:
                    turn = Request.from_json(json.loads(path.read_bytes()))
                    self.store(turn)
                    stored.append(turn)
                except (StorageError, SetupError):
                    raise
                except Exception as error:  # noqa: BLE001 - one bad log must not hold up the others
                    log.error("A session's log was not stored: %s", cause_of(error))
                path.unlink(missing_ok=True)
        return stored

    def _wait_of(self, turn: Request) -> timedelta:
        """How long its session must be quiet. Without a model, extracting after every turn costs nothing."""
        is_free = self._setup.model == "verbatim" and not self._setup.app
        return timedelta() if is_free else period(turn.after) or timedelta()

    def _submit(self, transcript: Transcript, request: Request, followed: _Log) -> None:
        """Append the new messages, so that a turn does not redact the whole session again."""
        name = transcript.identity
        messages = transcript.messages
        version, stored = followed.stored.get(name, (None, []))
        if version != self._version(name, request.scope) or not _begins_with(messages, stored):
            stored = []  # Another process has stored it since, or the user has gone back to an earlier turn.
        if len(stored) == len(messages):
            return
        if request.event.kind == "end" and not self._has_new_input(name, request.scope, messages):
            return
        # Each message gets its place as its id, so a turn that says the same again is not taken for a resend.
        new = [
            m.model_copy(update={"id": str(at)}) for at, m in enumerate(messages[len(stored) :], len(stored))
        ]
        self._memory.submit(
            transcript.model_copy(update={"messages": new}),
            conversation_id=name,
            scope=request.scope,
            after=self._wait_of(request),
            append=bool(stored),
        )
        if current := self._version(name, request.scope):
            followed.stored[name] = (current, list(messages))

    def _version(self, conversation_id: str, scope: str) -> int | None:
        try:
            return self._memory.conversation(conversation_id, scope=scope).version
        except NotFoundError:
            return None

    def _has_new_input(self, conversation_id: str, scope: str, messages: list[Message]) -> bool:
        """Whether a turn was interrupted, which sends no stop event. A late reply is not worth a call."""
        stored = self._version(conversation_id, scope) and self._memory.transcript(
            conversation_id, scope=scope
        )
        known = stored.messages if isinstance(stored, Transcript) else []
        inputs = [sum(message.role in ("user", "tool") for message in some) for some in (messages, known)]
        return inputs[0] > inputs[1]


def _transcripts(reader: GrowingLog) -> list[Transcript]:
    transcripts = []
    for item in reader.read():
        if not isinstance(item, ReadProblem):
            if item.messages:
                transcripts.append(item)
        elif not item.is_warning:
            log.warning("%s", item)
    return transcripts


def _with_last_reply(messages: list[Message], event: Event) -> list[Message]:
    """The log is written a moment late, so it may still lack the reply that the event carries."""
    reply = event.text.strip()
    last = next((message for message in reversed(messages) if message.role != "system"), None)
    if not reply or (last and last.role == "assistant" and last.content and not last.tool_calls):
        return messages
    # By the time that it is read, the log may also have the reply and be into the next turn.
    has_grown = Path(event.log).stat().st_size > event.log_bytes
    if has_grown and any(message.content.strip() == reply for message in messages):
        return messages
    return [*messages, Message(role="assistant", content=reply)]


def _begins_with(messages: list[Message], earlier: list[Message]) -> bool:
    """A reply that came from an event has no id, time or reasoning, so those are not compared."""
    return len(earlier) <= len(messages) and all(
        now is then or _said(now) == _said(then) for now, then in zip(messages, earlier, strict=False)
    )


def _said(message: Message) -> object:
    return message.role, message.content.strip(), message.tool_calls, message.is_error
