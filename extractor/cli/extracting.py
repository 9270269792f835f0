"""`extract`, `reprocess` and `collect`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, cast

import typer

from extractor.cli import filters, reading
from extractor.cli.invocation import RECIPE, REDACTION, SCOPE, Invocation, command
from extractor.cli.output import Progress, notice, print_json, print_table, say
from extractor.errors import InputError
from extractor.records import StoredEpisode, Transcript
from extractor.records.conversation import SameId
from extractor.records.report import MemoryStatus, Preview, Summary
from extractor.text.strings import count, dollars

if TYPE_CHECKING:
    from extractor.readers import ReadOptions, ReadProblem

TO_GO_PAST_CAP = "Run `extract` again, or hand them to the workers with `episodes retry --capped`."

MaxCost = Annotated[float | None, typer.Option(min=0, help="Stop before spending more dollars than this.")]
Batch = Annotated[bool, typer.Option("--batch", help="Use Groq's Batch API: half the price, up to a day.")]
NoWait = Annotated[
    bool, typer.Option("--no-wait", help="Do not wait for batches; `collect` or a worker finishes them.")
]
Restore = Annotated[
    bool, typer.Option("--restore-forgotten", help="Take back conversations that were forgotten.")
]
SameIdOption = Annotated[
    SameId, typer.Option(help="If an unrelated conversation has the id. An edited or grown one replaces.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Estimate tokens and cost; call nothing.")]


@command(reading.READING, SCOPE, RECIPE, REDACTION)
def extract(
    call: Invocation,
    paths: reading.Paths,
    dry_run: DryRun = False,
    max_cost: MaxCost = None,
    batch: Batch = False,
    no_wait: NoWait = False,
    restore: Restore = False,
    same_id: SameIdOption = "refuse",
) -> None:
    """Extract episodes from chat logs now. Run it again to resume; what is done costs nothing."""
    progress = Progress("Estimating" if dry_run else "Extracting")
    items = read_with_progress(paths, reading.read_options(call.flags), progress)
    if not (dry_run or batch):
        call.fall_back_to_local()
    memory = call.memory(create=not dry_run)
    with _running(call, progress):
        summary = memory.extract_many(
            items,
            scope=call.scope,
            restore_forgotten=restore,
            same_id=same_id,
            max_cost=max_cost,
            dry_run=dry_run,
            batch=batch,
            wait=not no_wait,
            on_report=progress.on_report,
        )
    if dry_run:
        way = " in a batch" if batch else ""
        notice(f"An estimate for {memory.components.model.name}{way}: nothing was sent or stored.")
    if summary.calls and not summary.cost and memory.components.model.is_unpriced:
        notice("No price is known for this model, so the cost shows as 0.")
    if summary.pending and not dry_run:
        tell_what_is_left(memory.status())
    finish(call, summary, pending_is_fine=dry_run or no_wait)


@command(filters.FILTERS, SCOPE, RECIPE)
def reprocess(
    call: Invocation,
    force: Annotated[bool, typer.Option("--force", help="Also those that this recipe wrote.")] = False,
    preview: Annotated[
        int | None, typer.Option(min=1, help="Show old beside new for this many; write nothing.")
    ] = None,
    max_cost: MaxCost = None,
    batch: Batch = False,
    no_wait: NoWait = False,
    all_scopes: filters.AllScopes = False,
) -> None:
    """Extract stored transcripts again after a change of model, prompt or schema."""
    from extractor.arguments import Listing, to_filters

    if preview and (batch or max_cost is not None):
        raise InputError("--preview calls the model directly, so leave out --batch and --max-cost.")
    memory = call.memory()
    scope = {"scope": None if all_scopes else call.scope}
    where = cast("Listing", {**filters.where(call.flags), **scope})
    chosen = to_filters(where, Listing)
    if not (total := memory.components.jobs.count_stale(chosen, force)):
        hint = "" if force else " --force takes current ones too."
        notice(f"Nothing to reprocess in this selection.{hint}")
    everywhere = memory.components.jobs.count_stale(chosen.model_copy(update={"scope": None}), force)
    if elsewhere := everywhere - total:
        notice(f"Other scopes hold {elsewhere:,} more: use --scope or --all-scopes.")
    if preview:
        for pair in memory.preview(preview, force=force, **where):
            print_json(pair) if call.as_json else _print_preview(pair)
        return
    progress = Progress("Reprocessing", total)
    with _running(call, progress):
        summary = memory.reprocess(
            force=force,
            max_cost=max_cost,
            batch=batch,
            wait=not no_wait,
            on_report=progress.on_report,
            **where,
        )
    tell_what_is_left(memory.status())
    finish(call, summary, pending_is_fine=no_wait)


@command(RECIPE)
def collect(
    call: Invocation,
    no_wait: NoWait = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel them. What is answered is kept, and the rest is pending.")
    ] = False,
) -> None:
    """Finish the batches that `extract --batch` or `reprocess --batch` left with the provider."""
    memory = call.memory()
    progress = Progress("Collecting")
    with _running(call, progress):
        summary = memory.collect(wait=not no_wait, cancel=cancel, on_report=progress.on_report)
    if not summary.stopped and (others := memory.status().in_batches - summary.pending) > 0:
        notice(
            f"{count(others, 'conversation')} went out with another model, schema or instructions. "
            "Collect with those settings, or give them up with --cancel."
        )
    tell_what_is_left(memory.status())
    finish(call, summary, pending_is_fine=no_wait or cancel)


def read_with_progress(
    paths: list[str], options: "ReadOptions", progress: Progress
) -> "Iterator[Transcript | ReadProblem]":
    """Read the files, and keep `progress.total` at an estimate from the share of bytes read so far."""
    from extractor.readers import read

    fraction = 0.0

    def note(consumed: float) -> None:
        nonlocal fraction
        fraction = consumed

    def counted(items: "Iterator[Transcript | ReadProblem]") -> "Iterator[Transcript | ReadProblem]":
        number = 0
        for number, item in enumerate(items, 1):
            progress.total = round(number / fraction) if 0 < fraction < 1 else None
            yield item
        progress.total = number

    return counted(read(paths, options, note))


def finish(call: Invocation, summary: Summary, *, pending_is_fine: bool = False) -> None:
    """Print a run's summary, and exit with 1 if any of its work is left undone."""
    _print_summary(call, summary)
    if summary.stopped:
        notice(f"Stopped: {summary.stopped}")
    if summary.failed or summary.stopped or (summary.pending and not pending_is_fine):
        raise typer.Exit(1)


