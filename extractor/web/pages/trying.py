"""Try it: what a pasted situation would recall. The server keeps nothing of the paste."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from extractor.errors import InputError
from extractor.llm.meter import estimate_tokens
from extractor.readers import ReadOptions
from extractor.recall.result import MAX_TOKENS
from extractor.records.base import Name, Text, validated
from extractor.web.pages.frame import Fields, Frame, Framed
from extractor.web.pages.uploads import Upload, read_upload
from extractor.web.rendering import link

router = APIRouter()


class Trial(BaseModel):
    """The form, once it has been checked."""

    situation: Text
    user: Name | None = None
    k: int = Field(2, ge=1, le=10)
    max_tokens: int = Field(MAX_TOKENS, ge=0, le=100_000)
    as_one_message: bool = False


@router.get("/try")
def ask_for_situation(frame: Framed) -> Response:
    return _show_trial(frame, {})


@router.post("/try")
def answer(frame: Framed, fields: Fields) -> Response:
    """A POST, so that a pasted conversation stays out of the browser's history and any proxy's log."""
    given = {name: text.strip() for name, text in fields.items() if text.strip()}
    if "situation" not in given:
        return _show_trial(frame, fields, 422, problem="Describe a situation, or paste a conversation.")
    try:
        return _recall(frame, fields, validated(Trial, **given))
    except InputError as error:
        return _show_trial(frame, fields, 422, problem=str(error))


def _recall(frame: Frame, fields: Mapping[str, str], trial: Trial) -> Response:
    paste = (
        Upload() if trial.as_one_message else read_upload("paste", trial.situation.encode(), ReadOptions())
    )
    messages = next((found.messages for found in paste.conversations if found.messages), None)
    found = frame.caller.memory.recall(
        messages or trial.situation, scope=frame.scope, user=trial.user, k=trial.k, record=False, explain=True
    )
    # The cards name episodes by their whole records, which the operator may see. The block has the copies.
    ids = [hit.id for hit in (*found.episodes, *found.warnings)] + [miss.episode_id for miss in found.misses]
    with frame.caller.read() as db:
        records = {episode.id: episode for episode in db.episodes.by_ids(ids)}
    prompt = found.as_prompt(max_tokens=trial.max_tokens)
    return _show_trial(
        frame,
        fields,
        trial=trial,
        paste=paste,
        messages=messages,
        found=found,
        left_out=found.left_out(max_tokens=trial.max_tokens),
        records=records,
        prompt=prompt,
        tokens=estimate_tokens(prompt),
    )


def _show_trial(frame: Frame, typed: Mapping[str, str], status: int = 200, **values: Any) -> Response:
    form = {"situation": "", "user": "", "k": 2, "max_tokens": MAX_TOKENS, **typed}
    return frame.show("try.html", status, address=link("try", scope=frame.scope), typed=form, **values)
