"""Try it: how a paste is read, what would be recalled for it and why, and the exact prompt block."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from extractor.errors import InputError
from extractor.llm.meter import estimate_tokens
from extractor.readers import ReadOptions
from extractor.recall.result import MAX_TOKENS
from extractor.records.base import Name, Text, validated
from extractor.web.pages.forms import Fields
from extractor.web.pages.frame import Frame, Framed
from extractor.web.pages.uploads import Upload, read_upload
from extractor.web.rendering import link

router = APIRouter(prefix="/try")


class Trial(BaseModel):
    """The form, once it has been checked."""

    situation: Text
    user: Name | None = None
    k: int = Field(2, ge=1, le=10)
    max_tokens: int = Field(MAX_TOKENS, ge=0, le=100_000)
    as_one_message: bool = False


@router.get("")
def ask(frame: Framed) -> Response:
    return _show(frame, {})


@router.post("")
def answer(frame: Framed, fields: Fields) -> Response:
    """A POST, so that a pasted conversation stays out of the browser's history and any proxy's log."""
    given = {name: text.strip() for name, text in fields.items() if text.strip()}
    if "situation" not in given:
        return _show(frame, fields, 422, problem="Describe a situation, or paste a conversation.")
    try:
        return _recall(frame, fields, validated(Trial, **given))
    except InputError as error:
        return _show(frame, fields, 422, problem=str(error))


def _recall(frame: Frame, fields: Mapping[str, str], trial: Trial) -> Response:
    paste = (
        Upload() if trial.as_one_message else read_upload("paste", trial.situation.encode(), ReadOptions())
    )
    messages = next((found.messages for found in paste.conversations if found.messages), None)
    found = frame.caller.memory.recall(
        messages or trial.situation, scope=frame.scope, user=trial.user, k=trial.k, record=False
    )
    prompt = found.as_prompt(max_tokens=trial.max_tokens)
    return _show(
        frame,
        fields,
        trial=trial,
        paste=paste,
        messages=messages,
        found=found,
        left_out=found.left_out(max_tokens=trial.max_tokens),
        # What no budget has room for is not shown to this user at all.
        withheld=found.left_out(max_tokens=10**9),
        prompt=prompt,
        tokens=estimate_tokens(prompt),
    )


def _show(frame: Frame, typed: Mapping[str, str], status: int = 200, **values: Any) -> Response:
    return frame.show(
        "try.html",
        status,
        scope=frame.scope,
        address=link("try", scope=frame.scope),
        typed={"situation": "", "user": "", "k": 2, "max_tokens": MAX_TOKENS, **typed},
        approved_only=frame.caller.memory.approved_only,
        **values,
    )
