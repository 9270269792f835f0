"""Add a file. Its text is not redacted yet, so the server keeps none of it between two requests."""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel

from extractor.errors import InputError, TooLargeError
from extractor.readers import ReadOptions, ReadProblem, read
from extractor.readers.options import BUILT_IN, typed_agents, typed_columns
from extractor.records import Report, Transcript
from extractor.records.base import Text
from extractor.web.guard import MAX_BODY_BYTES
from extractor.web.pages.frame import Frame, Framed
from extractor.web.rendering import link

# A small archive can unpack to far more than a request should hold in memory.
MAX_CONVERSATIONS = 10_000
MAX_CHARACTERS = 50_000_000


@dataclass(frozen=True)
class Upload:
    """What the readers made of a file or a paste."""

    conversations: list[Transcript] = field(default_factory=list)
    problems: list[ReadProblem] = field(default_factory=list)


def read_upload(name: str, content: bytes, options: ReadOptions) -> Upload:
    """The readers take paths, so the content lies in a temporary folder while they read it."""
    upload = Upload()
    characters = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, re.sub(r"[^\w .-]", "_", name)[-60:].lstrip(".") or "upload")
        path.write_bytes(content)
        for item in read([path], options):
            if isinstance(item, ReadProblem):
                place, cause = (text.replace(str(path), path.name) for text in (item.place, item.cause))
                upload.problems.append(replace(item, place=place, cause=cause))
            else:
                upload.conversations.append(item)
                characters += len(item.model_dump_json())
            records = len(upload.conversations) + len(upload.problems)
            if records > MAX_CONVERSATIONS or characters > MAX_CHARACTERS:
                raise TooLargeError(
                    f"The page takes up to {MAX_CONVERSATIONS:,} conversations and "
                    f"{MAX_CHARACTERS // 10**6} MB of text at once. Use the command line for more."
                )
    return upload


ROWS_SHOWN = 20

router = APIRouter()


class Addition(BaseModel):
    """The form. Its options are those of `episodes extract`."""

    file: UploadFile | None = None
    step: Literal["read", "queue"] = "read"
    format: Text = ""
    agent: Text = ""
    columns: Text = ""
    date_order: Literal["", "dmy", "mdy"] = ""
    same_id: Literal["keep_both", "replace"] = "keep_both"

    def options(self) -> ReadOptions:
        return ReadOptions(
            format=self.format or None,
            columns=typed_columns([self.columns], "Columns"),
            agents=typed_agents([self.agent]),
            date_order=self.date_order or None,
        )


@router.get("/add")
def ask(frame: Framed) -> Response:
    return _show_addition(frame, Addition())


@router.post("/add")
def add(frame: Framed, form: Annotated[Addition, Form()]) -> Response:
    if form.file is None or not form.file.filename:
        return _show_addition(frame, form, 422, problem="Choose a file first.")
    name = form.file.filename
    try:
        upload = _in_scope(frame, read_upload(name, form.file.file.read(), form.options()))
    except InputError as error:
        return _show_addition(frame, form, 422, problem=str(error))
    if form.step == "queue":
        queued = Counter(
            _submit(frame, transcript, form, upload.problems) for transcript in upload.conversations
        )
        return _show_addition(frame, form, name=name, upload=upload, queued=queued)
    reports: list[Report] = []
    estimate = frame.caller.memory.extract_many(
        upload.conversations,
        dry_run=True,
        same_id=form.same_id,
        on_report=lambda report, _: reports.append(report),
    )
    components = frame.caller.memory.components
    # What is empty or refused has no stored form to show.
    read = list(zip(upload.conversations, reports, strict=True))
    samples = [
        (report, components.redacted(one) if report.status in ("pending", "unchanged") else None)
        for one, report in read[:ROWS_SHOWN]
    ]
    held = (
        components.acceptor.would_replace(one)
        for one, report in read
        if one.messages and report.status != "failed"
    )
    return _show_addition(
        frame,
        form,
        name=name,
        upload=upload,
        estimate=estimate,
        samples=samples,
        replacements=list(filter(None, held)),
    )


def _in_scope(frame: Frame, upload: Upload) -> Upload:
    """A record's own scope wins, as on the command line, unless the token does not open it."""
    allowed = Upload(problems=upload.problems)
    for transcript in upload.conversations:
        scope = transcript.scope or frame.scope
        if frame.caller.limit in (None, scope):
            allowed.conversations.append(transcript.model_copy(update={"scope": scope}))
        else:
            cause = "it names a scope that this token does not open"
            allowed.problems.append(ReadProblem(transcript.identity, cause))
    return allowed


def _submit(frame: Frame, transcript: Transcript, form: Addition, problems: list[ReadProblem]) -> str:
    """Queue one conversation, and return its status. A refusal is added to `problems`."""
    if not transcript.messages:
        return "skipped"
    try:
        return frame.caller.memory.submit(transcript, same_id=form.same_id).status
    except InputError as error:
        problems.append(ReadProblem(transcript.identity, str(error)))
        return "failed"


def _show_addition(frame: Frame, form: Addition, status: int = 200, **values: Any) -> Response:
    components = frame.caller.memory.components
    return frame.show(
        "add.html",
        status,
        address=link("add", scope=frame.scope),
        form=form,
        formats=sorted(BUILT_IN),
        rows_shown=ROWS_SHOWN,
        most_bytes=MAX_BODY_BYTES,
        model=components.model.name,
        has_worker=bool(components.jobs.workers()),
        **values,
    )
