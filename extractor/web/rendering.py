"""Templates, with everything escaped, and the command lines that they suggest. No filter returns markup."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from difflib import SequenceMatcher
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse

from extractor.learning.edits import step_text
from extractor.records import DEFAULT_SCOPE, StoredEpisode, utc_now
from extractor.text.strings import count, dollars, shorten

_PLACE = ("app", "db")
_RECIPE = (*_PLACE, "model", "schema", "instructions", "keep_system", "preferences", "embeddings")
# The settings that each suggested command has a flag for. It would refuse any other.
_TAKEN = {
    "extract": (*_RECIPE, "redact"),
    "reprocess": _RECIPE,
    "collect": _RECIPE,
    "worker": _RECIPE,
    "consolidate": (*_PLACE, "model"),
    "sharing": _PLACE,
    "retry": _PLACE,
}


@dataclass(frozen=True)
class Commands:
    """Writes command lines with the settings that the server was started with, such as `db` and `model`."""

    settings: Mapping[str, str | bool]

    def line(self, name: str, *arguments: str, scope: str = DEFAULT_SCOPE) -> str:
        words = ["episodes", name, *arguments]
        for setting, value in self.settings.items():
            if setting in _TAKEN[name]:
                words += _option(setting.replace("_", "-"), value)
        if scope != DEFAULT_SCOPE:
            words += ["--scope", scope]
        return shlex.join(words)


def _option(flag: str, value: str | bool) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}", value]


def render(template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status)


def link(*path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return "/" + "/".join(quote(part, safe="") for part in path) + (f"?{given}" if given else "")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def prose(episode: StoredEpisode) -> dict[str, object]:
    """An episode's fields in reading order. A schema's own `takeaway` or `avoid` appears only once."""
    content = dict(episode.content)
    takeaway = content.pop("takeaway", None)
    avoid = content.pop("avoid", None)
    return {"takeaway": episode.takeaway or takeaway or "", **content, "avoid": episode.avoid or avoid or ""}


def _ago(moment: datetime) -> str:
    seconds = int((utc_now() - moment).total_seconds())
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{count(seconds // length, unit)} ago"
    return "just now"


def _when(moment: datetime) -> str:
    """A time to come, such as a next try."""
    seconds = round((moment - utc_now()).total_seconds())
    if seconds <= 0:
        return "now"
    if seconds >= 3600:
        return f"at {_minute(moment)}"
    return f"in {count(round(seconds / 60), 'minute') if seconds >= 90 else count(seconds, 'second')}"


def _minute(moment: datetime) -> str:
    return f"{moment.day} {moment:%b %Y, %H:%M} UTC"


def _changes(old: str, new: str) -> list[tuple[str, str]]:
    """`new` word by word against `old`, as runs that are `kept`, `removed` or `added`."""
    before = old.split()
    after = new.split()
    runs = []
    matcher = SequenceMatcher(None, before, after, autojunk=False)
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        runs.append(("kept" if kind == "equal" else "removed", " ".join(before[start:end])))
        if kind != "equal":
            runs.append(("added", " ".join(after[new_start:new_end])))
    return [(kind, text) for kind, text in runs if text]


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
    prose=prose,
    counted=count,
    shorten=shorten,
    shell=shlex.quote,
    step_text=step_text,
    changes=_changes,
    when=_when,
    number="{:,}".format,
    signed=lambda score: f"{score:+.2f}".replace("-", "−"),
    dollars=dollars,
    day=lambda moment: f"{moment.day} {moment:%b %Y}",
    minute=_minute,
    label=lambda name: name.replace("_", " ").capitalize(),
)
