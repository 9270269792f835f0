"""The list of episodes: search, filters and paging."""

from datetime import UTC, date, datetime, time
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from extractor.errors import InputError
from extractor.records import EpisodeState, Filters, Outcome
from extractor.records.base import Name, Text, storable, validated
from extractor.records.paging import Cursor
from extractor.web.pages.frame import Framed

PAGE_SIZE = 40
MOST_COUNTED = 1000

router = APIRouter()


class FilterForm(BaseModel):
    """The list's form, as it comes in the query string."""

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

    @property
    def has_reversed_days(self) -> bool:
        return bool(self.first_day and self.last_day and self.first_day > self.last_day)

    def filters(self, scope: str) -> Filters:
        days = (self.first_day, self.last_day)
        first, last = days[::-1] if self.has_reversed_days else days
        return Filters(
            scope=scope,
            outcomes=(self.outcome,) if self.outcome else (),
            states=(self.state,) if self.state else (),
            tags=(self.tag,) if self.tag else (),
            since=datetime.combine(first, time.min, UTC) if first else None,
            until=datetime.combine(last, time.max, UTC) if last else None,
            **self.model_dump(include={"approved", "user", "conversation_id"}),
        )


@router.get("/episodes")
def episodes(frame: Framed) -> Response:
    """A filter that cannot be used is reported beside the form, which keeps what was typed."""
    query = frame.request.query_params
    typed = {name: storable(query[name]) for name in FilterForm.model_fields if query.get(name)}
    values: dict[str, Any] = {
        "scope": frame.scope,
        "typed": typed,
        "kept": {name: text for name, text in typed.items() if name != "cursor"},
        "total": frame.caller.memory.count(scope=frame.scope),
    }
    try:
        chosen = validated(FilterForm, **typed)
        filters = chosen.filters(frame.scope)
        cursor = Cursor.parse(chosen.cursor) if chosen.cursor else None
        page = frame.caller.browse.page(filters, chosen.search, cursor, PAGE_SIZE)
    except InputError as error:
        return frame.show("episodes.html", 422, page=None, problem=str(error), **values)
    if cursor is None and page.older is None:
        matches = len(page.episodes)
    elif chosen.search:
        matches = frame.caller.browse.count_matches(filters, chosen.search, MOST_COUNTED + 1)
    else:
        matches = frame.caller.browse.count(filters)
    return frame.show(
        "episodes.html",
        page=page,
        matches=f"More than {MOST_COUNTED:,}" if chosen.search and matches > MOST_COUNTED else f"{matches:,}",
        has_reversed_days=chosen.has_reversed_days,
        **values,
    )
