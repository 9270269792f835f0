"""Episodic memory for LLM agents: finished conversations in, few-shot examples out."""

import importlib
from typing import TYPE_CHECKING

from extractor.errors import (
    ConflictError,
    ExtractorError,
    InputError,
    ModelError,
    NotFoundError,
    PausedError,
    SetupError,
    StorageError,
    TooLargeError,
)

if TYPE_CHECKING:
    from extractor.agents.guidance import Guidance
    from extractor.agents.integrations import EpisodeExampleSelector, create_search_tool
    from extractor.agents.middleware import EpisodeMiddleware
    from extractor.agents.tracker import ConversationTracker
    from extractor.manager import EpisodeManager
    from extractor.recall.result import Recall
    from extractor.records import Episode, Message, Report, StoredEpisode, ToolCall, Transcript
    from extractor.records.knowledge import Lesson, Preference
    from extractor.records.report import Summary

__all__ = [
    "ConflictError",
    "ConversationTracker",
    "Episode",
    "EpisodeExampleSelector",
    "EpisodeManager",
    "EpisodeMiddleware",
    "ExtractorError",
    "Guidance",
    "InputError",
    "Lesson",
    "Message",
    "ModelError",
    "NotFoundError",
    "PausedError",
    "Preference",
    "Recall",
    "Report",
    "SetupError",
    "StorageError",
    "StoredEpisode",
    "Summary",
    "TooLargeError",
    "ToolCall",
    "Transcript",
    "create_search_tool",
]

# Loaded when first named, so that `episodes --help` does not wait for LangChain.
_HOMES = {
    "ConversationTracker": "agents.tracker",
    "EpisodeExampleSelector": "agents.integrations",
    "EpisodeManager": "manager",
    "EpisodeMiddleware": "agents.middleware",
    "Guidance": "agents.guidance",
    "Lesson": "records.knowledge",
    "Preference": "records.knowledge",
    "Recall": "recall.result",
    "Summary": "records.report",
    "create_search_tool": "agents.integrations",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'extractor' has no attribute {name!r}")
        return getattr(importlib.import_module(f"extractor.{_HOMES.get(name, 'records')}"), name)
