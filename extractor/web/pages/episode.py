"""One episode beside its transcript, and what a person can do to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, cast

from fastapi import APIRouter, Query, Response

from extractor.errors import InputError, NotFoundError
from extractor.learning.edits import new_placeholders
from extractor.manager import EpisodeManager
from extractor.pipeline.commit.eraser import selection
from extractor.recall.result import Recall
from extractor.records import Message, Outcome, StoredEpisode, Transcript
from extractor.records.base import Name, Text
from extractor.records.episode import Hit
from extractor.records.knowledge import TaskEntry, TaskLog
from extractor.storage.arms import ArmRows
from extractor.web.pages.editing import Draft, draft_of, update_arguments
from extractor.web.pages.frame import Fields, Frame, Framed, fingerprint, go, local
from extractor.web.rendering import link

WINDOW = 200
LEAD_IN = 3


@dataclass(frozen=True)
class Excerpt:
    """A window of a transcript's messages or of a task's entries, by their numbers, out of `total`."""

    is_task: bool
    lines: dict[int, Message | TaskEntry]
    quotes: dict[int, str]
    """How each message that the episode cites begins."""
    total: int
    earlier: int | None
    later: int | None
    """Where the windows before and after this one start."""


def excerpt(source: Transcript | TaskLog, episode: StoredEpisode, start: int | None) -> Excerpt:
    every: Sequence[Message | TaskEntry] = source.entries if isinstance(source, TaskLog) else source.messages
    wanted = start or (1 if episode.last_message <= WINDOW else episode.first_message - LEAD_IN)
    first = 1 if len(every) <= WINDOW else max(1, min(wanted, len(every)))
    lines = dict(enumerate(every[first - 1 :][:WINDOW], first))
    # The transcript may have been replaced since, and then a number points at other words.
    quotes = {
        quote.message: quote.text
        for quote in episode.evidence
        if isinstance(item := lines.get(quote.message), Message)
        and item.content.strip().startswith(quote.text)
    }
    earlier = max(1, first - WINDOW) if first > 1 else None
    later = first + WINDOW if first + WINDOW <= len(every) else None
    return Excerpt(isinstance(source, TaskLog), lines, quotes, len(every), earlier, later)


USES_SHOWN = 20
ROOMY_BUDGET = 100_000

_CHANGED = "This episode changed after you opened it, so it was not approved. Read it again first."
_RETIRED = "This episode was retired after you opened it, so it was not approved. Restore it first."
_CONFLICT = (
    "Somebody else changed the same text while you edited it, so nothing was saved. "
    "Both texts are shown. Saving again stores what the boxes hold."
)

router = APIRouter(prefix="/episodes/{id}")


@router.get("")
def episode(
    frame: Framed,
    id: Name,
    start: Annotated[int | None, Query(ge=1)] = None,
    edit: bool = False,
    back: Text = "",
) -> Response:
    """`back` is the list or the queue that it was opened from, with its filters and place."""
    found = frame.caller.episode(id)
    draft = draft_of(found, {}) if edit and frame.caller.can_write else None
    return _show(frame, found, back, start=start, draft=draft)


@router.post("/approve")
def approve(frame: Framed, id: Name, fields: Fields) -> Response:
    found = frame.caller.episode(id)
    if found.state == "retired":
        return _show(frame, found, fields.get("back"), 409, problem=_RETIRED)
    if fields.get("seen") != fingerprint(found):
        return _show(frame, found, fields.get("back"), 409, problem=_CHANGED)
    return _done(frame.caller.memory.update(found.id, approved=True, based_on=found), fields, "approved")


@router.post("/unapprove")
def unapprove(frame: Framed, id: Name, fields: Fields) -> Response:
    found = frame.caller.episode(id)
    return _done(frame.caller.memory.update(found.id, approved=False), fields, "unapproved")


@router.post("/retire")
def retire(frame: Framed, id: Name, fields: Fields) -> Response:
    found = frame.caller.episode(id)
    return _done(frame.caller.memory.update(found.id, state="retired"), fields, "retired")


@router.post("/restore")
def restore(frame: Framed, id: Name, fields: Fields) -> Response:
    found = frame.caller.episode(id)
    return _done(frame.caller.memory.components.corrections.restore_episode(found.id), fields, "restored")


@router.post("/outcome")
def correct_outcome(frame: Framed, id: Name, fields: Fields) -> Response:
    found = frame.caller.episode(id)
    try:
        found = frame.caller.memory.update(found.id, outcome=cast("Outcome", fields.get("outcome", "")))
    except InputError as error:
        return _show(frame, found, fields.get("back"), 422, problem=str(error))
    return _done(found, fields, "corrected")


@router.post("/edit")
def edit(frame: Framed, id: Name, fields: Fields) -> Response:
    found = frame.caller.episode(id)
    draft = draft_of(found, fields)
    if draft.conflicts:
        return _show(frame, found, fields.get("back"), 409, draft=draft, problem=_CONFLICT)
    try:
        saved = frame.caller.memory.update(found.id, **update_arguments(found, draft.changed), based_on=found)
    except InputError as error:
        return _show(frame, found, fields.get("back"), 422, draft=draft, problem=str(error))
    return _done(saved, fields, "edited", masked=len(new_placeholders(found, saved)))


@router.post("/forget")
def forget(frame: Framed, id: Name, fields: Fields) -> Response:
    try:
        found = frame.caller.episode(id)
    except NotFoundError:
        # Only the page's own form has `then`. It was sent twice, and the first has erased the episode.
        if "then" not in fields:
            raise
        return go(local(fields["then"], link("episodes")), "gone")
    frame.caller.memory.forget(conversation_id=found.conversation_id, scope=found.scope)
    return go(local(fields.get("then"), link("episodes", scope=found.scope)), "forgotten")


def _show(
    frame: Frame,
    found: StoredEpisode,
    back: str | None,
    status: int = 200,
    *,
    start: int | None = None,
    draft: Draft | None = None,
    problem: str | None = None,
) -> Response:
    memory = frame.caller.memory
    conversation = memory.conversation(found.conversation_id, scope=found.scope)
    source = (
        None if found.id in conversation.sealed else memory.transcript(conversation.id, scope=found.scope)
    )
    with frame.caller.read() as db:
        related: dict[str, Any] = {
            "lessons": db.lessons.citing([found.id]),
            "siblings": [
                other for other in db.episodes.of_conversation(conversation.key) if other.id != found.id
            ],
            "uses": db.uses.latest(found.id, USES_SHOWN),
            "shown": db.browsing.shown_in(conversation.key),
            "shown_lessons": db.browsing.lessons_shown_in(conversation.key),
            "arm": db.rows(ArmRows).get(conversation.key),
        }
    can_forget = frame.caller.can_write and not draft
    chosen = selection(found.conversation_id, scope=found.scope)
    back = local(back, "")
    return frame.show(
        "episode.html",
        status,
        scope=found.scope,
        address=link("episodes", found.id, start=start, edit=draft and "true", back=back),
        problem=problem,
        episode=found,
        seen=fingerprint(found),
        conversation=conversation,
        excerpt=excerpt(source, found, start) if source else None,
        **related,
        to_forget=memory.components.eraser.preview(chosen) if can_forget else None,
        uses_shown=USES_SHOWN,
        sharing=memory.sharing,
        shared_block=_block_for_others(memory, found),
        draft=draft,
        back=back,
    )


def _block_for_others(memory: EpisodeManager, found: StoredEpisode) -> str:
    """The episode as other users see it, or nothing. It has every step, since a prompt may show any."""
    (copy,) = memory.components.sharer.show(None, [Hit(**vars(found))]).episodes
    if copy is None:
        return ""
    recalled = Recall(episodes=[copy]) if copy.purpose == "example" else Recall(warnings=[copy])
    return recalled.as_prompt(max_tokens=ROOMY_BUDGET, max_steps=len(copy.steps) or 1)


def _done(found: StoredEpisode, fields: Mapping[str, str], done: str, masked: int = 0) -> Response:
    """A form says where to go `then`. Otherwise the episode's page is shown, with its way `back`."""
    own_page = link("episodes", found.id, back=local(fields.get("back"), ""))
    return go(local(fields.get("then"), own_page), done, found.id, masked)
