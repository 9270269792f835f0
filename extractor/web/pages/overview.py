"""The first screen: outcomes over time, the queue, failures, cost, and what helps."""

import json

from fastapi import APIRouter, Response

from extractor.web.pages.chart import chart
from extractor.web.pages.frame import Framed, go
from extractor.web.rendering import link

RANKED = 5
_FIRST_POST = """{
  "scope": %s, "messages": [
    {"role": "user", "content": "My parcel is late."},
    {"role": "assistant", "content": "I traced it. It arrives today."}]}"""

router = APIRouter()


@router.get("/")
def overview(frame: Framed) -> Response:
    scope, ask = frame.scope, frame.caller.browse
    return frame.show(
        "overview.html",
        scope=scope,
        status=frame.caller.memory.status(scope=scope),
        chart=chart(ask.outcomes_by_day(scope)),
        best=ask.by_usefulness(scope, best=True, limit=RANKED),
        worst=ask.by_usefulness(scope, best=False, limit=RANKED),
        origin=str(frame.request.base_url).rstrip("/"),
        sample=_FIRST_POST % json.dumps(scope),
    )


@router.post("/retry")
def retry(frame: Framed) -> Response:
    frame.caller.memory.retry(scope=frame.scope)
    return go(link(scope=frame.scope), "retried")
