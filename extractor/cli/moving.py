"""`export`, `import`, `adopt`, `add-episode`, `republish` and `reindex`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from extractor.cli import filters
from extractor.cli.invocation import EMBEDDING, RECIPE, REDACTION, SCOPE, Invocation, command
from extractor.cli.output import Progress, notice, print_json, say
from extractor.cli.views import print_episode
from extractor.errors import InputError, SetupError, needs_extra
from extractor.settings import imported
from extractor.text.strings import count, first_line

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

    from extractor.records import Outcome
    from extractor.records.report import Imported

_SCHEMA = {"schema": RECIPE["schema"]}


@command(SCOPE)
def export(
    call: Invocation,
    path: Annotated[str, typer.Argument(help="A .jsonl or .jsonl.gz file, or - for stdout.")] = "-",
) -> None:
    """Write the whole memory as JSON Lines, or one scope of it."""
    from extractor.transfer.exports import export_file

    problems: list[str] = []
    catalog = call.memory(must_exist=True).components.catalog  # An empty export could replace a backup.
    records = export_file(catalog, path, call.flags.get("scope"), problems.append)
    for problem in problems:
        notice(problem)
    if call.as_json and path != "-":
        print_json({"records": records, "problems": problems})
    else:
        notice(f"Exported {count(records, 'record')}.")
    if problems:
        raise typer.Exit(1)


@command(EMBEDDING)
def import_(
    call: Invocation, path: Annotated[str, typer.Argument(help="An export, or - for stdin.")]
) -> None:
    """Add an export to this db, with no model call. It also moves a folder to Postgres."""
    memory = call.memory(create=True)
    with Progress("Importing") as progress:
        done = memory.components.importer.import_file(path, progress.advance)
    _print_imported(call, done, "record")


@command()
def reindex(
    call: Invocation,
    embeddings: Annotated[str | None, typer.Argument(help="A new embedding model's name.")] = None,
) -> None:
    """Embed every episode again, or change the embedding model. Recall keeps working until the switch."""
    memory = call.memory()
    with Progress("Embedding") as progress:
        episodes = memory.components.index.reindex(embeddings, progress.update)
    if call.as_json:
        print_json({"episodes": episodes})
    else:
        say(f"Indexed {count(episodes, 'episode')} with {embeddings or 'the same model'}.")


@command(SCOPE, _SCHEMA, EMBEDDING, REDACTION)
def adopt(
    call: Invocation,
    store: Annotated[
        str, typer.Argument(help="A SqliteStore's file, a postgresql:// URL, or package.module:name.")
    ],
    namespace: Annotated[
        str, typer.Argument(help="Labels with / between them. {user} and {scope} name one, and * is any.")
    ],
    outcome: Annotated[str, typer.Option(help=f"What to assume: {filters.OUTCOMES_HELP}")] = "unknown",
) -> None:
    """Take over the episodes in a LangGraph store, such as the LangMem recipe's, with no model call."""
    with _opened(store) as source:
        done = call.memory(create=True).adopt(
            source, tuple(namespace.strip("/").split("/")), scope=call.scope, outcome=cast("Outcome", outcome)
        )
    if not (done.added or done.skipped or done.problems):
        notice(f"The store has no items under {namespace}.")
    _print_imported(call, done, "episode")


@command(SCOPE, _SCHEMA, EMBEDDING, REDACTION)
def add_episode(
    call: Invocation,
    fields: Annotated[
        list[str], typer.Option("--set", help="field=text, once for each field of the schema.")
    ],
    outcome: Annotated[str, typer.Option(help=filters.OUTCOMES_HELP)] = "success",
    takeaway: Annotated[str | None, typer.Option(help="The step or rule that decided the case.")] = None,
    avoid: Annotated[str | None, typer.Option(help="What went wrong and what to do instead.")] = None,
    tags: Annotated[list[str] | None, typer.Option("--tag", help="Give it this tag.")] = None,
    user: Annotated[str | None, typer.Option(help="Whose case it was.")] = None,
) -> None:
    """Add an episode that you have written yourself."""
    episode = call.memory(create=True).add_episode(
        {name: filters.as_value(text) for name, text in filters.pairs(fields, "--set").items()},
        outcome=cast("Outcome", outcome),
        takeaway=takeaway,
        avoid=avoid,
        tags=tags or (),
        scope=call.scope,
        user=user,
    )
    print_json(episode) if call.as_json else print_episode(episode)


@command()
def republish(call: Invocation) -> None:
    """Put everything that is active into the LangGraph store again, after it has lost its items."""
    records = call.memory().republish()
    print_json({"records": records}) if call.as_json else say(f"Published {count(records, 'record')}.")


def _print_imported(call: Invocation, done: "Imported", noun: str) -> None:
    for problem in done.problems:
        notice(problem)
    if call.as_json:
        print_json(done)
    else:
        say(
            f"Added {count(done.added, noun)}; {done.skipped:,} were there already or "
            f"forgotten, with {count(len(done.problems), 'problem')}."
        )
    if done.problems:
        raise typer.Exit(1)


@contextmanager
def _opened(source: str) -> Iterator["BaseStore"]:
    from langgraph.store.base import BaseStore

    if "://" in source:
        with needs_extra("postgres", "A Postgres store"):
            import psycopg
            from langgraph.store.postgres import PostgresStore

        try:
            with PostgresStore.from_conn_string(source) as in_postgres:
                yield in_postgres
        except psycopg.ProgrammingError:
            # The cause is left out, since it may quote the password.
            raise InputError("The store's URL cannot be parsed.") from None
        except psycopg.OperationalError as error:
            raise SetupError(f"Cannot connect to the store: {first_line(error)}") from error
    elif Path(source).is_file():
        from langgraph.store.sqlite import SqliteStore

        with SqliteStore.from_conn_string(source) as in_file:
            in_file.is_setup = True  # This keeps the store from creating tables in the user's file.
            yield in_file
    elif ":" not in source:
        raise InputError(
            f"There is no file {source}. Give a SqliteStore's file, a URL, or package.module:name."
        )
    elif isinstance(found := imported(source, "the store"), BaseStore):
        yield found
    else:
        raise InputError(f"{source} is a {type(found).__name__}, not a LangGraph store.")
