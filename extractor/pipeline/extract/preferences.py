"""Have the model find a user's preferences, and let code keep them as narrow as they were said."""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence

from pydantic import BaseModel, ValidationError

from extractor.llm.ask import Request
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import estimate_tokens
from extractor.llm.model import Model
from extractor.llm.schemas import list_answer
from extractor.pipeline.extract.drafter import REPLY_TRIES, Ask, size, windows
from extractor.prompt_files import prompt
from extractor.records import Transcript, utc_now
from extractor.records.base import digest
from extractor.records.conversation import DELEGATED_BY, Conversation
from extractor.records.knowledge import ALWAYS, Preference
from extractor.text.compact import TIGHT, Line, compact, one_line
from extractor.text.grounding import Facts
from extractor.text.signals import is_bare_greeting
from extractor.text.strings import shorten

_REPLY_TOKENS = 60
_EVERYWHERE = re.compile(
    r"(?:in )?(?:always|all|any|every|general|global|none|n/a)\w*(?: (?:cases|contexts?"
    r"|conversations|situations|time|tasks?|responses|requests))?|",
    re.I,
)
_SAID_IN_GENERAL = re.compile(
    r"\b(?:always|never|from now on|in (?:the )?future|going forward|in general|every time"
    r"|whenever|everywhere)\b",
    re.I,
)


class _Found(BaseModel):
    subject: str
    context: str
    value: str
    message: int
    stated: bool


def read_preferences(
    model: Model,
    conversation: Conversation,
    transcript: Transcript,
    known: Sequence[Preference],
    first: int,
    send: Ask,
) -> tuple[list[Preference] | None, str | None]:
    """Those that the user showed from message `first` on, and what was lost. `known` ones may be corrected.

    An unusable reply gives None, and costs no episode.
    """
    listed = "; ".join([one_line(f"{p.subject} ({p.context})") for p in known if p.state == "current"][-20:])
    note = prompt("known_preferences", known=listed) if listed else ""
    facts = Facts(transcript.messages, listed)
    found: dict[str, Preference] = {}
    malformed = 0
    for window in _windows(model, transcript, first):
        text = "\n".join(map(str, window))
        items = _ask(Request(prompt("preferences"), text, _answer(model.profile.is_small), note), send)
        if items is None:
            return None, f"{model.name} gave no usable list of preferences in {REPLY_TRIES} tries."
        users_turns = {line.number for line in window if line.role == "user"}
        for given in items:
            try:
                item = _Found.model_validate(given)
            except ValidationError:
                malformed += 1
                continue
            is_complete = item.subject.strip() and item.value.strip() and item.message in users_turns
            if is_complete and not facts.flaw(item.value, had_example=False):
                preference = _preference(item, conversation, transcript)
                found[preference.id] = preference
    return list(found.values()), f"{malformed} of the preferences could not be read." if malformed else None


def preference_tokens(model: Model, transcript: Transcript) -> list[tuple[int, int]]:
    """About how many tokens each request would read and write."""
    fixed = estimate_tokens(prompt("preferences")) + 150
    return [(fixed + sum(map(size, window)), _REPLY_TOKENS) for window in _windows(model, transcript, 1)]


def _windows(model: Model, transcript: Transcript, first: int) -> Iterable[list[Line]]:
    is_a_persons = transcript.user is not None and DELEGATED_BY not in transcript.metadata
    if not is_a_persons or is_bare_greeting(transcript.messages):
        return []
    spoken = [m.model_copy(update={"tool_calls": [], "reasoning": None}) for m in transcript.messages]
    lines = (line for line in compact(spoken, TIGHT, False) if line.role != "tool" and line.number >= first)
    return windows(lines, model.largest_request // 2)


def _ask(request: Request, send: Ask) -> list[object] | None:
    for _ in range(REPLY_TRIES):
        with contextlib.suppress(UnusableReplyError):
            if isinstance(items := send(request).get("preferences"), list):
                return items
    return None


@functools.cache
def _answer(is_small: bool) -> type[BaseModel]:
    items = {"type": "array", "items": _Found.model_json_schema(), **({"maxItems": 3} if is_small else {})}
    return list_answer("preferences", items)


def _preference(item: _Found, conversation: Conversation, transcript: Transcript) -> Preference:
    assert conversation.user
    source = transcript.messages[item.message - 1]
    context = shorten(item.context, 200)
    if _EVERYWHERE.fullmatch(context.strip(" .")):
        # One request does not become a rule for everything, whatever the model makes of it.
        is_general = _SAID_IN_GENERAL.search(source.content)
        context = ALWAYS if is_general else f"requests like: {shorten(source.content, 160)}"
    return Preference(
        id=f"p-{digest(conversation.key, item.subject.lower(), context.lower())[:14]}",
        scope=conversation.scope,
        user=conversation.user,
        subject=shorten(item.subject, 120),
        context=context,
        value=shorten(item.value, 300),
        basis="stated" if item.stated else "inferred",
        conversation_id=conversation.id,
        message=item.message,
        quote=source.content.strip()[:300],
        stated_at=source.at or conversation.occurred_at,
        recorded_at=utc_now(),
    )
