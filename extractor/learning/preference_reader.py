"""Have the model find a user's preferences, and let code keep them as narrow as they were said."""

import functools
import re
from collections import deque

from pydantic import BaseModel, ValidationError

from extractor.learning.preference_store import PreferenceStore
from extractor.llm.answers import list_answer
from extractor.llm.direct import direct
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.request import Request
from extractor.prompt_files import prompt
from extractor.records import Transcript, utc_now
from extractor.records.base import digest
from extractor.records.conversation import Conversation
from extractor.records.knowledge import Preference
from extractor.storage.database import Database
from extractor.text import shorten
from extractor.transcripts.compact import TIGHT, Line, compact, one_line
from extractor.transcripts.grounding import Facts
from extractor.transcripts.signals import is_bare_greeting
from extractor.transcripts.windows import take_window

ALWAYS = "always"
TRIES = 3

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


class PreferenceReader:
    def __init__(self, database: Database, store: PreferenceStore, model: Model) -> None:
        self._database, self.store, self._model = database, store, model

    def read(self, conversation: Conversation, transcript: Transcript, meter: Meter) -> list[Preference]:
        if conversation.user is None or is_bare_greeting(transcript.messages):
            return []
        with self._database.read() as connection:
            known = [
                p
                for p in self.store.of_user(connection, conversation.scope, conversation.user)
                if p.state == "current"
            ]
        listed = "; ".join(one_line(f"{p.subject} ({p.context})") for p in known[-20:])
        note = prompt("known_preferences", known=listed) if known else ""
        spoken = [m.model_copy(update={"tool_calls": [], "reasoning": None}) for m in transcript.messages]
        lines = deque(line for line in compact(spoken, TIGHT, keep_system=False) if line.role != "tool")
        facts, found = Facts(transcript.messages, listed), {}
        while lines:
            window = take_window(lines, self._model.largest_request // 2)
            for item in self._ask(window, note, meter):
                is_users = any(line.number == item.message and line.role == "user" for line in window)
                if (
                    is_users
                    and item.subject.strip()
                    and item.value.strip()
                    and not facts.flaw(item.value, had_example=False)
                ):
                    preference = _preference(item, conversation, transcript)
                    found[preference.id] = preference
        return list(found.values())

    def _ask(self, window: list[Line], note: str, meter: Meter) -> list[_Found]:
        request = Request(prompt("preferences"), "\n".join(map(str, window)), self._answer, note)
        for _ in range(TRIES):
            try:
                items = direct(self._model, meter)(request).get("preferences")
                if isinstance(items, list):
                    return [_Found.model_validate(item) for item in items]
            except (UnusableReplyError, ValidationError):
                continue
        raise UnusableReplyError(f"{self._model.name} gave no usable list of preferences in {TRIES} tries.")

    @functools.cached_property
    def _answer(self) -> type[BaseModel]:
        items = {
            "type": "array",
            "items": _Found.model_json_schema(),
            **({"maxItems": 3} if self._model.profile.is_small else {}),
        }
        return list_answer("preferences", items)


def _preference(item: _Found, conversation: Conversation, transcript: Transcript) -> Preference:
    assert conversation.user
    source, context = transcript.messages[item.message - 1], shorten(item.context, 200)
    if _EVERYWHERE.fullmatch(context.strip(" .")):
        # One request does not become a rule for everything, whatever the model makes of it.
        context = (
            ALWAYS
            if _SAID_IN_GENERAL.search(source.content)
            else f"requests like: {shorten(source.content, 160)}"
        )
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
