"""What all screens share: forms, notices with their undo, the scope in view and the navigation."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, HTTPException, Request
from starlette.responses import HTMLResponse, RedirectResponse

from extractor.errors import NotFoundError
from extractor.records import DEFAULT_SCOPE, StoredEpisode
from extractor.records.base import Name, digest, storable
from extractor.records.knowledge import Lesson, Retired, is_lesson_id
from extractor.text.strings import count
from extractor.web.caller import Admitted, Caller
from extractor.web.guard import MAX_BODY_BYTES
from extractor.web.rendering import Commands, link, render


def local(address: str | None, fallback: str) -> str:
    """The address if it is a path on this server. Browsers read `//host` and `/\\host` as another site."""
    return address if address and re.fullmatch(r"/(?![/\\])[^\x00-\x1f]*", address) else fallback


def go(address: str, done: str, of: str | None = None, masked: int = 0) -> RedirectResponse:
    """Redirect to a page that says what was `done`, and to which record."""
    return RedirectResponse(_with_notice(address, done=done, of=of, masked=masked), 303)


def _with_notice(address: str, **notice: object) -> str:
    """The address with this notice in place of any that it had."""
    path, _, query = address.partition("?")
    kept = [pair for pair in parse_qsl(query) if pair[0] not in ("done", "of", "masked")]
    return f"{path}?{urlencode([*kept, *(pair for pair in notice.items() if pair[1])])}".removesuffix("?")


def with_plain_newlines(text: str) -> str:
    """Browsers send every line break as CRLF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


async def _fields(request: Request) -> dict[str, str]:
    async with request.form(max_files=0, max_part_size=MAX_BODY_BYTES) as form:
        return {name: with_plain_newlines(storable(value)) for name, value in form.items()}


Fields = Annotated[dict[str, str], Depends(_fields)]


_GENERAL = {
    "forgotten": "The conversation is forgotten, with its episodes.",
    "gone": "That episode is gone already.",
    "retried": "Trying again now.",
    "limited": "Recall now uses only what is approved.",
    "opened": "Recall now uses every active episode.",
    "shared": "The way of sharing is saved.",
    "own_scope": "That page is in a scope that this token does not open. This is its own.",
    "returned": "They are back in recall.",
    "reopened": "The contradiction waits for review again.",
}
_MASKED = "Personal details in it were masked, as in [EMAIL_1]."


@dataclass(frozen=True)
class Notice:
    """A line such as: Retired “My parcel is late.” It is out of recall."""

    done: str
    subject: str = ""
    remark: str = ""
    undo: str | None = None
    """The address to post to. What an undo did has none, or a second press would repeat the slip."""


def fingerprint(episode: StoredEpisode) -> str:
    """A hash of what the page shows. A form sends it, so that nobody approves what they have not seen."""
    seen = {"content", "takeaway", "avoid", "steps", "outcome", "tags"}
    return digest(episode.model_dump(mode="json", include=seen))


def notice_for(caller: Caller, query: Mapping[str, str]) -> Notice | None:
    """The address carries only keys and an id, so a link cannot make the page claim what did not happen."""
    done = query.get("done", "")
    name = storable(query.get("of", ""))
    if not name:
        return Notice(_GENERAL[done]) if done in _GENERAL else None
    try:
        if is_lesson_id(name):
            return _of_lesson(done, caller.lesson(name))
        if name.startswith("r-"):
            return _of_retirement(name, caller.retirement(name))
        if name.startswith("c-"):
            undo = link("contradictions", name, "reopen")
            return Notice("Kept both sides.", undo=undo) if caller.contradiction(name).dismissed else None
        return _of_episode(done, caller.episode(name), is_masked="masked" in query)
    except NotFoundError:
        return None


def _of_episode(done: str, episode: StoredEpisode, *, is_masked: bool) -> Notice | None:
    def notice(verb: str, remark: str = "", undo: str | None = None) -> Notice:
        return Notice(verb, episode.situation, remark, undo and link("episodes", episode.id, undo))

    match done, episode.state:
        case "approved", "active" if episode.approved:
            return notice("Approved", undo="unapprove")
        case "unapproved", _ if not episode.approved:
            return notice("Took back the approval of")
        case "retired", "retired":
            return notice("Retired", "It is out of recall.", undo="restore")
        case "restored", "active":
            return notice("Restored")
        case "restored", "flagged":
            return notice("Restored", "It is flagged as before, and waits for review.")
        case "corrected", _:
            return notice(f"Set the outcome to {episode.outcome} for")
        case "edited", _:
            return notice("Saved", _MASKED if is_masked else "")
    return None


