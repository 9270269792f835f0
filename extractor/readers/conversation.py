"""The native record, and the one place where readers put a `Transcript` together."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import pairwise

from pydantic import ValidationError

from extractor.errors import InputError, describe_invalid
from extractor.readers.envelopes import TIME_KEYS
from extractor.readers.messages import MessageDecoder
from extractor.readers.outcomes import outcome_named
from extractor.readers.owners import owner_warnings, stated_user
from extractor.readers.times import Dates
from extractor.readers.values import as_fields, as_name, first, objects
from extractor.records import Message, Outcome, Transcript
from extractor.text.strings import printable

log = logging.getLogger(__name__)

_TAKING_TURNS = {("user", "system"), ("system", "user")}


def decode_conversation(record: Mapping[str, object]) -> Transcript:
    """Decode `{id?, messages, scope?, user?, ended_at?, outcome?, metadata?}`.

    `user` may also be spelt `user_id`, `userId` or `customer_id`. Another field that looks like an owner or
    a tenant is logged once. Raises `InputError` naming the field or message that cannot be used.
    """
    if not isinstance(record, Mapping):
        raise InputError(f"a conversation must be an object with messages, not {type(record).__name__}")
    transcript = decode_record(record, Dates())
    for warning in owner_warnings(record):
        _log_once(warning)
    return transcript


@lru_cache(maxsize=256)
def _log_once(warning: str) -> None:
    log.warning("%s", printable(warning))


def decode_record(record: Mapping[str, object], dates: Dates) -> Transcript:
    if record.get("messages") is None:
        raise InputError("the conversation has no messages; put them in a list named messages")
    dates.learn(first(item, *TIME_KEYS) for item in objects(record["messages"]))
    dates.learn([record.get("ended_at")])
    return with_messages(record, MessageDecoder(dates).decode(record["messages"]), dates)


def with_messages(record: Mapping[str, object], messages: list[Message], dates: Dates) -> Transcript:
    """The transcript of a native record whose messages have already been decoded."""
    try:
        ended_at = dates.parse(record.get("ended_at"))
    except InputError as error:
        raise InputError(f"ended_at: {error}") from error
    metadata = record.get("metadata") or {}
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata must be an object, not {type(metadata).__name__}")
    try:
        return Transcript(
            messages=messages,
            id=_name("id", record.get("id")),
            scope=_name("scope", record.get("scope")),
            user=_name("user", stated_user(record)),
            ended_at=ended_at or last_time(messages),
            outcome=_outcome(record.get("outcome")),
            metadata=dict(metadata),
        )
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from None


def assemble(
    messages: list[Message],
    *,
    id: object,
    user: object = None,
    scope: object = None,
    fallback_time: datetime | None = None,
    outcome: Outcome | None = None,
    **metadata: object,
) -> Transcript:
    """A transcript that ends at its last message's time.

    `fallback_time` serves only where no message has a time, since even a rename moves an app's `updated_at`.
    """
    return Transcript(
        messages=messages,
        id=as_name(id),
        user=as_name(user),
        scope=as_name(scope),
        ended_at=last_time(messages) or fallback_time,
        outcome=outcome,
        metadata={key: value for key, value in metadata.items() if value not in (None, "", [], {})},
    )


def last_time(messages: Sequence[Message]) -> datetime | None:
    return next((message.at for message in reversed(messages) if message.at), None)


def is_blank(message: Message) -> bool:
    """Whether the message says nothing. A tool's result is never blank, since it answers its call."""
    return message.role != "tool" and not (message.content.strip() or message.tool_calls or message.reasoning)


def with_system_as_agent(messages: list[Message]) -> list[Message]:
    """Dialogue corpora call the agent `system`. Take it so where `user` and `system` strictly alternate."""
    roles = [message.role for message in messages]
    if len(roles) < 4 or set(pairwise(roles)) != _TAKING_TURNS:
        return messages
    return [m.model_copy(update={"role": "assistant"}) if m.role == "system" else m for m in messages]


def _name(key: str, value: object) -> str | None:
    if isinstance(value, Mapping):
        value = first(as_fields(value), "id", "$oid") or value
    # Dropping an odd scope or user would file the conversation where others can see it.
    if isinstance(value, bool | Mapping | list | tuple):
        raise InputError(f"{key} must be text or a number, not {type(value).__name__}")
    return as_name(value)


def _outcome(value: object) -> Outcome | None:
    outcome = outcome_named(value)
    if outcome is None and value not in (None, ""):
        raise InputError("outcome must be success, partial, failure or unknown")
    return outcome
