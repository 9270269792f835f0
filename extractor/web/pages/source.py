"""The part of a transcript or task log that stands beside an episode, with its evidence marked."""

from dataclasses import dataclass

from extractor.records import Message, StoredEpisode, Transcript
from extractor.records.knowledge import TaskEntry, TaskLog

WINDOW = 200
LEAD_IN = 3


@dataclass(frozen=True)
class Line:
    """One message, or one entry of a task's log."""

    number: int
    item: Message | TaskEntry
    is_inside: bool
    """Whether it is part of this episode, and not just of its conversation."""
    quote: str = ""
    """How the message begins, if the episode cites it."""


@dataclass(frozen=True)
class Excerpt:
    """A window of lines, out of `total`."""

    is_task: bool
    lines: list[Line]
    total: int
    earlier: int | None
    later: int | None
    """Where the windows before and after this one start."""


def excerpt(source: Transcript | TaskLog, episode: StoredEpisode, start: int | None) -> Excerpt:
    items = source.entries if isinstance(source, TaskLog) else source.messages
    wanted = start or (1 if episode.last_message <= WINDOW else episode.first_message - LEAD_IN)
    first = 1 if len(items) <= WINDOW else max(1, min(wanted, len(items)))
    quotes = {quote.message: quote.text for quote in episode.evidence}
    lines = []
    for number in range(first, min(first + WINDOW, len(items) + 1)):
        item = items[number - 1]
        quote = quotes.get(number, "")
        # The transcript may have been replaced since, and then the number points at other words.
        is_quoted = isinstance(item, Message) and item.content.strip().startswith(quote)
        is_inside = episode.first_message <= number <= episode.last_message
        lines.append(Line(number, item, is_inside, quote if is_quoted else ""))
    return Excerpt(
        isinstance(source, TaskLog),
        lines,
        len(items),
        max(1, first - WINDOW) if first > 1 else None,
        first + WINDOW if first + WINDOW <= len(items) else None,
    )
