"""`submit`, `worker`, `retry`, `budget` and `status`."""

import signal
from typing import Annotated

import typer

from extractor.cli import extracting, reading
from extractor.cli.invocation import RECIPE, REDACTION, RETENTION, SCOPE, Invocation, command
from extractor.cli.looking import MEANINGS
from extractor.cli.output import Progress, notice, print_json, print_table, say
from extractor.errors import InputError
from extractor.records import Report, Transcript
from extractor.records.report import MemoryStatus, Summary
from extractor.settings import period
from extractor.text.strings import count, dollars


@command(reading.READING, SCOPE, REDACTION)
def submit(
    call: Invocation,
    paths: reading.Paths,
    after: Annotated[
        str | None, typer.Option(help="Wait until it has been quiet this long, such as 10m.")
    ] = None,
    restore: extracting.Restore = False,
    same_id: extracting.SameIdOption = "refuse",
) -> None:
    """Store conversations durably for a worker. No model is loaded."""
    from extractor.arguments import to_transcripts
    from extractor.pipeline.accept.acceptor import transcript_report

    wait = period(after)
    summary = Summary()
    progress = Progress("Submitting")
    items = extracting.read_with_progress(paths, reading.read_options(call.flags), progress)
    memory = call.memory(create=True)

    def submit_one(transcript: Transcript) -> Report:
        try:
            return memory.submit(transcript, after=wait, restore_forgotten=restore, same_id=same_id)
        except InputError as error:
            return transcript_report(transcript, "failed", str(error))

    with progress:
        for item in to_transcripts(items, call.scope):
            report = item if isinstance(item, Report) else submit_one(item)
            summary = summary.including(report)
            progress.on_report(report, summary)
    if summary.pending and not memory.components.jobs.workers():
        notice("No worker is running. Start one with `episodes worker`.")
    extracting.finish(call, summary, pending_is_fine=True)


@command(RECIPE, RETENTION)
def worker(
    call: Invocation,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Exit when nothing is due.")] = False,
    drain: Annotated[
        bool, typer.Option("--drain", help="Exit when nothing is pending, without waiting for quiet.")
    ] = False,
    consolidate: Annotated[
        bool, typer.Option("--consolidate", help="Also write lessons, every ten minutes.")
    ] = False,
) -> None:
    """Extract what is submitted. SIGTERM or Ctrl-C finishes or returns the jobs in hand."""
    memory = call.memory(create=True)
    running = memory.worker(consolidate=consolidate, **call.retention)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if until_idle or drain:
        memory.components.model.check()
        try:
            summary = memory.drain(due_only=not drain)
        except KeyboardInterrupt:
            summary = Summary(stopped="Interrupted. What was not done is still pending.")
        else:
            for chore in running.chores:
                chore()
        found = memory.status()
        waiting = found.pending - found.capped
        extracting.tell_what_is_left(found)
        if waiting > found.in_batches and not (drain or summary.stopped):
            notice("What is pending waits for its conversation to go quiet; --drain extracts it now.")
        extracting.finish(call, summary + Summary(conversations=waiting, pending=waiting))
        return
    with running:
        try:
            notice(f"Working on {memory.components.catalog.location} with {memory.components.model.name}.")
            running.join()
        except KeyboardInterrupt:
            notice("Stopping.")
    if call.as_json:
        print_json(running.summary)
    else:
        say(f"Finished {count(running.summary.conversations, 'conversation')}.")


@command(SCOPE)
def retry(
    call: Invocation,
    capped: Annotated[
        bool, typer.Option("--capped", help="Also hand to the workers what a --max-cost left pending.")
    ] = False,
) -> None:
    """Try failed and delayed conversations now, in every scope unless one is set."""
    requeued = call.memory().retry(scope=call.settings.scope, capped=capped)
    if call.as_json:
        print_json({"requeued": requeued})
    else:
        hint = " A worker will take them." if requeued else ""
        say(f"Queued {count(requeued, 'conversation')} again.{hint}")


