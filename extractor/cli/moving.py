"""`export`, `import` and `reindex`."""

from typing import TYPE_CHECKING, Annotated

import typer

from extractor.cli.invocation import EMBEDDING, SCOPE, Invocation, command
from extractor.cli.output import Progress, notice, print_json, say
from extractor.text.strings import count

if TYPE_CHECKING:
    from extractor.records.report import Imported


@command(SCOPE)
def export(
    call: Invocation,
    path: Annotated[str, typer.Argument(help="A .jsonl or .jsonl.gz file, or - for stdout.")] = "-",
) -> None:
    """Write the whole memory as JSON Lines, or one scope of it."""
    records = call.memory().export_to(path, scope=call.flags.get("scope"))
    if call.as_json and path != "-":
        print_json({"records": records})
    else:
        notice(f"Exported {count(records, 'record')}.")


@command(EMBEDDING)
def import_(
    call: Invocation, path: Annotated[str, typer.Argument(help="An export, or - for stdin.")]
) -> None:
    """Add an export to this db, with no model call. It also moves a folder to Postgres."""
    memory = call.memory(create=True)
    with Progress("Importing") as progress:
        done = memory.components.importer.import_file(path, progress.advance)
    print_imported(call, done, "record")


@command()
def reindex(
    call: Invocation, embeddings: Annotated[str, typer.Argument(help="The new embedding model's name.")]
) -> None:
    """Change the embedding model. Recall keeps working until the switch."""
    memory = call.memory()
    with Progress("Embedding") as progress:
        episodes = memory.components.index.reindex(embeddings, progress.update)
    if call.as_json:
        print_json({"episodes": episodes})
    else:
        say(f"Indexed {count(episodes, 'episode')} with {embeddings}.")


def print_imported(call: Invocation, done: "Imported", noun: str) -> None:
    for problem in done.problems:
        notice(problem)
    if call.as_json:
        print_json(done)
    else:
        say(
            f"Added {count(done.added, noun)}; {done.skipped:,} were there already or "
            f"forgotten, {len(done.problems):,} unreadable."
        )
    if done.problems:
        raise typer.Exit(1)
