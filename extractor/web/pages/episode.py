"""One episode beside its transcript, and what a person can do to it."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, cast

from fastapi import APIRouter, Query, Response

from extractor.errors import InputError
from extractor.records import Outcome, StoredEpisode
from extractor.records.base import Name, Text, digest
from extractor.web.pages.frame import Fields, Frame, Framed, go, local, with_plain_newlines
from extractor.web.pages.source import excerpt
from extractor.web.rendering import as_text, link

USES_SHOWN = 20
_CHANGED = "This episode changed after you opened it, so nothing was done. Read it again first."

router = APIRouter(prefix="/episodes/{id}")


def fingerprint(episode: StoredEpisode) -> str:
    """Sent with a form, so that nobody approves or overwrites text that they have not seen."""
    return digest(episode.content, episode.avoid, episode.outcome, episode.tags)


@router.get("")
def episode(
    frame: Framed,
    id: Name,
    start: Annotated[int | None, Query(ge=1)] = None,
    edit: bool = False,
    back: Text = "",
) -> Response:
    found = frame.caller.episode(id)
    return _show(frame, found, start=start, draft=_draft(found) if edit else None, back=back)


@router.post("/approve")
def approve(frame: Framed, id: Name, fields: Fields) -> Response:
    found = frame.caller.episode(id)
    if fields.get("seen") != fingerprint(found):
        return _show(frame, found, 409, problem=_CHANGED)
    frame.caller.memory.update(found.id, approved=True)
    return _back(found, fields, "approved")


@router.post("/retire")
def retire(frame: Framed, id: Name, fields: Fields) -> Response:
    return _back(frame.caller.memory.update(frame.caller.episode(id).id, state="retired"), fields, "retired")


@router.post("/restore")
def restore(frame: Framed, id: Name, fields: Fields) -> Response:
    return _back(frame.caller.memory.update(frame.caller.episode(id).id, state="active"), fields, "restored")


@router.post("/outcome")
def correct_outcome(frame: Framed, id: Name, fields: Fields) -> Response:
    outcome = cast("Outcome", fields.get("outcome", ""))
    return _back(
        frame.caller.memory.update(frame.caller.episode(id).id, outcome=outcome), fields, "corrected"
    )


@router.post("/edit")
def edit(frame: Framed, id: Name, fields: Fields) -> Response:
    found = frame.caller.episode(id)
    before = _draft(found)
    draft = {name: fields.get(name, text) for name, text in before.items()}
    if fields.get("seen") != fingerprint(found):
        problem = "This episode changed while you edited it. Saving again replaces that with your text."
        return _show(frame, found, 409, draft=draft, problem=problem, back=fields.get("back"))
    changed = {name: text for name, text in draft.items() if text != before[name]}
    tags = [tag.strip() for tag in changed["tags"].split(",") if tag.strip()] if "tags" in changed else None
    try:
        frame.caller.memory.update(found.id, _content(found, changed), avoid=changed.get("avoid"), tags=tags)
    except InputError as error:
        return _show(frame, found, 422, draft=draft, problem=str(error), back=fields.get("back"))
    return _back(found, fields, "edited")


@router.post("/forget")
def forget(frame: Framed, id: Name) -> Response:
    found = frame.caller.episode(id)
    frame.caller.memory.forget(conversation_id=found.conversation_id, scope=found.scope)
    return go(link("episodes", scope=found.scope), "forgotten")


def _show(
    frame: Frame,
    found: StoredEpisode,
    status: int = 200,
    *,
    start: int | None = None,
    draft: Mapping[str, str] | None = None,
    problem: str | None = None,
    back: str | None = None,
) -> Response:
    memory = frame.caller.memory
    browse = memory.admin.browse
    conversation = memory.conversation(found.conversation_id, scope=found.scope)
    source = None if found.id in conversation.sealed else browse.source_of(conversation)
    lessons = browse.lessons_citing(found.id)
    family = browse.episodes_of(conversation)
    return frame.show(
        "episode.html",
        status,
        scope=found.scope,
        episode=found,
        seen=fingerprint(found),
        conversation=conversation,
        excerpt=excerpt(source, found, start) if source else None,
        lessons=lessons,
        siblings=[other for other in family if other.id != found.id],
        uses=browse.uses_of(found.id, USES_SHOWN),
        uses_shown=USES_SHOWN,
        approved_only=memory.approved_only,
        draft=draft,
        problem=problem,
        back=local(back, link("episodes", found.id)),
    )


def _back(found: StoredEpisode, fields: Mapping[str, str], done: str) -> Response:
    return go(local(fields.get("back"), link("episodes", found.id)), done)


def _draft(found: StoredEpisode) -> dict[str, str]:
    """The edit form's fields. A value that is not text is edited as JSON."""
    draft = {f"content.{name}": as_text(value) for name, value in found.content.items() if name != "avoid"}
    if found.avoid or found.outcome in ("failure", "partial"):
        draft["avoid"] = found.avoid or ""
    draft["tags"] = ", ".join(found.tags)
    return {name: with_plain_newlines(text) for name, text in draft.items()}


def _content(found: StoredEpisode, changed: Mapping[str, str]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for name, old in found.content.items():
        text = changed.get("avoid" if name == "avoid" else f"content.{name}")
        if text is None:
            continue
        try:
            content[name] = text if isinstance(old, str) or name == "avoid" else json.loads(text)
        except (ValueError, RecursionError):
            raise InputError(
                f'The field {name} must be JSON, such as "text", 3, ["a", "b"] or null.'
            ) from None
    return content
