"""Who is asking, and what they may reach. Every route gets its scope and its records from here."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, HTTPException, Request

from extractor.errors import NotFoundError
from extractor.manager import EpisodeManager
from extractor.records import DEFAULT_SCOPE, StoredEpisode
from extractor.records.knowledge import Lesson, Retired
from extractor.storage.catalog import Transaction
from extractor.storage.learning import ContradictionRows, FiledContradiction

Scoped = TypeVar("Scoped", StoredEpisode, Lesson, FiledContradiction)


@dataclass(frozen=True)
class Caller:
    """The memory, as far as one request's token opens it."""

    memory: EpisodeManager
    limit: str | None
    """The one scope that the token opens, or None if it opens all."""
    can_write: bool = True
    viewer: str = ""
    """Differs between tokens and tells nothing of them, so that a tab notices another person's sign-in."""

    def read(self) -> AbstractContextManager[Transaction]:
        return self.memory.components.catalog.read()

    def scope(self, asked: str | None) -> str:
        if self.limit is not None and asked not in (None, self.limit):
            raise HTTPException(403, f"scope: this token is limited to the scope {self.limit}.")
        return asked or self.limit or DEFAULT_SCOPE

    def episode(self, episode_id: str) -> StoredEpisode:
        return self._own("episode", self.memory.get, episode_id)

    def lesson(self, lesson_id: str) -> Lesson:
        return self._own("lesson", self.memory.lessons.get, lesson_id)

    def retirement(self, name: str) -> Retired:
        """What it still holds."""
        found = self.memory.components.corrections.retirement(name)
        scopes = {episode.scope for episode in found} | {lesson.scope for lesson in found.lessons}
        if self.limit is not None and scopes - {self.limit}:
            raise NotFoundError(f"There is no retirement {name}.")
        return found

    def contradiction(self, name: str) -> FiledContradiction:
        with self.read() as db:
            return self._own("contradiction", db.rows(ContradictionRows).get, name)

    def _own(self, kind: str, get: Callable[[str], Scoped], name: str) -> Scoped:
        """Another scope's record looks exactly like one that does not exist."""
        missing = NotFoundError(f"There is no {kind} {name}.")
        try:
            found = get(name)
        except NotFoundError:
            raise missing from None
        if self.limit not in (None, found.scope):
            raise missing
        return found


async def _admitted(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Admitted = Annotated[Caller, Depends(_admitted)]