@command()
def budget(
    call: Invocation,
    amount: Annotated[
        str | None, typer.Argument(metavar="[DOLLARS|none]", help="The new budget; `none` removes it.")
    ] = None,
) -> None:
    """Show or set the most that all processes of this db may spend on models in a day (UTC)."""
    if amount is not None:
        try:
            new = None if amount.lower() == "none" else float(amount.removeprefix("$"))
        except ValueError:
            raise InputError(f"Give dollars, such as 2.50, or `none`, and not {amount}.") from None
        call.memory(create=True).daily_budget = new
    found = call.memory().status()
    if call.as_json:
        print_json({"daily_budget": found.daily_budget, "spent_today": found.spent_today})
    else:
        say(f"Daily budget: {_spending(found)}.")


@command(SCOPE)
def status(call: Invocation) -> None:
    """Show the counts, the queue, failures, tokens and cost, of every scope unless one is set."""
    found = call.memory().status(scope=call.settings.scope)
    if found.pending > found.in_batches + found.capped and not found.workers:
        notice("No worker is alive, so pending conversations wait. Start one with `episodes worker`.")
    if call.as_json:
        print_json(found)
        return
    trouble = found.trouble
    running = " (an extract or reprocess is running)" if found.extracting else ""
    rows = {
        "Conversations": (
            f"{found.stored:,} stored, {found.skipped:,} skipped, {found.failed:,} failed, "
            f"{found.pending:,} pending"
        ),
        "Episodes": f"{found.episodes:,} ({found.flagged:,} flagged, {found.retired:,} retired)",
        "Oldest pending": found.oldest_pending and f"submitted {found.oldest_pending:%Y-%m-%d %H:%M:%S} UTC",
        "Workers": f"{found.workers or 'none alive'}{running}",
        "Held up": trouble and trouble.cause,
        "Next try": trouble and trouble.next_try_at and f"{trouble.next_try_at:%F %T} UTC",
        "Left by a cap": found.capped
        and f"{count(found.capped, 'conversation')}. {extracting.TO_GO_PAST_CAP}",
        "In batches": found.in_batches
        and f"{count(found.in_batches, 'conversation')} (see `episodes collect`)",
        "Unpublished": found.unpublished
        and f"{count(found.unpublished, 'change')} not yet in the LangGraph store",
        "Improvable": found.improvable
        and f"{count(found.improvable, 'conversation')} from an older prompt (see `episodes reprocess`)",
        "Model's outcomes": found.outcomes_compared
        and f"{found.outcomes_agreed:,} of {found.outcomes_compared:,} agreed with those supplied later",
        "Sharing": f"{found.sharing}. {MEANINGS[found.sharing]}",
        "Model use": (
            f"{count(found.calls, 'call')}, {found.input_tokens:,} tokens in, {found.output_tokens:,} "
            f"out, {dollars(found.cost)}"
        ),
        "Daily budget": found.daily_budget is not None and _spending(found),
    }
    print_table(["", ""], [row for row in rows.items() if row[1]])
    if found.batches:
        say("\nWith the provider:")
        batches = [
            (b.provider_id or "(being sent)", b.model, f"{b.sent_at:%F %R}", f"{b.answered} of {b.requests}")
            for b in found.batches
        ]
        print_table(["BATCH", "MODEL", "SENT (UTC)", "ANSWERED"], batches)
    if found.delayed:
        say("\nDelayed (`episodes retry` tries them now):")
        delayed = [(c.scope, c.id, f"{c.due_at:%m-%d %H:%M:%S}", c.reason) for c in found.delayed]
        print_table(["SCOPE", "CONVERSATION", "NEXT TRY (UTC)", "CAUSE"], delayed)
    if found.failures:
        say("\nFailed (`episodes retry` queues them again):")
        print_table(["SCOPE", "CONVERSATION", "CAUSE"], [(c.scope, c.id, c.reason) for c in found.failures])


def _spending(found: MemoryStatus) -> str:
    limit = "none" if found.daily_budget is None else dollars(found.daily_budget)
    return f"{limit}, with {dollars(found.spent_today)} spent or set aside since midnight UTC"
