"""Many episodes at once: search, filters and paging, and retiring all that have a phrase."""

import functools
from collections.abc import Mapping
from datetime import UTC, date, datetime, time

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from extractor.errors import InputError
from extractor.records import EpisodeState, Filters, Outcome
from extractor.records.base import Name, Text, digest, storable, validated
from extractor.records.filters import Cursor
from extractor.web.pages.frame import Fields, Frame, Framed, go, local
from extractor.web.rendering import link

PAGE_SIZE = 40
MOST_COUNTED = 1000

_CHANGED = "What matches has changed since the preview, so nothing was retired. Read it again."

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
    typed = _typed(frame.request.query_params)
    total = frame.caller.memory.count(scope=frame.scope)
    kept = {name: text for name, text in typed.items() if name != "cursor"}
    show = functools.partial(frame.show, "episodes.html", typed=typed, kept=kept, total=total)
    try:
        chosen = validated(FilterForm, **typed)
        filters = chosen.filters(frame.scope)
        cursor = Cursor.parse(chosen.cursor) if chosen.cursor else None
        with frame.caller.read() as db:
            page = db.browsing.page(filters, chosen.search, cursor, PAGE_SIZE)
            if not kept or (cursor is None and page.older is None):
                matches = len(page.episodes)
            else:
                matches = db.browsing.count_matches(filters, chosen.search, MOST_COUNTED + 1)
    except InputError as error:
        return show(422, page=None, problem=str(error))
    return show(
        page=page,
        matches=f"More than {MOST_COUNTED:,}" if matches > MOST_COUNTED else f"{matches:,}",
        has_reversed_days=chosen.has_reversed_days,
    )


@router.get("/retire")
def preview_retirement(frame: Framed) -> Response:
    """`search` is one phrase here, and the list's other filters narrow it."""
    return _retire(frame, frame.request.query_params, is_confirmed=False)


@router.post("/retire")
def retire_matching(frame: Framed, fields: Fields) -> Response:
    return _retire(frame, fields, is_confirmed=True)


@router.post("/retirements/{id}/restore")
def restore_together(frame: Framed, id: Name, fields: Fields) -> Response:
    frame.caller.retirement(id)
    frame.caller.memory.restore(id)
    return go(local(fields.get("then"), link("episodes", scope=frame.scope)), "returned")


def _retire(frame: Frame, fields: Mapping[str, str], *, is_confirmed: bool) -> Response:
    typed = _typed(fields)
    reason = fields.get("reason", "")
    address = link("retire", scope=frame.scope, **typed)
    show = functools.partial(
        frame.show, "retire.html", address=address, typed=typed, reason=reason, size=PAGE_SIZE
    )
    if "search" not in typed:
        return show()
    try:
        chosen = validated(FilterForm, **typed)
        phrase = chosen.search.strip('"“”')
        retire = functools.partial(
            frame.caller.memory.components.corrections.retire,
            phrase,
            chosen.filters(frame.scope),
            reason or None,
        )
        found = retire(dry_run=True)
        seen = digest([episode.id for episode in found], [lesson.id for lesson in found.lessons])
        if not is_confirmed:
            return show(found=found, seen=seen)
        if fields.get("seen") != seen:
            return show(409, found=found, seen=seen, problem=_CHANGED)
        return go(link("episodes", scope=frame.scope, state="retired"), "retired", retire(dry_run=False).id)
    except InputError as error:
        return show(422, problem=str(error))


def _typed(fields: Mapping[str, str]) -> dict[str, str]:
    """A pasted id often brings a space along."""
    given = {name: storable(fields.get(name, "")).strip() for name in FilterForm.model_fields}
    return {name: text for name, text in given.items() if text}
