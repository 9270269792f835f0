"""The first screen: outcomes over time, the queue, trouble, cost, what helps, and the way of sharing."""

import json
from typing import TYPE_CHECKING, cast

from fastapi import APIRouter, Response

from extractor.web.pages.chart import chart
from extractor.web.pages.forms import Fields, go
from extractor.web.pages.frame import Framed
from extractor.web.pages.queue import with_next_tries
from extractor.web.rendering import link

if TYPE_CHECKING:
    from extractor.sharing import Sharing

RANKED = 5
SETBACKS_SHOWN = 5

_FIRST_POST = """{
  "scope": %s, "messages": [
    {"role": "user", "content": "My parcel is late."},
    {"role": "assistant", "content": "I traced it. It arrives today."}]}"""

router = APIRouter()


@router.get("/")
def overview(frame: Framed) -> Response:
    scope = frame.scope
    browse = frame.caller.browse
    status = frame.caller.memory.status(scope=scope)
    return frame.show(
        "overview.html",
        scope=scope,
        status=status,
        delayed=with_next_tries(status.delayed[:SETBACKS_SHOWN], status),
        failures=with_next_tries(status.failures[:SETBACKS_SHOWN], status),
        chart=chart(browse.outcomes_by_day(scope)),
        best=browse.by_usefulness(scope, best=True, limit=RANKED),
        worst=browse.by_usefulness(scope, best=False, limit=RANKED),
        origin=str(frame.request.base_url).rstrip("/"),
        sample=_FIRST_POST % json.dumps(scope),
    )


@router.post("/sharing")
def set_sharing(frame: Framed, fields: Fields) -> Response:
    frame.require_every_scope()
    frame.caller.memory.sharing = cast("Sharing", fields.get("sharing", ""))
    return go(link(scope=frame.scope), "shared")
