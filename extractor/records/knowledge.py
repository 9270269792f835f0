"""Records that are not episodes: a lesson claims something general, a preference describes one person."""

from collections.abc import Iterable
from typing import Literal

from extractor.records.base import Link, Moment, Name, Outcome, Record, Text
from extractor.records.episode import StoredEpisode

ALWAYS = "always"
"""The context of a preference that holds everywhere."""

LessonState = Literal["hypothesis", "verified", "proposed", "superseded", "withdrawn"]


def is_lesson_id(name: str) -> bool:
    return name.startswith("l-")


class Lesson(Record):
    """A claim that goes beyond one episode. Only a `hypothesis` or a `verified` one is recalled."""

    id: Name
    scope: Name
    applies_when: Text
    do: Text = ""
    avoid: Text = ""
    state: LessonState = "hypothesis"
    hold: Literal["person", "support"] | None = None
    """What keeps it out of recall: a person's decision, or too little support, which may come back."""
    state_reason: Text | None = None
    """Why it is withdrawn, in words for people."""
    former_state: LessonState | None = None
    """What it was before it was withdrawn or superseded, and is again if that is undone."""
    retirement: Name | None = None
    """The id of the `retire` call that withdrew it."""
    is_erased: bool = False
    """Its words came from an episode that is gone, so they are gone too."""
    replaces: list[Name] = []
    """The lessons whose place it takes. One that a model wrote is `proposed` until it is verified."""
    rejected_before: list[Name] = []
    """The lessons like it that a person has withdrawn or replaced. They are why it is only `proposed`."""
    pinned: bool = False
    """It is in every block of its scope, whatever the conversation is about."""
    origin: Literal["consolidated", "task", "added"]
    source: Text | None = None
    """Where an added fact comes from."""
    user: Name | None = None
    """Set when it is in the words of one user's task. Others get it as the db's way of sharing allows."""
    supporting: list[Name] = []
    contradicting: list[Name] = []
    """Episode ids."""
    side: Literal["success", "failure"] = "success"
    """Whether cases that were handled well support it, or mistakes. The other kind contradicts it."""
    cases_for: int = 0
    cases: int = 0
    """Counted by code: one for each user, or for each conversation that has none."""
    refusals: int = 0
    """How many of `cases_for` were right refusals."""
    min_support: int = 0
    since: Moment | None = None
    until: Moment | None = None
    links: list[Link] = []
    recorded_at: Moment
    model: Text | None = None

    @property
    def text(self) -> str:
        return "\n".join([self.applies_when, self.do, self.avoid])

    @property
    def is_current(self) -> bool:
        return self.state in ("hypothesis", "verified")

    @property
    def awaits_review(self) -> bool:
        return self.state in ("hypothesis", "proposed")

    @property
    def is_withdrawn_by_person(self) -> bool:
        return self.state == "withdrawn" and self.hold == "person"

    @property
    def basis(self) -> str:
        """The bound on the claim, in words."""
        if self.origin == "added":
            return f"source: {self.source}"
        if self.origin == "task":
            return "from one mistake"
        verb = "succeeded" if self.side == "success" else "failed"
        if self.refusals:
            verb = "rightly refused" if self.refusals == self.cases_for else "succeeded or rightly refused"
        return f"{verb} in {self.cases_for} of {self.cases} similar cases"


class Contradiction(Record):
    """Similar cases that followed one rule, and later ones that followed another. Both newest first."""

    id: Name
    scope: Name
    older: list[StoredEpisode]
    newer: list[StoredEpisode]


class Retired(list[StoredEpisode]):
    """The episodes that one `retire` took out of recall, or would. It also names the lessons that went."""

    def __init__(
        self,
        id: str | None,
        episodes: Iterable[StoredEpisode] = (),
        lessons: Iterable[Lesson] = (),
        unsupported: Iterable[Lesson] = (),
    ) -> None:
        super().__init__(episodes)
        self.id = id
        """What `restore` takes to undo it. None for a preview, or if nothing was found."""
        self.lessons = list(lessons)
        """The lessons that are withdrawn with the episodes."""
        self.unsupported = list(unsupported)
        """Other lessons, which leave recall for as long as they lack these episodes' support."""


class Preference(Record):
    """How one user likes one thing, in one context."""

    id: Name
    scope: Name
    user: Name
    subject: Text
    context: Text
    """Where it holds. It says nothing about any other situation."""
    value: Text
    basis: Literal["stated", "inferred"] = "stated"
    conversation_id: Name | None = None
    message: int | None = None
    quote: Text | None = None
    state: Literal["current", "superseded"] = "current"
    links: list[Link] = []
    stated_at: Moment
    recorded_at: Moment

    @property
    def is_current(self) -> bool:
        return self.state == "current"


class TaskEntry(Record):
    """One durable call on a task. `id` is `<task id>#plan`, `#<step number>` or `#result`."""

    id: Name
    task: Name
    """The task's id; a subtask's is `<parent>/<step number>`."""
    kind: Literal["plan", "step", "mistake", "checkpoint", "result"]
    text: Text
    result: Text | None = None
    routine: bool = False
    outcome: Outcome | None = None
    links: list[Link] = []
    at: Moment


class TaskLog(Record):
    """A task with its subtasks, in the order recorded."""

    id: Name
    scope: Name
    entries: list[TaskEntry]

    @property
    def is_finished(self) -> bool:
        return [entry for entry in self.entries if entry.task == self.id][-1].kind == "result"


class Consolidation(Record):
    """What a run of `consolidate` found, wrote and failed to write."""

    groups: int = 0
    written: list[Lesson] = []
    unchanged: int = 0
    contradictions: int = 0
    """How many were newly found, or found to be larger. `lessons.contradictions()` has them."""
    failures: list[str] = []
    calls: int = 0
