"""One attempt at one conversation: claim it, run the pipeline on it, and settle what has become of it.

Every way of extracting comes through here. They differ only in where the `Job` comes from.
"""

import functools
import logging
import random
import traceback
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from extractor.errors import DamagedError, ExtractorError, InputError, PausedError, SetupError, StorageError
from extractor.jobs.status import clear_trouble, current_trouble, note_retry
from extractor.llm.batch import BatchModel, Outgoing, UnansweredError
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import BudgetReachedError, CapReachedError, Meter
from extractor.pipeline.accept.acceptor import Accepted
from extractor.pipeline.run import Pipeline
from extractor.records import Report, Status, utc_now
from extractor.records.batches import Enrolment
from extractor.records.conversation import Conversation
from extractor.records.report import Trouble
from extractor.storage.batches import EnrolmentRows
from extractor.storage.catalog import Transaction
from extractor.storage.queue import NEVER
from extractor.telemetry import memory_span, note_records, note_usage

MAX_ATTEMPTS = 5
FIRST_RETRY = timedelta(seconds=10)
BATCH_WAIT = timedelta(hours=24)
# A crash takes down every job in hand, so one is blamed only after it has crashed alone.
CRASHES_BEFORE_ISOLATION = 2
MAX_CRASHES = 4

OVERTAKEN = "It was replaced or forgotten while it was being extracted."
IN_BATCHES = "It is on its way through the provider's batches. `episodes collect` or a worker finishes it."

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """A conversation to extract, by its key."""

    key: str
    conversation: Conversation | None = None
    """As it was when it was claimed. None if there is nothing to do."""
    accepted: Accepted | None = None
    """What the caller has just stored, which spares a read."""
    is_queued: bool = False
    """It came from the queue: it may be no longer due, crashes count, and a failure is tried again later."""
    is_redo: bool = False
    """A person asked for it to be written again, whole, whichever model wrote it before."""
    enrolment: Enrolment | None = None
    """Its requests are answered from batches."""
    meter: Meter = field(default_factory=Meter)
    is_enrolled: bool = field(default=False, init=False)
    waits_for: Outgoing | PausedError | None = field(default=None, init=False)
    """What an enrolled one needs next: a request that a batch has to carry, or money."""
    trouble: Trouble | None = field(default=None, init=False)
    """The latest setback that this job's success would prove to be over."""
    settled: Future[None] = field(default_factory=Future, init=False)
    """Tells the queue that it may forget the job."""

    @property
    def must_run_alone(self) -> bool:
        crashes = self.conversation.crashes if self.conversation and self.is_queued else 0
        return crashes >= CRASHES_BEFORE_ISOLATION

    def report(self, status: Status, reason: str | None, **more: object) -> Report:
        assert self.conversation
        report = Report(conversation_id=self.conversation.id, scope=self.conversation.scope, status=status)
        return report.model_copy(update={"reason": reason, "usage": self.meter.usage, **more})

    def release(self) -> None:
        with suppress(InvalidStateError):
            self.settled.set_result(None)


