"""Add a log file: see how it is read and what it would cost, then queue it.

The file is not redacted yet, so the server keeps nothing between the two steps. The browser sends it twice.
"""

from collections import Counter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel

from extractor.errors import InputError
from extractor.readers import ReadOptions, ReadProblem
from extractor.readers.options import BUILT_IN, typed_agents, typed_columns
from extractor.records import Report, Transcript
from extractor.records.base import Text
from extractor.web.failures import MAX_BODY_BYTES
from extractor.web.pages.frame import Frame, Framed
from extractor.web.pages.uploads import Upload, read_upload
from extractor.web.rendering import link

ROWS_SHOWN = 20

router = APIRouter(prefix="/add")


class Addition(BaseModel):
    """The form. Its options are those of `episodes extract`."""

    file: UploadFile | None = None
    step: Literal["read", "queue"] = "read"
    format: Text = ""
    agent: Text = ""
    columns: Text = ""
    date_order: Literal["", "dmy", "mdy"] = ""

    def options(self) -> ReadOptions:
        return ReadOptions(
            format=self.format or None,
            columns=typed_columns([self.columns], "Columns"),
            agents=typed_agents([self.agent]),
            date_order=self.date_order or None,
        )


@router.get("")
def ask(frame: Framed) -> Response:
    return _show(frame, Addition())


@router.post("")
def add(frame: Framed, form: Annotated[Addition, Form()]) -> Response:
    if form.file is None or not form.file.filename:
        return _show(frame, form, 422, problem="Choose a file first.")
    name = form.file.filename
    try:
        upload = _in_scope(frame, read_upload(name, form.file.file.read(), form.options()))
    except InputError as error:
        return _show(frame, form, 422, problem=str(error))
    if form.step == "queue":
        queued = Counter(_submit(frame, transcript, upload.problems) for transcript in upload.conversations)
        return _show(frame, form, name=name, upload=upload, queued=queued)
    reports: list[Report] = []
    estimate = frame.caller.memory.extract_many(
        upload.conversations, dry_run=True, on_report=lambda report, _: reports.append(report)
    )
    samples = [frame.caller.memory.components.redacted(one) for one in upload.conversations[:ROWS_SHOWN]]
    return _show(frame, form, name=name, upload=upload, estimate=estimate, reports=reports, samples=samples)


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


def _submit(frame: Frame, transcript: Transcript, problems: list[ReadProblem]) -> str:
    """Queue one conversation, and return its status. A refusal is added to `problems`."""
    if not transcript.messages:
        return "skipped"
    try:
        return frame.caller.memory.submit(transcript).status
    except InputError as error:
        problems.append(ReadProblem(transcript.identity, str(error)))
        return "failed"


def _show(frame: Frame, form: Addition, status: int = 200, **values: Any) -> Response:
    components = frame.caller.memory.components
    return frame.show(
        "add.html",
        status,
        scope=frame.scope,
        address=link("add", scope=frame.scope),
        form=form,
        formats=sorted(BUILT_IN),
        rows_shown=ROWS_SHOWN,
        most_bytes=MAX_BODY_BYTES,
        model=components.model.name,
        has_worker=bool(components.jobs.workers()),
        **values,
    )
