"""The data types. Nothing here does I/O."""

from extractor.records.base import DEFAULT_SCOPE, Outcome, Record, utc_now
from extractor.records.episode import Episode, EpisodeState, OutcomeSource, Quote, Step, StoredEpisode
from extractor.records.filters import Filters
from extractor.records.report import Report, Status, Usage
from extractor.records.transcript import Message, Role, ToolCall, Transcript

__all__ = [
    "DEFAULT_SCOPE",
    "Episode",
    "EpisodeState",
    "Filters",
    "Message",
    "Outcome",
    "OutcomeSource",
    "Quote",
    "Record",
    "Report",
    "Role",
    "Status",
    "Step",
    "StoredEpisode",
    "ToolCall",
    "Transcript",
    "Usage",
    "utc_now",
]
