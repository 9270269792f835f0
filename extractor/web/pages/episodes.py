"""The list of episodes: search, filters and paging."""

from datetime import UTC, date, datetime, time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field, model_validator

from extractor.records import EpisodeState, Filters, Outcome
from extractor.records.base import Name, Text
from extractor.records.paging import Cursor
from extractor.web.pages.frame import Framed

PAGE_SIZE = 40

router = APIRouter()


class Chosen(BaseModel):
    search: Text = Field("", max_length=500)
    outcome: Outcome | None = None
    state: EpisodeState | None = None
    approved: bool | None = None
    user: Name | None = None
    conversation_id: Name | None = None
    tag: Text | None = None
    first_day: date | None = None
    last_day: date | None = None
    cursor: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value != ""}

    def filters(self, scope: str) -> Filters:
        return Filters(
            scope=scope,
            outcomes=(self.outcome,) if self.outcome else (),
            states=(self.state,) if self.state else (),
            tags=(self.tag,) if self.tag else (),
            since=datetime.combine(self.first_day, time.min, UTC) if self.first_day else None,
            until=datetime.combine(self.last_day, time.max, UTC) if self.last_day else None,
            **self.model_dump(include={"approved", "user", "conversation_id"}),
        )


@router.get("/episodes")
def episodes(frame: Framed, chosen: Annotated[Chosen, Query()]) -> Response:
    cursor = Cursor.parse(chosen.cursor) if chosen.cursor else None
    return frame.show(
        "episodes.html",
        scope=frame.scope,
        page=frame.caller.browse.page(chosen.filters(frame.scope), chosen.search, cursor, PAGE_SIZE),
        total=frame.caller.memory.count(scope=frame.scope),
        chosen=chosen,
        kept=chosen.model_dump(exclude={"cursor"}, exclude_defaults=True),
    )
