"""What memory adds to a conversation's prompts: a first block, and notes that stay where they were put."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from extractor.agents.history import History, Position
from extractor.errors import InputError
from extractor.recall.result import Recall

MAX_NOTES = 48

Source = tuple[Literal["example", "takeaway", "moment", "lesson", "preference"], str]
"""A record behind some text, by its id. The first three are the ways in which an episode is shown."""


@dataclass(frozen=True)
class Guidance:
    """What memory adds to one model call. It extends the last call's, so the prompt cache stays valid."""

    system: str = ""
    """The block for the end of the system prompt. It comes by the third user turn, and then stays."""
    notes: Mapping[int, str] = field(default_factory=dict)
    """What came later, by the index of the message that it follows."""

    def added_to(self, system_prompt: str | None) -> str:
        """Return your system prompt with the block after it."""
        return "\n\n".join(filter(None, (system_prompt, self.system)))

    def with_notes(self, messages: Iterable[Any]) -> list[Any]:
        """Return a copy of the history with the notes in it, for the model. Keep the original as your own.

        Raises:
            InputError: A note falls on a message that is no dict, (role, text) pair or LangChain message.
        """
        noted = list(messages)
        for at, note in self.notes.items():
            noted[at] = with_note(noted[at], note)
        return noted


def with_note(message: Any, note: str) -> Any:
    """A copy that ends with the note. A turn of its own would be refused where roles must alternate."""
    if isinstance(message, Mapping):
        key = "output" if "output" in message else "content"
        return {**message, key: _extended(message.get(key), note)}
    if isinstance(message, tuple | list):
        role, content = message
        return role, _extended(content, note)
    if hasattr(message, "content") and hasattr(message, "model_copy"):
        return message.model_copy(update={"content": _extended(message.content, note)})
    raise InputError(
        f"A note cannot be added to a {type(message).__name__}. Place `guidance.notes` yourself."
    )


def _extended(content: Any, note: str) -> Any:
    if content is None or isinstance(content, str):
        return f"{content}\n\n{note}" if content else note
    if not isinstance(content, list):
        return content  # A screenshot from a computer tool has no place for text.
    kinds = [str(part.get("type")) for part in content if isinstance(part, Mapping)]
    # OpenAI's Responses API calls its parts `input_text`, `input_image` and so on.
    is_responses_api = any(kind.startswith("input_") and kind != "input_audio" for kind in kinds)
    return [*content, {"type": "input_text" if is_responses_api else "text", "text": note}]


@dataclass(frozen=True)
class Passage:
    """Text in the prompt, with the version of each record behind it."""

    text: str
    versions: Mapping[Source, int | None]
    position: Position | None = None
    """The point in the history that a note follows. None for the block in the system prompt."""
    subjects: frozenset[str] = frozenset()
    """The cautions and next steps in it."""


@dataclass(frozen=True)
class PromptState:
    """All that one conversation's prompt holds from memory, in the order in which it came."""

    passages: tuple[Passage, ...] = ()
    task: tuple[frozenset[str], ...] = ()
    """What the conversation is about: the words of each episode that was recalled for its task."""
    task_passage: Passage | None = None
    has_strayed: bool = False
    """At the user's last turn, recall found another task."""
    upto: Position | None = None
    """The end of the history that was last advised on."""
    conditions: frozenset[object] = frozenset()
    """The settings and the offered tools under which it was all chosen."""

    @property
    def system(self) -> str:
        return next((passage.text for passage in self.passages if passage.position is None), "")

    @property
    def sources(self) -> set[Source]:
        return {source for passage in self.passages for source in passage.versions}

    def guidance(self, length: int) -> Guidance:
        """For a history of `length` messages."""
        notes = defaultdict(list)
        for passage in self.passages:
            if passage.position and passage.position.length <= length:
                notes[passage.position.length - 1].append(passage.text)
        return Guidance(self.system, {at: "\n".join(texts) for at, texts in notes.items()})

    def adding(self, passage: Passage) -> "PromptState":
        kept = self.passages
        if len(kept) > MAX_NOTES:
            # Old notes are dropped all at once, since each removal spoils the prompt cache from there on.
            kept = tuple(p for p in kept if p.position is None or p is self.task_passage)
        return replace(self, passages=(*kept, passage))

    def keeping(self, passages: Iterable[Passage]) -> "PromptState":
        kept = tuple(passages)
        if self.task_passage is None or self.task_passage in kept:
            return replace(self, passages=kept)
        return replace(self, passages=kept, task=(), task_passage=None, has_strayed=False)

    def within(self, history: History) -> "PromptState":
        """Without the notes whose messages have been edited away or summarised."""
        if self.upto is None or history.passes(self.upto):
            return self
        return self.keeping(p for p in self.passages if p.position is None or history.passes(p.position))


def sources_of(found: Recall) -> list[Source]:
    moments = [*found.fixes, *found.cautions, *found.next_steps]
    return [
        *(("example", hit.id) for hit in [*found.episodes, *found.warnings]),
        *(("takeaway", takeaway.episode_id) for takeaway in found.takeaways),
        *(("moment", moment.episode_id) for moment in moments),
        *(("lesson", lesson.id) for lesson in found.lessons),
        *(("preference", preference.id) for preference in found.preferences),
    ]


def shown_ids(sources: Iterable[Source]) -> list[str]:
    """Of the episodes and lessons."""
    return list(dict.fromkeys(name for kind, name in sources if kind != "preference"))


def lasting_part(found: Recall, without: Container[Source] = ()) -> Recall:
    """What holds for a whole task, less what has been shown. A takeaway does not rule out its example."""
    return replace(
        found,
        episodes=[hit for hit in found.episodes if ("example", hit.id) not in without],
        warnings=[hit for hit in found.warnings if ("example", hit.id) not in without],
        takeaways=[
            takeaway
            for takeaway in found.takeaways
            if not any((kind, takeaway.episode_id) in without for kind in ("example", "takeaway"))
        ],
        lessons=[lesson for lesson in found.lessons if ("lesson", lesson.id) not in without],
        preferences=[liked for liked in found.preferences if ("preference", liked.id) not in without],
        next_steps=[],
        fixes=[],
        cautions=[],
    )
