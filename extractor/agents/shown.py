"""What a conversation's prompts have held so far, and whether it may still be shown."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from extractor.agents.guidance import Guidance
from extractor.agents.history import History, Place
from extractor.agents.topic import Task
from extractor.errors import NotFoundError
from extractor.manager import EpisodeManager
from extractor.recall.render import Format
from extractor.recall.result import Recall

MAX_NOTES = 48

Source = tuple[str, str]
"""The kind and id of a record."""

_EPISODE_FIELDS = {"content", "takeaway", "avoid", "outcome", "conduct", "steps", "state", "approved", "user"}


@dataclass(frozen=True)
class Passage:
    """Text in the prompt, with the version of each record behind it."""

    text: str
    versions: Mapping[Source, int]
    place: Place | None = None
    """The point in the history that a note follows. None for the block in the system prompt."""
    is_lasting: bool = True
    """False for next steps and fixes, which matter only for the call that they came with."""
    subjects: frozenset[str] = frozenset()
    """The cautions and next steps in it."""


@dataclass(frozen=True)
class Shown:
    """One conversation's passages, in the order in which they came."""

    passages: tuple[Passage, ...] = ()
    task: Task = field(default_factory=Task)
    task_passage: Passage | None = None
    upto: Place | None = None
    """The end of the history that was last advised on."""

    @property
    def system(self) -> str:
        return next((passage.text for passage in self.passages if passage.place is None), "")

    @property
    def record_ids(self) -> set[str]:
        return {record_id for p in self.passages if p.is_lasting for _, record_id in p.versions}

    @property
    def episode_ids(self) -> set[str]:
        """The examples and warnings, which the conversation's outcome will rate."""
        lasting = (source for passage in self.passages if passage.is_lasting for source in passage.versions)
        return {record_id for kind, record_id in lasting if kind == "episode"}

    def guidance(self, length: int) -> Guidance:
        notes = defaultdict(list)
        for passage in self.passages:
            if passage.place and passage.place.length <= length:
                notes[passage.place.length - 1].append(passage.text)
        return Guidance(self.system, {at: "\n".join(texts) for at, texts in notes.items()})

    def adding(self, passage: Passage) -> "Shown":
        shown = self
        if len(self.passages) > MAX_NOTES:
            # Old notes are dropped all at once, since each removal spoils the prompt cache from there on.
            shown = self.keeping(p for p in self.passages if p.place is None or p is self.task_passage)
        return replace(shown, passages=(*shown.passages, passage))

    def keeping(self, passages: Iterable[Passage]) -> "Shown":
        kept = tuple(passages)
        if self.task_passage is None or self.task_passage in kept:
            return replace(self, passages=kept)
        return replace(self, passages=kept, task=Task(), task_passage=None)

    def within(self, history: History) -> "Shown":
        """Without the notes whose messages have been edited away or summarised."""
        if self.upto is None or history.passes(self.upto):
            return self
        return self.keeping(p for p in self.passages if p.place is None or history.passes(p.place))

    def still_true(self, versions: "Versions") -> "Shown":
        """Without what has been forgotten, retired or corrected since, even if that spoils the cache."""
        kept = [p for p in self.passages if all(versions.of(source) == v for source, v in p.versions.items())]
        shown = self.keeping(kept)
        return Shown() if self.system and not shown.system else shown


class Versions:
    """Gives each record a number that changes when the record does. Each record is looked up once."""

    def __init__(self, memory: EpisodeManager, scope: str, user: str | None) -> None:
        self._memory = memory
        self._scope = scope
        self._user = user
        self._known: dict[Source, int] = {}

    def behind(self, found: Recall) -> dict[Source, int]:
        return {source: self.of(source) for source in [("setting", "approved_only"), *sources_of(found)]}

    def of(self, source: Source) -> int:
        if source not in self._known:
            try:
                self._known[source] = hash(self._state(*source))
            except NotFoundError:
                self._known[source] = 0
        return self._known[source]

    def _state(self, kind: str, record_id: str) -> object:
        if kind == "episode":
            return self._memory.get(record_id).model_dump_json(include=_EPISODE_FIELDS)
        if kind == "lesson":
            return self._memory.lessons.get(record_id).state
        if kind == "preference":
            current = self._memory.preferences.list(self._user or "", scope=self._scope)
            return any(preference.id == record_id for preference in current)
        return self._memory.approved_only


def sources_of(found: Recall) -> list[Source]:
    moments = [*found.fixes, *found.cautions, *found.next_steps]
    return [
        *(("episode", hit.id) for hit in [*found.episodes, *found.warnings]),
        *(("episode", moment.episode_id) for moment in moments),
        *(("lesson", lesson.id) for lesson in found.lessons),
        *(("preference", preference.id) for preference in found.preferences),
    ]


def lasting_part(found: Recall, without: Container[str] = ()) -> Recall:
    """The episodes, lessons and preferences, less those with these ids."""
    return replace(
        found,
        episodes=[hit for hit in found.episodes if hit.id not in without],
        warnings=[hit for hit in found.warnings if hit.id not in without],
        lessons=[lesson for lesson in found.lessons if lesson.id not in without],
        preferences=[preference for preference in found.preferences if preference.id not in without],
        next_steps=[],
        fixes=[],
        cautions=[],
    )


def momentary_part(found: Recall) -> Recall:
    """The fixes, cautions and next steps, which matter only for one call."""
    return replace(found, episodes=[], warnings=[], lessons=[], preferences=[])


def fitted_part(found: Recall, max_tokens: int, format: Format) -> Recall:
    """The episodes, lessons and preferences that a block of `max_tokens` has room for."""
    left_out = found.left_out(max_tokens=max_tokens, format=format)
    return lasting_part(found, without={getattr(record, "id", "") for record in left_out})