@contextmanager
def _running(call: Invocation, progress: Progress) -> Iterator[None]:
    """Show the progress, and print what was done even if the run is cut short."""
    from extractor.jobs.service import RunStoppedError

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress:
            yield
    except RunStoppedError as error:
        _print_summary(call, error.summary)
        raise
    except KeyboardInterrupt:
        stopped = Summary(stopped="Interrupted. Nothing done is lost; run the same command again to go on.")
        finish(call, stopped + (progress.summary or Summary()))


def tell_what_is_left(found: MemoryStatus) -> None:
    if left := found.in_batches:
        notice(f"In batches: {count(left, 'conversation')}. `episodes collect` or a worker finishes them.")
    if found.capped:
        notice(f"Left by a cost cap: {count(found.capped, 'conversation')}. {TO_GO_PAST_CAP}")


def _print_summary(call: Invocation, summary: Summary) -> None:
    if call.as_json:
        print_json(summary)
        return
    statuses = ("stored", "unchanged", "skipped", "failed", "pending")
    parts = [f"{getattr(summary, status):,} {status}" for status in statuses if getattr(summary, status)]
    say(count(summary.conversations, "conversation") + (f": {', '.join(parts)}." if parts else "."))
    if summary.episodes:
        flagged = f", {summary.flagged} flagged (see `episodes review`)" if summary.flagged else ""
        say(f"{count(summary.episodes, 'episode')} written{flagged}.")
    if summary.calls:
        tokens = f"{summary.input_tokens:,} tokens in, {summary.output_tokens:,} out"
        say(f"{count(summary.calls, 'call')}: {tokens}, {dollars(summary.cost)}.")


def _print_preview(pair: Preview) -> None:
    def column(episodes: list[StoredEpisode]) -> str:
        fields = [{"outcome": episode.outcome, **episode.content} for episode in episodes]
        texts = ["\n".join(f"{name}: {value}" for name, value in each.items()) for each in fields]
        return "\n\n".join(texts) or "(none)"

    row = [pair.conversation_id, column(pair.old), column(pair.new)]
    print_table(["CONVERSATION", "OLD", "NEW"], [row], wrap_from=1)
    say()
