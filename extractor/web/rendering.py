"""Templates, with everything escaped. No filter here returns markup."""

import json
import shlex
from datetime import datetime
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse

from extractor.records import DEFAULT_SCOPE, utc_now
from extractor.text import count, dollars, shorten


def render(template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status)


def link(*path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return "/" + "/".join(quote(part, safe="") for part in path) + (f"?{given}" if given else "")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _ago(moment: datetime) -> str:
    seconds = int((utc_now() - moment).total_seconds())
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{count(seconds // length, unit)} ago"
    return "just now"


_templates = Environment(
    loader=PackageLoader("extractor.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals["link"] = link
_templates.filters.update(
    ago=_ago,
    as_text=as_text,
    counted=count,
    shorten=shorten,
    shell=shlex.quote,
    scope_flag=lambda scope: "" if scope == DEFAULT_SCOPE else f" --scope {shlex.quote(scope)}",
    number="{:,}".format,
    signed=lambda score: f"{score:+.2f}".replace("-", "−"),
    dollars=dollars,
    day=lambda moment: f"{moment.day} {moment:%b %Y}",
    minute=lambda moment: f"{moment.day} {moment:%b %Y, %H:%M} UTC",
    label=lambda name: name.replace("_", " ").capitalize(),
)