def _of_retirement(name: str, held: Retired) -> Notice | None:
    done = f"Retired {count(len(held), 'episode')} and {count(len(held.lessons), 'lesson')}."
    return Notice(done, undo=link("retirements", name, "restore")) if held or held.lessons else None


def _of_lesson(done: str, lesson: Lesson) -> Notice | None:
    def notice(verb: str, remark: str = "", undo: str | None = None) -> Notice:
        return Notice(verb, lesson.applies_when, remark, undo and link("lessons", lesson.id, undo))

    if done == "verified" and lesson.state == "verified":
        return notice("Verified the lesson", undo="unverify")
    if done == "unverified" and lesson.awaits_review:
        return notice("Took back the verification of")
    if done == "pinned" and lesson.pinned:
        return notice("Pinned", "It is in every block.")
    if done == "unpinned" and not lesson.pinned:
        return notice("Unpinned")
    if done == "withdrawn" and lesson.is_withdrawn_by_person:
        return notice("Withdrew the lesson", "It is out of recall.", undo="restore")
    if done == "restored" and not lesson.is_withdrawn_by_person:
        return notice("Restored the lesson", lesson.state_reason or "")
    return None


MAX_SCOPES = 200


@dataclass
class Frame:
    """One request for a screen."""

    request: Request
    caller: Caller
    asked_scope: str | None

    @cached_property
    def scopes(self) -> list[str]:
        if self.caller.limit:
            return [self.caller.limit]
        with self.caller.read() as db:
            return db.browsing.scopes(MAX_SCOPES + 1)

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
        scope: str | None = None,
        address: str | None = None,
        problem: str | None = None,
        **values: object,
    ) -> HTMLResponse:
        """A screen that answers a POST gives its `address`, which a reload or Back then asks for."""
        scope = scope or self.scope  # A record's screen gives the record's own.
        state = self.request.app.state
        is_limited = self.caller.limit is not None
        halt = state.background.halt_cause()
        approved_only = self.caller.memory.approved_only
        with self.caller.read() as db:
            awaiting = db.browsing.awaiting_review(scope, approved_only=approved_only)
        contradictions = self.caller.memory.lessons.contradictions(scope=scope)
        query = self.request.query_params
        notice = notice_for(self.caller, query)
        here = address or _with_notice(f"{self.request.url.path}?{query}")
        # An undo stays in the address, so that it is still offered after Back or a reload.
        undoable = {"done": query["done"], "of": query["of"]} if notice and notice.undo else {}
        return render(
            template,
            status,
            scope=scope,
            scopes=sorted({*self.scopes, scope}),
            has_more_scopes=len(self.scopes) > MAX_SCOPES,
            is_limited=is_limited,
            can_write=self.caller.can_write,
            has_tokens=bool(state.tokens),
            viewer=self.caller.viewer,
            approved_only=approved_only,
            awaiting=awaiting,
            contradictions=contradictions,
            to_review=awaiting.total + len(contradictions),
            # The db and its set-up are the operator's business and not a tenant's.
            halt="The server's log has the cause." if halt and is_limited else halt,
            commands=Commands({}) if is_limited else state.commands,
            notice=notice,
            here=here,
            undoable=undoable,
            kept_address=_with_notice(here, **undoable),
            problem=problem,
            **values,
        )


async def _frame(request: Request, caller: Admitted, scope: Name | None = None) -> Frame:
    if request.method == "GET" and caller.limit is not None and scope not in (None, caller.limit):
        # As when somebody signs in on a page that the last person left open.
        own = link(request.scope["path"].split("/")[1], scope=caller.limit, done="own_scope")
        raise HTTPException(303, headers={"Location": own})
    return Frame(request, caller, scope)


Framed = Annotated[Frame, Depends(_frame)]
