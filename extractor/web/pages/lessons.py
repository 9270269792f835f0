"""Lessons, their evidence, and what a person can decide about them."""

from collections.abc import Callable, Mapping
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from extractor.errors import InputError
from extractor.records.base import Name
from extractor.records.knowledge import Lesson
from extractor.web.pages.forms import Fields, go, local
from extractor.web.pages.frame import Frame, Framed
from extractor.web.rendering import link

LESSONS_PER_PAGE = 50

Tab = Literal["current", "proposed", "withdrawn", "superseded"]

router = APIRouter(prefix="/lessons")


@router.get("")
def lessons(frame: Framed, state: Tab = "current", at: Annotated[int, Query(ge=0)] = 0) -> Response:
    tabs: dict[str, list[Lesson]] = {"current": [], "proposed": [], "withdrawn": [], "superseded": []}
    for found in frame.caller.memory.lessons.list(scope=frame.scope, include_past=True):
        tabs["current" if found.is_current else found.state].append(found)
    return frame.show("lessons.html", scope=frame.scope, tabs=tabs, state=state, at=at, size=LESSONS_PER_PAGE)


@router.get("/{id}")
def lesson(frame: Framed, id: Name, back: str = "") -> Response:
    return _show(frame, frame.caller.lesson(id), back)


@router.post("/{id}/verify")
def verify(frame: Framed, id: Name, fields: Fields) -> Response:
    return _decide(frame, id, fields, frame.caller.memory.lessons.verify, "verified")


@router.post("/{id}/unverify")
def unverify(frame: Framed, id: Name, fields: Fields) -> Response:
    return _decide(frame, id, fields, frame.caller.memory.lessons.unverify, "unverified")


@router.post("/{id}/withdraw")
def withdraw(frame: Framed, id: Name, fields: Fields) -> Response:
    return _decide(frame, id, fields, frame.caller.memory.lessons.withdraw, "withdrawn")


@router.post("/{id}/restore")
def restore(frame: Framed, id: Name, fields: Fields) -> Response:
    return _decide(frame, id, fields, frame.caller.memory.lessons.restore, "restored")


def _decide(
    frame: Frame, lesson_id: str, fields: Mapping[str, str], decide: Callable[[str], Lesson], done: str
) -> Response:
    found = frame.caller.lesson(lesson_id)
    back = local(fields.get("back"), "")
    try:
        decide(found.id)
    except InputError as error:
        problem = f"It changed after you opened it, so nothing was done. {error}"
        return _show(frame, frame.caller.lesson(lesson_id), back, 409, problem)
    return go(local(fields.get("then"), link("lessons", found.id, back=back)), done, found.id)


def _show(frame: Frame, found: Lesson, back: str, status: int = 200, problem: str | None = None) -> Response:
    browse = frame.caller.browse
    back = local(back, "")
    supporting, contradicting = (
        [episode for episode in browse.episodes(ids) if episode.scope == found.scope]
        for ids in (found.supporting, found.contradicting)
    )
    (shared,) = frame.caller.memory.components.sharer.show(None, lessons=[found]).lessons
    return frame.show(
        "lesson.html",
        status,
        scope=found.scope,
        address=link("lessons", found.id, back=back),
        problem=problem,
        lesson=found,
        replaced=browse.replaced_by(found),
        shared=shared,
        supporting=supporting,
        contradicting=contradicting,
        back=back,
    )
