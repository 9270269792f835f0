"""Exchange a token for a cookie."""

from fastapi import APIRouter, Request, Response
from starlette.responses import RedirectResponse

from extractor.records import utc_now
from extractor.storage.sessions import SessionRows
from extractor.web.pages.frame import Fields, local
from extractor.web.rendering import link, render
from extractor.web.tokens import COOKIE, SESSION, Tokens

router = APIRouter()


@router.get("/sign-in")
async def ask(request: Request, back: str = "/") -> Response:
    if not request.app.state.tokens:
        return RedirectResponse("/", 303)
    return _form(back, 200)


@router.post("/sign-in")
async def sign_in(request: Request, fields: Fields) -> Response:
    tokens: Tokens = request.app.state.tokens
    back = local(fields.get("back"), "/")
    token = tokens.with_secret(fields.get("token", "").strip())
    if token is None:
        return _form(back, 403)
    response = RedirectResponse(back, 303)
    response.set_cookie(
        COOKIE,
        token.session(utc_now()),
        max_age=int(SESSION.total_seconds()),
        httponly=True,
        # Lax lets a link to an episode open signed in. No GET changes anything.
        samesite="lax",
        secure=request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:"),
    )
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    """The session ends in the db, so a copy of its cookie is of no use at any process."""
    state = request.app.state
    if session := state.tokens.session_of(request.cookies.get(COOKIE, ""), utc_now()):
        with state.memory.components.catalog.write() as db:
            db.rows(SessionRows).end(session.digest, session.expires_at)
    response = RedirectResponse("/sign-in#signed-out", 303)  # The script then clears the other tabs.
    response.delete_cookie(COOKIE, httponly=True)
    return response


def _form(back: str, status: int) -> Response:
    return render(
        "sign_in.html", status, back=back, is_refused=status != 200, here=link("sign-in", back=back)
    )
