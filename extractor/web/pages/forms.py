"""Read a form, and say where the browser goes after it."""

import re
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, Request
from starlette.responses import RedirectResponse

from extractor.records.base import storable
from extractor.web.failures import MAX_BODY_BYTES


def local(address: str | None, fallback: str) -> str:
    """The address if it is a path on this server. Browsers read `//host` and `/\\host` as another site."""
    return address if address and re.fullmatch(r"/(?![/\\])[^\x00-\x1f]*", address) else fallback


def go(address: str, done: str, of: str | None = None, masked: int = 0) -> RedirectResponse:
    """Redirect to a page that says what was `done`, and to which record; see `notices`."""
    path, _, query = address.partition("?")
    notice = {name: value for name, value in {"done": done, "of": of, "masked": masked}.items() if value}
    return RedirectResponse(f"{path}?{urlencode([*parse_qsl(query), *notice.items()])}", 303)


def with_plain_newlines(text: str) -> str:
    """Browsers send every line break as CRLF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


async def _fields(request: Request) -> dict[str, str]:
    async with request.form(max_files=0, max_part_size=MAX_BODY_BYTES) as form:
        return {name: with_plain_newlines(storable(value)) for name, value in form.items()}


Fields = Annotated[dict[str, str], Depends(_fields)]