class Attempts:
    """Makes attempts, from any number of threads."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.catalog = pipeline.configuration.catalog
        self.model = pipeline.configuration.model
        self._true_crashes: dict[str, int] = {}
        """The crash counts of jobs that met a database outage, which left the stored count one too high."""

    @functools.cached_property
    def batch_pipeline(self) -> Pipeline:
        return self.pipeline.with_model(BatchModel(self.model))

    def claim(self, job: Job) -> None:
        """Note the conversation as it is now. Whatever follows changes it only while it is still so."""
        with self.catalog.read() as transaction:
            seen = job.accepted.conversation if job.accepted else transaction.conversations.get(job.key)
            job.is_enrolled = bool(job.enrolment or transaction.rows(EnrolmentRows).get(job.key))
            job.trouble = current_trouble(transaction)
        if seen and job.is_queued and (seen.status != "pending" or seen.due_at > utc_now()):
            seen = None
        if seen and job.key in self._true_crashes:
            seen = seen.model_copy(update={"crashes": self._true_crashes[job.key]})
        job.conversation = seen

    def make(self, job: Job) -> Report | None:
        """Returns how a claimed job ended. None if there was nothing to do, or it `waits_for` something.

        An error that is not this conversation's fault, such as a refused key, is raised. The caller then
        calls `put_back`.
        """
        report = self._make(job, job.conversation) if job.conversation else None
        if job.enrolment and not job.waits_for:
            with self.catalog.write() as transaction:
                transaction.rows(EnrolmentRows).remove_if_same(job.enrolment)
        return report

    def put_back(self, job: Job, reason: str, due_at: datetime | None) -> Report | None:
        """Leave the conversation pending, without counting an attempt or a crash."""
        if not (seen := job.conversation) or job.enrolment:
            return None
        with self.catalog.write() as transaction:
            if current := transaction.conversations.lock_if_current(seen):
                leave_pending(transaction, current, reason, due_at or utc_now(), crashes=seen.crashes)
        return job.report("pending", reason)

    def _make(self, job: Job, seen: Conversation) -> Report | None:
        if job.enrolment and job.enrolment.content_hash != seen.content_hash:
            return job.report("skipped", OVERTAKEN)
        if job.is_enrolled and not job.enrolment and self._stays_in_batches(job):
            return job.report("pending", IN_BATCHES)
        job.meter.check()
        try:
            accepted = job.accepted or self._load(job, seen)
            return self._run(job, accepted) if accepted else job.report("skipped", OVERTAKEN)
        except StorageError:
            if job.is_queued:
                self._true_crashes[job.key] = seen.crashes
            raise
        except (SetupError, PausedError):
            raise
        except Exception as error:  # noqa: BLE001 - one conversation must not stop the others
            is_final = not job.is_queued or isinstance(error, UnusableReplyError | InputError)
            return self._fail(job, seen, _cause(error), is_final)

    def _load(self, job: Job, seen: Conversation) -> Accepted | None:
        """Read the transcript. None if the conversation has been replaced since it was `seen`."""
        if job.is_queued and seen.crashes >= MAX_CRASHES:
            raise InputError(f"The worker died {seen.crashes} times while extracting it.")
        row = None
        with (self.catalog.write if job.is_queued else self.catalog.read)() as transaction:
            if job.is_queued:
                # A crash gives no chance to count it, so one is counted beforehand and cleared afterwards.
                row = seen.model_copy(update={"crashes": seen.crashes + 1})
                if not transaction.conversations.change_if_current(seen, crashes=row.crashes):
                    return None
            transcript = transaction.transcripts.get(job.key)
        self._true_crashes.pop(job.key, None)
        if transcript is None and job.is_queued:
            raise DamagedError("Its transcript was pruned.")
        return Accepted(seen, transcript, row=row) if transcript else None

    def _run(self, job: Job, accepted: Accepted) -> Report | None:
        meter = job.meter
        meter.scope = accepted.conversation.scope
        meter.on_wait = functools.partial(self._note_wait, job, accepted.conversation)
        with memory_span("upsert_memory", meter.scope, accepted.conversation.id) as span:
            try:
                pipeline = self.batch_pipeline if job.enrolment else self.pipeline
                stored = pipeline.run(accepted, meter, redo=job.is_redo)
            except (UnansweredError, CapReachedError, BudgetReachedError) as error:
                if not job.enrolment:
                    raise
                job.waits_for = error.request if isinstance(error, UnansweredError) else error
                return None
            finally:
                meter.on_wait = None
                note_usage(span, self.model.name, meter.usage.input_tokens, meter.usage.output_tokens)
            if stored is None or stored.conversation is None:
                return job.report("skipped", OVERTAKEN)
            note_records(span, [episode.id for episode in stored.episodes])
        trouble = job.trouble
        is_mended = trouble and trouble.kind == "halted" and trouble.model == self.model.name
        if trouble and (meter.usage.calls or is_mended):
            clear_trouble(self.catalog, trouble)
        status: Status = "stored" if stored.episodes else "skipped"
        return job.report(status, stored.conversation.reason, episodes=stored.episodes)

    def _fail(self, job: Job, seen: Conversation, cause: str, is_final: bool) -> Report:
        """Count a failed attempt, and schedule the next if any is left. Earlier episodes stay in recall."""
        attempts = seen.attempts + 1
        status: Status = "failed" if is_final or attempts >= MAX_ATTEMPTS else "pending"
        due_at = utc_now()
        if status == "pending":
            due_at += FIRST_RETRY * 4 ** (attempts - 1) * random.uniform(0.5, 1.5)
        with self.catalog.write() as transaction:
            if not transaction.conversations.change_if_current(
                seen, status=status, reason=cause, attempts=attempts, crashes=0, due_at=due_at
            ):
                return job.report("skipped", OVERTAKEN)
            if status == "pending":
                note_retry(transaction, self.model.name, cause, due_at)
        if job.is_queued:
            log.warning("Conversation %s is %s: %s", seen.id, status, cause)
        return job.report(status, cause)

    def _note_wait(self, job: Job, seen: Conversation, cause: str, next_try_at: datetime) -> None:
        with self.catalog.write() as transaction:
            if current := transaction.conversations.lock_if_current(seen):
                # The due time never moves earlier, or a worker could take what a caller is still extracting.
                leave_pending(transaction, current, cause, max(current.due_at, next_try_at))
            job.trouble = note_retry(transaction, self.model.name, cause, next_try_at)

    def _stays_in_batches(self, job: Job) -> bool:
        """Whether to leave an enrolled conversation to the batches. If not, its enrolment is dropped.

        A worker leaves it unless its transcript has changed. A caller also takes it over when nothing has
        been paid for yet, or when it was enrolled with another recipe.
        """
        recipe = self.pipeline.configuration.recipe.id
        with self.catalog.write() as transaction:
            current = transaction.conversations.lock(job.key)
            enrolment = transaction.rows(EnrolmentRows).get(job.key)
            if current is None or enrolment is None:
                return False
            is_going_on = enrolment.content_hash == current.content_hash and not enrolment.is_capped
            if is_going_on and (job.is_queued or (enrolment.recipe == recipe and enrolment.is_paid_for)):
                leave_pending(transaction, current, IN_BATCHES, utc_now() + BATCH_WAIT, crashes=0)
                return True
            transaction.rows(EnrolmentRows).remove_if_same(enrolment)
        return False


def leave_pending(
    transaction: Transaction, current: Conversation, reason: str, due_at: datetime, **more: object
) -> None:
    """Say why a pending conversation waits, and until when. What a cost cap holds back stays held."""
    if current.status == "pending":
        due_at = NEVER if current.due_at >= NEVER else due_at
        transaction.conversations.change(current.key, reason=reason, due_at=due_at, **more)


def _cause(error: Exception) -> str:
    if isinstance(error, ExtractorError):
        return str(error)
    # The message of an unknown error may quote the transcript; its place in the code cannot.
    frames = traceback.extract_tb(error.__traceback__)
    log.error("Unexpected %s:\n%s", type(error).__name__, "".join(frames.format()))
    return f"Unexpected {type(error).__name__} in {frames[-1].name}; the log has the traceback."
