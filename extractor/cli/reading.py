"""`episodes read`, and the input options that every command which reads files shares."""

import shutil
import sys
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from extractor.text.strings import count, printable, shorten

if TYPE_CHECKING:
    from extractor.readers import ReadOptions
    from extractor.records import Transcript

Paths = Annotated[
    list[str],
    typer.Argument(
        metavar="PATH...",
        help="Files, folders, gzip or zip archives, - for standard input, "
        "or a LangGraph checkpointer (SQLite file or Postgres URL).",
        show_default=False,
    ),
]
_input_option = partial(typer.Option, rich_help_panel="Reading input")
_FORMAT = "The input's format, when detection gets it wrong."
_COLUMNS = "Which table column holds what, like conversation=Case,speaker=From,text=Body,time=Sent."
_AGENT = "A speaker who is the agent; the others are users. Repeat it, or separate names with commas."
_DATE_ORDER = "How to read 03/04/2021: dmy or mdy."

FormatOption = Annotated[str | None, _input_option("--format", help=_FORMAT)]
ColumnsOption = Annotated[list[str] | None, _input_option("--columns", help=_COLUMNS)]
AgentOption = Annotated[list[str] | None, _input_option("--agent", help=_AGENT)]
DateOrderOption = Annotated[str | None, _input_option("--date-order", help=_DATE_ORDER)]
READING = {
    "format": FormatOption,
    "columns": ColumnsOption,
    "agent": AgentOption,
    "date_order": DateOrderOption,
}


def read_options(flags: Mapping[str, Any]) -> "ReadOptions":
    """The four input flags as `ReadOptions`."""
    from extractor.readers import ReadOptions
    from extractor.readers.options import typed_agents, typed_columns

    format, columns, agent, date_order = map(flags.get, READING)
    return ReadOptions(
        format=format.lower() if format else None,
        columns=typed_columns(columns or (), "--columns"),
        agents=typed_agents(agent or ()),
        date_order=date_order.lower() if date_order else None,
    )


def read_command(
    paths: Paths,
    format: FormatOption = None,
    columns: ColumnsOption = None,
    agent: AgentOption = None,
    date_order: DateOrderOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON per conversation.")] = False,
    db: Annotated[str | None, typer.Option("--db", help="Ignored: reading needs no db.")] = None,
) -> None:
    """Show the conversations in files as they are understood. No model, no db and no redaction."""
    from extractor.readers import ReadProblem, read

    flags = {"format": format, "columns": columns, "agent": agent, "date_order": date_order}
    conversations = failures = 0
    for item in read(paths, read_options(flags)):
        if isinstance(item, ReadProblem):
            failures += not item.is_warning
            typer.echo(str(item), err=True)
            continue
        if as_json:
            sys.stdout.buffer.write(_json_line(item))
        else:
            if not conversations:
                typer.echo(_table_row("ID", "ENDED", "MESSAGES", "USER", "CALLS", "OUTCOME", "OPENING"))
            typer.echo(_summary(item))
        conversations += 1
    sys.stdout.flush()
    if not as_json:
        read_count = count(conversations, "conversation")
        typer.echo(f"{read_count}, {failures} not read" if failures else read_count, err=True)
    if failures:
        raise typer.Exit(1)


def _json_line(transcript: "Transcript") -> bytes:
    import orjson

    record = transcript.model_dump(exclude_none=True)
    record.pop("id", None)
    return orjson.dumps({"id": transcript.identity, **record}, option=orjson.OPT_UTC_Z) + b"\n"


def _summary(transcript: "Transcript") -> str:
    typed = [message.content for message in transcript.messages if message.role == "user"]
    return _table_row(
        transcript.identity,
        f"{transcript.ended_at:%Y-%m-%d %H:%M}" if transcript.ended_at else "",
        str(len(transcript.messages)),
        str(len(typed)),
        str(sum(len(message.tool_calls) for message in transcript.messages)),
        transcript.outcome or "",
        typed[0] if typed else "",
    )


def _table_row(name: str, ended: str, messages: str, user: str, calls: str, outcome: str, text: str) -> str:
    """The columns have fixed widths, so that rows can be printed as they are read."""
    start = f"{shorten(name, 20):<20}  {ended:<16}  {messages:>8}  {user:>4}  {calls:>5}  {outcome:<7}  "
    room = max(20, shutil.get_terminal_size((130, 24)).columns - len(start))
    return printable(start + shorten(text, room)).rstrip()
