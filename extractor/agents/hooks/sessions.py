"""What memory does for a coding agent's sessions: recall for prompts and errors, and store their logs."""

import json
import logging
import os
import shutil
import time
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from filelock import FileLock

from extractor.agents.faults import cause_of
from extractor.agents.guidance import lasting_part, shown_ids, sources_of
from extractor.agents.hooks.events import RECALL_SECONDS, Event
from extractor.agents.hooks.workspace import SessionFiles, Setup, Workspace
from extractor.errors import NotFoundError, SetupError, StorageError
from extractor.manager import EpisodeManager
from extractor.readers import ReadProblem
from extractor.readers.content import shell_output
from extractor.readers.formats.sessions import typed_text
from extractor.readers.reading import GrowingLog
from extractor.recall.result import Recall
from extractor.recent import Recent
from extractor.records import Message, ToolCall, Transcript
from extractor.records.conversation import conversation_key
from extractor.settings import app_manager, period
from extractor.threads import DaemonPool

FOLLOWED_LOGS = 16
RETRY_SECONDS = 30.0
KEPT_SECONDS = 30 * 24 * 3600

log = logging.getLogger(__name__)


def work_without_helper(setup: Setup, event: Event, *, is_handed_over: bool) -> str:
    """Do in the hook's own process what a helper would, and return the context for the model."""
    with closing(Sessions(setup)) as sessions, DaemonPool(1) as pool:
        if event.ends_turn:
            if not is_handed_over:
                sessions.store(event)
            sessions.catch_up(event)
            return ""
        try:
            return pool.submit(lambda: sessions.context_for(event)).result(RECALL_SECONDS)
        except TimeoutError:
            log.error("Recall took over %g s, so the agent goes on without memory.", RECALL_SECONDS)
            os._exit(0)  # Closing the db would wait for whatever holds it up.


