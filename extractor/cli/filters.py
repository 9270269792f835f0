"""Options that choose episodes, and the times and periods that people type."""

import json
import re
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from extractor.cli.invocation import option
from extractor.errors import InputError
from extractor.settings import period

if TYPE_CHECKING:
    from extractor.arguments import Where

OUTCOMES_HELP = "success, partial, failure or unknown."

_PANEL = "Filters"

PERIOD = {
    "since": option(str, "--since", "From this time on: yesterday, 7d or 2026-03-01.", _PANEL),
    "until": option(str, "--until", "Before this time.", _PANEL),
}
FILTERS = PERIOD | {
    "outcome": option(list[str], "--outcome", OUTCOMES_HELP, _PANEL),
    "tags": option(list[str], "--tag", "Must have this tag.", _PANEL),
    "metadata": option(list[str], "--metadata", "Must have this key=value.", _PANEL),
}
"""A group of options for `command`, which `where` reads."""

User = Annotated[str | None, typer.Option(help="Only this user's.", rich_help_panel=_PANEL)]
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


def where(flags: dict[str, Any]) -> "Where":
    start, end = moment(flags.get("since")), moment(flags.get("until"))
    if start and start == end:
        # "From yesterday until yesterday" means that day, which may have 23 hours or 25.
        end = (start.replace(tzinfo=None) + timedelta(days=1)).astimezone()
    values = {key: as_value(value) for key, value in pairs(flags.get("metadata"), "--metadata").items()}
    labels = {name: flags.get(name) for name in ("outcome", "tags")}
    return cast("Where", {"since": start, "until": end, "metadata": values, **labels})
