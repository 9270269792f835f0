"""What all screens share: the scope in view, the navigation, notices and problems."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, HTTPException, Request
from starlette.responses import HTMLResponse

from extractor.records import DEFAULT_SCOPE
from extractor.records.base import Name
from extractor.web.caller import Admitted, Caller
from extractor.web.commands import Commands
from extractor.web.pages.notices import notice_for
from extractor.web.rendering import render

MAX_SCOPES = 200

_NOTICE_PARAMETERS = ("done", "of", "masked")


@dataclass
class Frame:
    """One request for a screen."""

    request: Request
    caller: Caller
    asked_scope: str | None

    @cached_property
    def scopes(self) -> list[str]:
        return [self.caller.limit] if self.caller.limit else self.caller.browse.scopes(MAX_SCOPES + 1)

    @cached_property
    def scope(self) -> str:
        """The scope that was asked for, or else one that has something to show."""
        if self.asked_scope or DEFAULT_SCOPE in self.scopes or not self.scopes:
            return self.caller.scope(self.asked_scope)
        return self.scopes[0]

    def require_every_scope(self) -> None:
        if self.caller.limit is not None:
            detail = "This setting holds for every scope, so it needs a token without a scope limit."
            raise HTTPException(403, detail)

    def show(
        self,
        template: str,
        status: int = 200,
        /,
        *,
        scope: str,
        address: str | None = None,
        problem: str | None = None,
        **values: object,
    ) -> HTMLResponse:
        """A screen that answers a POST gives its `address`, which a reload or Back then asks for."""
        state = self.request.app.state
        is_limited = self.caller.limit is not None
        halt = state.background.halt_cause()
        return render(
            template,
            status,
            scope=scope,
            scopes=sorted({*self.scopes, scope}),
            has_more_scopes=len(self.scopes) > MAX_SCOPES,
            is_limited=is_limited,
            can_write=self.caller.can_write,
            has_tokens=bool(state.tokens),
            awaiting=self.caller.browse.awaiting_review(scope),
            # The db and its set-up are the operator's business and not a tenant's.
            halt="The server's log has the cause." if halt and is_limited else halt,
            commands=Commands({}) if is_limited else state.commands,
            notice=notice_for(self.caller, self.request.query_params),
            here=address or self._address(),
            problem=problem,
            **values,
        )

    def _address(self) -> str:
        """The request's address without its notice, which a reload should not repeat."""
        given = self.request.query_params.multi_items()
        query = [(name, value) for name, value in given if name not in _NOTICE_PARAMETERS]
        return self.request.url.path + (f"?{urlencode(query)}" if query else "")


async def _frame(request: Request, caller: Admitted, scope: Name | None = None) -> Frame:
    return Frame(request, caller, scope)


Framed = Annotated[Frame, Depends(_frame)]
