"""What every request passes before a route (Host, origin, token, size), and how a refusal is answered."""

import ipaddress
import logging
import traceback
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from extractor.errors import ExtractorError, InputError, NotFoundError, TooLargeError
from extractor.manager import EpisodeManager
from extractor.records import utc_now
from extractor.records.base import storable
from extractor.storage.sessions import SessionRows
from extractor.text.strings import shorten
from extractor.web.caller import Caller
from extractor.web.rendering import link, render
from extractor.web.tokens import COOKIE, Session, Token, Tokens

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


_PUBLIC = ("/healthz", "/openapi.json", "/sign-in", "/sign-out")
# These are POSTs only so that what is asked stays out of URLs.
_READING_POSTS = ("/v1/recall", "/try")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer, browsers send `Origin: null` with the page's own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Guard:
    """Refuses a request before its body is read. Every route needs a token unless it is in `_PUBLIC`."""

    def __init__(self, app: ASGIApp, memory: EpisodeManager, tokens: Tokens) -> None:
        self._app = app
        self._memory = memory
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                # Transcripts stay out of the browser's disk cache, where `forget` cannot reach.
                caching = "no-cache" if scope["path"].startswith("/static/") else "no-store"
                MutableHeaders(scope=message).update(_HEADERS | {"Cache-Control": caching})
            await send(message)

        try:
            respond = await self._refusal(request) or self._app
            await respond(scope, receive, send_with_headers)
        except ClientDisconnect:
            log.debug("A client left before its request was complete.")
        except Exception as error:  # noqa: BLE001 - the server would log its message, which may quote a transcript
            frames = "".join(traceback.format_tb(error.__traceback__, limit=-8))
            log.error("A request failed with %s at:\n%s", type(error).__name__, frames)
            if not has_started:
                failure = refusal(request, 500, "The server failed. Its log says where.")
                await failure(scope, receive, send_with_headers)
        return None

    async def _refusal(self, request: Request) -> Response | None:
        headers = request.headers
        path = request.scope["path"]
        # A site can point its own name at 127.0.0.1. That gains it nothing where a token is needed.
        if not self._tokens and not _names_loopback(headers.get("host", "")):
            return refusal(request, 403, "Host: without a token, the server answers only as localhost.")
        if _is_from_another_site(request.method, headers):
            return refusal(request, 403, "Origin: other websites cannot use this server.")
        is_public = path in _PUBLIC or path.startswith("/static/")
        if not is_public and (refused := await self._admit(request)):
            return refused
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > MAX_BODY_BYTES:
            return refusal(request, 413, TOO_LARGE)
        return None

    async def _admit(self, request: Request) -> Response | None:
        if not self._tokens:
            request.state.caller = Caller(self._memory, None)
            return None
        try:
            token = await self._token(request)
        except ExtractorError as error:
            return unavailable(request, error)
        if token is None:
            return _ask_for_token(request)
        only_reads = request.method in ("GET", "HEAD") or request.scope["path"] in _READING_POSTS
        if token.is_read_only and not only_reads:
            return refusal(request, 403, "Authorization: this token is read-only.")
        request.state.caller = Caller(
            self._memory, token.scope, not token.is_read_only, token.signature("viewer")[:16]
        )
        return None

    async def _token(self, request: Request) -> Token | None:
        kind, _, secret = request.headers.get("authorization", "").partition(" ")
        if kind.lower() == "bearer":
            return self._tokens.with_secret(secret.strip())
        if is_api(request):
            return None
        session = self._tokens.session_of(request.cookies.get(COOKIE, ""), utc_now())
        return session.token if session and not await run_in_threadpool(self._has_ended, session) else None

    def _has_ended(self, session: Session) -> bool:
        with self._memory.components.catalog.read() as db:
            return db.rows(SessionRows).has_ended(session.digest)


def _ask_for_token(request: Request) -> Response:
    if is_api(request):
        detail = "Authorization: send a valid token as `Authorization: Bearer SECRET`."
        return refusal(request, 401, detail, {"WWW-Authenticate": "Bearer"})
    if request.method == "GET":
        path = request.scope["path"]
        query = request.scope["query_string"].decode("latin-1")
    else:
        # Go back to the page that held the form. Signing in checks that it is one of ours.
        _, _, rest = request.headers.get("referer", "").partition("://")
        path, _, query = f"/{rest.partition('/')[2]}".partition("?")
    back = f"{path}?{query}" if query else path
    return RedirectResponse(link("sign-in", back=back), 303)


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return "@" not in host and (name == "localhost" or ipaddress.ip_address(name).is_loopback)
    except ValueError:
        return False


def _is_from_another_site(method: str, headers: Headers) -> bool:
    """A link from another site is allowed. Programs send neither header, and pages cannot forge them."""
    if site := headers.get("sec-fetch-site"):
        is_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not is_link
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "-").lower()
