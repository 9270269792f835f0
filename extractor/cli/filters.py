"""Options that choose episodes, and the times and periods that people type."""

import json
import re
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from extractor.errors import InputError
from extractor.settings import period

if TYPE_CHECKING:
    from extractor.arguments import Where

OUTCOMES_HELP = "success, partial, failure or unknown."

_PANEL = "Filters"

Since = Annotated[
    str | None, typer.Option(help="From this time on: yesterday, 7d or 2026-03-01.", rich_help_panel=_PANEL)
]
User = Annotated[str | None, typer.Option(help="Only this user's.", rich_help_panel=_PANEL)]
Until = Annotated[str | None, typer.Option(help="Before this time.", rich_help_panel=_PANEL)]
Outcomes = Annotated[list[str] | None, typer.Option("--outcome", help=OUTCOMES_HELP, rich_help_panel=_PANEL)]
Tags = Annotated[list[str] | None, typer.Option("--tag", help="Must have this tag.", rich_help_panel=_PANEL)]
Metadata = Annotated[
    list[str] | None, typer.Option("--metadata", help="Must have this key=value.", rich_help_panel=_PANEL)
]
AllScopes = Annotated[
    bool, typer.Option("--all-scopes", help="Every scope, not just one.", rich_help_panel=_PANEL)
]


def moment(text: str | None) -> datetime | None:
    """Read a time such as `yesterday`, `7d` or `2026-03-01T09:00`. Days begin at local midnight."""
    if text is None:
        return None
    now = datetime.now().astimezone()
    word = text.strip().lower()
    if word == "now":
        return now
    days = {"yesterday": -1, "today": 0, "tomorrow": 1}
    if word in days:
        return datetime.combine(now.date() + timedelta(days[word]), datetime.min.time()).astimezone()
    try:
        if re.fullmatch(r"[\d.]+ ?[smhdw]", word):
            return now - (period(word) or timedelta())
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise InputError(
            f"{text!r} is not a time. Write yesterday, today, 7d, 12h or 2026-03-01T09:00."
        ) from None


def pairs(entries: list[str] | None, flag: str) -> dict[str, str]:
    if any("=" not in entry for entry in entries or ()):
        raise InputError(f"{flag} takes key=value.")
    return {key: value for key, _, value in (entry.partition("=") for entry in entries or ())}


def as_value(text: str) -> Any:
    """`3` and `true` are a number and a boolean; `"3"` is text."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def where(
    since: str | None,
    until: str | None,
    outcomes: list[str] | None,
    tags: list[str] | None,
    metadata: list[str] | None,
) -> "Where":
    start = moment(since)
    end = moment(until)
    if start and start == end:
        # "From yesterday until yesterday" means that day, which may have 23 hours or 25.
        end = (start.replace(tzinfo=None) + timedelta(days=1)).astimezone()
    values = {key: as_value(value) for key, value in pairs(metadata, "--metadata").items()}
    return cast(
        "Where", {"since": start, "until": end, "outcome": outcomes, "tags": tags, "metadata": values}
    )
