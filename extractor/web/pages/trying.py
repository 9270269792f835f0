"""Try it: what would be recalled for a situation, why, and the exact prompt block."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Response
from pydantic import BaseModel, Field

from extractor.llm.prices import estimate_tokens
from extractor.recall.result import Recall
from extractor.records.base import Text
from extractor.web.pages.frame import Frame, Framed, with_plain_newlines

_SPEAKER = re.compile(r"^(user|assistant):", re.IGNORECASE | re.MULTILINE)

router = APIRouter()


class Trial(BaseModel):
    situation: Text = ""
    user: Text = Field(default="", max_length=512)
    k: int = Field(default=2, ge=1, le=10)


@router.get("/try")
def ask(frame: Framed) -> Response:
    return _show(frame, Trial(), None)


@router.post("/try")
def answer(frame: Framed, trial: Annotated[Trial, Form()]) -> Response:
    """A POST, so that a pasted conversation stays out of the browser's history and any proxy's log."""
    turns = _turns(with_plain_newlines(trial.situation))
    if not turns:
        return _show(frame, trial, None)
    user = trial.user.strip() or None
    return _show(
        frame, trial, frame.caller.memory.recall(turns, scope=frame.scope, user=user, k=trial.k, record=False)
    )


def _show(frame: Frame, trial: Trial, found: Recall | None) -> Response:
    prompt = found.as_prompt() if found else ""
    return frame.show(
        "try.html",
        scope=frame.scope,
        trial=trial,
        found=found,
        prompt=prompt,
        tokens=estimate_tokens(prompt),
        approved_only=frame.caller.memory.approved_only,
    )


def _turns(text: str) -> list[tuple[str, str]]:
    parts = ["user", *_SPEAKER.split(text)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [(role.lower(), said.strip()) for role, said in pairs if said.strip()]
