"""The review queue, and the setting that limits recall to what is approved."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from extractor.records import Filters, StoredEpisode
from extractor.records.knowledge import Lesson
from extractor.web.pages.forms import Fields, go
from extractor.web.pages.frame import Framed
from extractor.web.pages.notices import fingerprint
from extractor.web.rendering import link

QUEUE_SIZE = 25
"""How many cards of each kind are shown: flagged episodes, lessons and unapproved episodes."""

router = APIRouter()


@router.get("/review")
def review(frame: Framed, at: Annotated[int, Query(ge=0)] = 0, card: str = "", of: str = "") -> Response:
    """Focus the card whose id is `card` or, once that has left the queue, the one at position `at`."""
    browse = frame.caller.browse
    scope = frame.scope
    approved_only = frame.caller.memory.approved_only
    flagged = Filters(scope=scope, states=("flagged",))
    cards: list[StoredEpisode | Lesson] = [
        *browse.page(flagged, "", None, QUEUE_SIZE).episodes,
        *browse.lessons_to_review(scope)[:QUEUE_SIZE],
    ]
    if approved_only:
        blocked = Filters(scope=scope, states=("active",), approved=False)
        cards += browse.page(blocked, "", None, QUEUE_SIZE).episodes
    places = {found.id: place for place, found in enumerate(cards)}
    return frame.show(
        "review.html",
        scope=scope,
        cards=cards,
        seen={found.id: fingerprint(found) for found in cards if isinstance(found, StoredEpisode)},
        replaced={found.id: browse.replaced_by(found) for found in cards if isinstance(found, Lesson)},
        # After an undo, the card that came back is the one that the notice is `of`.
        at=places.get(of, places.get(card, min(at, len(cards) - 1))),
        approved_only=approved_only,
    )


@router.post("/review/approved-only")
def set_approved_only(frame: Framed, fields: Fields) -> Response:
    frame.require_every_scope()
    memory = frame.caller.memory
    if "is_on" in fields:
        memory.approved_only = fields["is_on"] == "true"
    return go(link("review", scope=frame.scope), "limited" if memory.approved_only else "opened")
