"""Records that are not episodes: a lesson claims something general, a preference describes one person."""

from typing import Literal

from extractor.records.base import Link, Moment, Name, Outcome, Record, Text

ALWAYS = "always"
"""The context of a preference that holds everywhere."""

ERASED = "(erased)"
"""What stands for the text of a lesson whose words came from an episode that is gone."""
WITHDRAWN_BY_PERSON = "A person withdrew it."

LessonState = Literal["hypothesis", "verified", "proposed", "superseded", "withdrawn"]


class Lesson(Record):
    """A claim that goes beyond one episode. Only a `hypothesis` or a `verified` one is recalled."""

    id: Name
    scope: Name
    applies_when: Text
    do: Text = ""
    avoid: Text = ""
    state: LessonState = "hypothesis"
    state_reason: Text | None = None
    former_state: LessonState | None = None
    """What it was before it was withdrawn or superseded, and is again if that is undone."""
    replaces: list[Name] = []
    """The serving or withdrawn lessons whose place it would take. It is `proposed` until it is verified."""
    pinned: bool = False
    """A person wants it in every block of its scope, whatever the conversation is about."""
    origin: Literal["consolidated", "task", "added"]
    source: Text | None = None
    """Where an added fact comes from."""
    user: Name | None = None
    """Set when it is in the words of one user's task; only that user is shown it."""
    supporting: list[Name] = []
    contradicting: list[Name] = []
    """Episode ids."""
    side: Literal["success", "failure"] = "success"
    """The outcome that supports it: a lesson drawn from failures is contradicted by a success."""
    cases_for: int = 0
    cases: int = 0
    """Distinct conversations, counted by code."""
    min_support: int = 0
    since: Moment | None = None
    until: Moment | None = None
    links: list[Link] = []
    recorded_at: Moment
    model: Text | None = None

    @property
    def is_current(self) -> bool:
        return self.state in ("hypothesis", "verified")

    @property
    def awaits_review(self) -> bool:
        return self.state in ("hypothesis", "proposed")

    @property
    def is_withdrawn_by_person(self) -> bool:
        return self.state_reason == WITHDRAWN_BY_PERSON

    @property
    def is_erased(self) -> bool:
        return self.applies_when == ERASED

    @property
    def basis(self) -> str:
        """The bound on the claim, in words."""
        if self.origin == "added":
            return f"source: {self.source}"
        if self.origin == "task":
            return "from one mistake"
        return (
            f"{'succeeded' if self.side == 'success' else 'failed'} in {self.cases_for} of "
            f"{self.cases} similar cases"
        )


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
    failures: list[str] = []
    calls: int = 0
