"""What all screens share: the scope in view, the navigation, notices, and reading forms."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, Request
from starlette.responses import HTMLResponse, RedirectResponse

from extractor.records import DEFAULT_SCOPE
from extractor.records.base import Name, storable
from extractor.web.caller import Admitted, Caller
from extractor.web.rendering import render

MAX_SCOPES = 200

# Chosen by key, so that a link cannot put its own words on the page.
_NOTICES = {
    "approved": "Approved.",
    "edited": "Saved.",
    "corrected": "Outcome corrected.",
    "retired": "Retired. It is out of recall until you restore it.",
    "restored": "Restored. It can be recalled again.",
    "forgotten": "The conversation is forgotten, with its episodes.",
    "verified": "Lesson verified.",
    "withdrawn": "Lesson withdrawn.",
    "retried": "The failed conversations are queued again.",
    "limited": "Recall now uses only what is approved.",
    "opened": "Recall now uses every active episode.",
}


@dataclass
class Frame:
    request: Request
    caller: Caller
    asked_scope: str | None

    @cached_property
    def scopes(self) -> list[str]:
        return [self.caller.limit] if self.caller.limit else self.caller.browse.scopes(MAX_SCOPES + 1)

    @cached_property
    def scope(self) -> str:
        """Unless one is asked for, a scope that has something to show."""
        if self.asked_scope or DEFAULT_SCOPE in self.scopes or not self.scopes:
            return self.caller.scope(self.asked_scope)
        return self.scopes[0]

    def show(self, template: str, status: int = 200, /, *, scope: str, **values: object) -> HTMLResponse:
        state = self.request.app.state
        halt = state.background.halt_cause()
        return render(
            template,
            status,
            scope=scope,
            scopes=sorted({*self.scopes, scope}),
            has_more_scopes=len(self.scopes) > MAX_SCOPES,
            is_limited=self.caller.limit is not None,
            has_tokens=bool(state.tokens),
            awaiting=self.caller.browse.awaiting_review(scope),
            halt="The server's log has the cause." if halt and self.caller.limit else halt,
            notice=_NOTICES.get(self.request.query_params.get("done", "")),
            **values,
        )


def local(address: str | None, fallback: str) -> str:
    """Only a path on this server: browsers read `//host` and `/\\host` as another site."""
    return address if address and re.fullmatch(r"/(?![/\\])[^\x00-\x1f]*", address) else fallback


def go(address: str, done: str) -> RedirectResponse:
    path, _, query = address.partition("?")
    return RedirectResponse(f"{path}?{urlencode([*parse_qsl(query), ('done', done)])}", 303)


async def _frame(request: Request, caller: Admitted, scope: Name | None = None) -> Frame:
    return Frame(request, caller, scope)


async def _fields(request: Request) -> dict[str, str]:
    async with request.form(max_files=0) as form:
        return {name: with_plain_newlines(storable(value)) for name, value in form.items()}


def with_plain_newlines(text: str) -> str:
    """Browsers send every line break as CRLF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


Framed = Annotated[Frame, Depends(_frame)]
Fields = Annotated[dict[str, str], Depends(_fields)]
