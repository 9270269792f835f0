"""`episodes recall`."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from extractor.cli import filters
from extractor.cli.invocation import EMBEDDING, SCOPE, Invocation, command
from extractor.cli.output import notice, print_json, print_table, say
from extractor.errors import InputError
from extractor.text.strings import printable, shorten

if TYPE_CHECKING:
    from extractor.recall.result import Recall


@command(filters.FILTERS, SCOPE, EMBEDDING)
def recall(
    call: Invocation,
    text: Annotated[
        str | None,
        typer.Argument(help="The situation or an error; - reads standard input.", show_default=False),
    ] = None,
    conversations: Annotated[
        str | None, typer.Option(help="Recall for each conversation in this file.")
    ] = None,
    recent: Annotated[
        bool, typer.Option("--recent", help="The most recent episodes, with no query.")
    ] = False,
    k: Annotated[int, typer.Option("-k", help="How many examples.")] = 2,
    user: Annotated[str | None, typer.Option(help="Who the prompt is for.")] = None,
    any_outcome: Annotated[
        bool, typer.Option("--any-outcome", help="Rank failures together with the rest.")
    ] = False,
    proven_only: Annotated[
        bool, typer.Option("--proven-only", help="Leave out unconfirmed examples.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why the nearest other episodes were left out.")
    ] = False,
    from_user: Annotated[
        str | None, typer.Option(help="Only this user's episodes.", rich_help_panel="Filters")
    ] = None,
) -> None:
    """Find past episodes like a situation, and print the block for the prompt."""
    if (text is not None) + (conversations is not None) + recent != 1:
        raise InputError("Give one of: a text, --conversations FILE, or --recent.")
    if text == "-":
        text = sys.stdin.buffer.read().decode(errors="replace")
        if not text.strip():
            raise InputError("Standard input is empty. Pipe the situation or the error into it.")
    where = filters.where(call.flags)
    memory = call.memory()
    ask = functools.partial(
        memory.recall,
        k=k,
        any_outcome=any_outcome,
        proven_only=proven_only,
        from_user=from_user,
        explain=explain,
        **where,
    )

    def tell(found: "Recall", name: str | None = None) -> None:
        """A conversation has a `name`, and is shown only what holds for its next turn."""
        if call.as_json:
            print_json(({"id": name} if name else {}) | found.as_dict())
            return
        if name:
            say(f"\n{name}")
        hits = [*found.episodes, *found.warnings]
        _print_recall(found, found.as_note() if name else found.as_prompt(), explain)
        if found.sharing != "whole" and any(memory.get(hit.id).user != hit.user for hit in hits):
            notice("Other users' details are left out; --user says who the prompt is for.")

    if conversations is None:
        tell(ask(text, scope=call.scope, user=user))
        return
    from extractor.readers import ReadProblem, read
    from extractor.readers.accounting import NO_AGENT_TURN

    has_failed = False
    for item in read([conversations]):
        if isinstance(item, ReadProblem):
            has_failed = has_failed or not item.is_warning
            if NO_AGENT_TURN not in item.cause:  # Here, that is a conversation that has just begun.
                notice(str(item))
            continue
        whose: dict[str, Any] = {"scope": item.scope or call.scope, "user": item.user or user}
        tell(ask(item.messages, conversation_id=item.identity, record=False, **whose), item.identity)
    if has_failed:
        raise typer.Exit(1)


def _print_recall(found: "Recall", block: str, is_explained: bool) -> None:
    hits = [*found.episodes, *found.warnings]
    _print_rows(
        ("ID", "SCORE", "OUTCOME", "SITUATION", "WHY"),
        [(hit.id, _figure(hit.score), hit.outcome, shorten(hit.situation, 160), hit.why) for hit in hits],
    )
    if block:
        say(f"\n{block}" if hits else block)
    elif not found:
        hint = "" if is_explained else " --explain says what came nearest."
        notice(f"Nothing similar is remembered.{hint}")
    if found.misses:
        say("\nLeft out:" if found else "Left out:")
        _print_rows(
            ("ID", "SCORE", "REASON", "WHY"),
            [(m.episode_id, _figure(m.score), m.reason.replace("_", "-"), m.detail) for m in found.misses],
        )


def _print_rows(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows and sys.stdout.isatty():
        print_table(headings, rows, wrap_from=3)
    elif rows:
        # A pipe is better served by a line for each row, which also spares importing rich.
        print("\n".join("\t".join(map(printable, row)) for row in (headings, *rows)))


def _figure(score: float | None) -> str:
    return "" if score is None else f"{score:.2f}"