class Sessions:
    """One memory and its sessions. `context_for` may run on many threads, and the rest on one."""

    def __init__(self, setup: Setup) -> None:
        self._extracts = setup.extracts
        self._workspace = Workspace(setup)
        # Without a model, extracting after every turn costs nothing.
        is_free = setup.model == "verbatim" and not setup.app
        self._after = timedelta() if is_free else period(setup.after) or timedelta()
        if setup.app:
            os.chdir(setup.db)
            self._memory = app_manager(setup.app)
        else:
            self._memory = EpisodeManager(
                setup.model, db=setup.db, schema=setup.schema, embeddings=setup.embeddings
            )
        self._logs: Recent[tuple[GrowingLog, dict[str, list[Message]]]] = Recent(FOLLOWED_LOGS)
        """Each log, and the messages that this process has stored of each conversation in it."""
        self._due_at: dict[str, float] = {}
        """When each session that waits for extraction will have been quiet for long enough."""

    def close(self) -> None:
        self._memory.close()

    def warm_up(self, scope: str) -> None:
        """Load the embedder and the index while the user is still typing."""
        self._memory.recall("Run the tests.", scope=scope)

    def context_for(self, event: Event) -> str:
        """The block for a prompt or the note for an error, without what the session has been shown."""
        session = self._workspace.session(event)
        # Gemini CLI announces a compression before every turn, so only its log tells of a real one.
        unread = session.unread_lines(Path(event.log)) if event.is_from_gemini and event.log else []
        if [line for line in unread if b"<state_snapshot>" in line]:
            session.forget_seen()
        news = self._for_error(event) if event.kind == "failure" else self._for_prompt(event, session)
        news = replace(
            news, fixes=[f for f in news.fixes if session.mark_seen((f.conversation_id, f.message))]
        )
        news = news.shown()
        for source in sources_of(lasting_part(news)):
            session.mark_seen(source)
        shown = shown_ids(sources_of(news))
        self._memory.components.corrections.record_shown(shown, event.scope, event.session, None)
        return news.as_note() if event.kind == "failure" else news.as_prompt()

    def _for_prompt(self, event: Event, session: SessionFiles) -> Recall:
        if not (typed := typed_text(event.text)):
            return Recall()
        found = self._recall(event, [Message(role="user", content=typed)], k=2)
        sources = [*sources_of(found), *(("example", takeaway.episode_id) for takeaway in found.takeaways)]
        news = replace(lasting_part(found, without=set(filter(session.has_seen, sources))), fixes=found.fixes)
        # Later on, one prompt is too little to tell how far the work has come.
        is_first = session.mark("begun")
        return replace(news, next_steps=found.next_steps, cautions=found.cautions) if is_first else news

    def _for_error(self, event: Event) -> Recall:
        output = shell_output(event.text)
        if output.exit_code == 0:
            return Recall()
        call = ToolCall(name=event.tool or "tool", arguments=event.arguments, id="failed")
        messages = [
            Message(role="assistant", tool_calls=[call]),
            Message(role="tool", content=output.text, name=call.name, tool_call_id=call.id, is_error=True),
        ]
        return Recall(fixes=self._recall(event, messages, k=0).fixes)

    def _recall(self, event: Event, messages: list[Message], k: int) -> Recall:
        return self._memory.recall(
            messages, scope=event.scope, k=k, conversation_id=event.session, record=False
        )

    def due_at(self) -> float | None:
        """When `catch_up` next has something to do, by the monotonic clock. None if nothing waits."""
        return min(self._due_at.copy().values(), default=None)

    def catch_up(self, event: Event | None) -> None:
        """Store all that was handed over, and extract what is due.

        A session that ends or begins makes everything due, since the next may need what the last has learnt.
        """
        is_urgent, now = event is not None and event.kind != "stop", time.monotonic()
        self._due_at = {session: at for session, at in self._due_at.items() if at > now and not is_urgent}
        try:
            self._store_handed_over()
            if not self._extracts:
                return
            if event and not is_urgent and self._after:
                self._due_at[event.session] = time.monotonic() + self._after.total_seconds()
            summary = self._memory.drain(due_only=not is_urgent)
        except StorageError:
            self._due_at[""] = time.monotonic() + RETRY_SECONDS
            raise
        if summary.failed:
            log.error("%d sessions could not be extracted; `episodes status` says why.", summary.failed)

    def _store_handed_over(self) -> None:
        """A turn stays in its file while the db or the setup is at fault, since that can be mended."""
        with FileLock(self._workspace.folder / "storing.lock"):
            for path in self._workspace.handed_over():
                try:
                    self.store(Event(**json.loads(path.read_bytes())))
                except (StorageError, SetupError):
                    raise
                except Exception as error:  # noqa: BLE001 - one bad log must not hold up the others
                    log.error("A session's log was not stored: %s", cause_of(error))
                path.unlink(missing_ok=True)

    def store(self, event: Event) -> None:
        """Store what a session's log has gained."""
        if event.kind == "end":
            for session in self._workspace.folder.glob("session-*"):
                if time.time() - session.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(session, ignore_errors=True)
        if not event.log:
            return
        if os.path.lexists(self._workspace.off_marker(event)):
            log.warning("Session %s is not recorded, since memory was turned off in it.", event.session)
            return
        key = (event.log, event.scope)
        reader, stored = self._logs.get(key) or self._logs.put(key, (GrowingLog(event.log), {}))
        items = reader.read()
        for problem in (item for item in items if isinstance(item, ReadProblem) and not item.is_warning):
            log.warning("%s", problem)
        transcripts = [item for item in items if isinstance(item, Transcript) and item.messages]
        if any(self._is_ruled_out(one.metadata.get("forked_from"), event) for one in transcripts):
            self._workspace.off_marker(event).touch()
            log.warning(
                "Session %s is not recorded: it goes on from one that was off or forgotten.", event.session
            )
            return
        for transcript in transcripts:
            if len(transcripts) == 1 or transcript.id == event.session:
                messages = _with_last_reply(transcript.messages, event)
                transcript = transcript.model_copy(update={"id": event.session, "messages": messages})
            self._submit(transcript, event, stored)

    def _is_ruled_out(self, original: str | None, event: Event) -> bool:
        """A fork's log repeats the turns of its original."""
        if not original:
            return False
        with self._memory.components.catalog.read() as transaction:
            why = transaction.tombstones.forbid(
                conversation_key(event.scope, original), event.scope, None, None
            )
        return why == "forgotten" or self._workspace.off_marker(event._replace(session=original)).exists()

    def _submit(self, transcript: Transcript, event: Event, stored: dict[str, list[Message]]) -> None:
        """Append the new messages, so that a turn does not redact the whole session again."""
        name, messages = transcript.identity, transcript.messages
        earlier = stored.get(name, [])
        start = len(earlier) if _begins_with(messages, earlier) else 0  # The user may have rewound.
        if start == len(messages) or (event.kind == "end" and not self._has_new_input(transcript, event)):
            return
        # Each message gets its place as its id, so a turn that says the same again is not taken for a resend.
        # The last stored one goes along, to show where the new ones begin.
        sent = [*earlier[:start][-1:], *messages[start:]]
        new = [m.model_copy(update={"id": str(at)}) for at, m in enumerate(sent, max(start - 1, 0))]
        report = self._memory.submit(
            transcript.model_copy(update={"id": name, "scope": event.scope, "messages": new}),
            after=self._after,
            append=bool(start),
            same_id=None if start else "replace",
        )
        if report.status == "skipped":
            log.warning("Session %s is not recorded. %s", name, report.reason)
        else:
            stored[name] = list(messages)

    def _has_new_input(self, transcript: Transcript, event: Event) -> bool:
        """Whether a turn was interrupted, which sends no stop event. A late reply is not worth a call."""
        with suppress(NotFoundError):
            known = self._memory.transcript(transcript.identity, scope=event.scope)
            return not isinstance(known, Transcript) or _inputs(transcript) > _inputs(known)
        return True


def _inputs(transcript: Transcript) -> int:
    return sum(message.role in ("user", "tool") for message in transcript.messages)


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
