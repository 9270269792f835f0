"""Errors as responses: JSON for programs, a page for people, and never the text that was sent."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from extractor.errors import ExtractorError, InputError, NotFoundError, TooLargeError
from extractor.records.base import storable
from extractor.text.strings import shorten
from extractor.web.rendering import render

MAX_BODY_BYTES = 10_000_000
TOO_LARGE = f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes. Split the conversation."

log = logging.getLogger(__name__)


def is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith(("/v1/", "/healthz", "/metrics", "/openapi.json")))


def refusal(request: Request, status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    detail = storable(detail)
    if is_api(request):
        return JSONResponse({"detail": detail}, status, headers)
    if status == 413:
        detail = f"That is more than the {MAX_BODY_BYTES // 10**6} MB that the server takes at once."
    response = render("failure.html", status, title=HTTPStatus(status).phrase, detail=detail)
    response.headers.update(headers or {})
    return response


def answer_failures(app: FastAPI) -> None:
    app.exception_handler(HTTPException)(_on_refusal)
    app.exception_handler(RequestValidationError)(_on_invalid)
    app.exception_handler(ExtractorError)(_on_our_error)


async def _on_refusal(request: Request, error: HTTPException) -> Response:
    detail = TOO_LARGE if error.status_code == 413 else error.detail
    return refusal(request, error.status_code, detail, error.headers)


async def _on_invalid(request: Request, error: RequestValidationError) -> Response:
    problems = error.errors()[:3]
    is_about_body = any(problem["loc"][0] == "body" for problem in problems)
    if is_api(request) and is_about_body and "json" not in request.headers.get("content-type", "").lower():
        return refusal(request, 415, "Content-Type: send a JSON body as application/json.")
    return refusal(request, 422, "; ".join(map(_describe, problems)))


async def _on_our_error(request: Request, error: ExtractorError) -> Response:
    for kind, status in ((TooLargeError, 413), (InputError, 422), (NotFoundError, 404)):
        if isinstance(error, kind):
            return refusal(request, status, str(error))
    return unavailable(request, error)


def unavailable(request: Request, error: ExtractorError) -> Response:
    log.error("%s", error)
    # The cause names the db and its set-up, which are the operator's business and not a tenant's.
    caller = getattr(request.state, "caller", None)
    is_operator = caller is not None and caller.limit is None
    detail = str(error) if is_operator else "The memory is unavailable. The server's log has the cause."
    return refusal(request, 503, detail, {"Retry-After": "5"})


def _describe(problem: Mapping[str, Any]) -> str:
    where, *path = problem["loc"]
    if problem["type"] == "json_invalid":
        return f"body: not valid JSON at character {path[0]}"
    return f"{shorten('.'.join(map(str, path)), 80) or where}: {problem['msg']}"
