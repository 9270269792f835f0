"""Check a transcript's size, and take out what must not be stored."""

from collections.abc import Sequence

import orjson

from extractor.errors import InputError, TooLargeError
from extractor.privacy.redact import Redactor
from extractor.records import DEFAULT_SCOPE, Message, Transcript
from extractor.records.base import digest
from extractor.records.conversation import conversation_key
from extractor.text.injected import without_injected

MAX_CHARACTERS = 20_000_000
MAX_MESSAGES = 100_000


def identified(raw: Transcript) -> Transcript:
    """The id is fixed before redaction, which could make two conversations look the same."""
    return raw.model_copy(update={"id": raw.identity, "scope": raw.scope or DEFAULT_SCOPE})


def key_of(transcript: Transcript) -> str:
    return conversation_key(transcript.scope or DEFAULT_SCOPE, transcript.identity)


def as_said(raw: Transcript) -> Transcript:
    """Without what memory itself had put into the prompt."""
    if not raw.messages:
        raise InputError(f"Conversation {raw.id} has no messages.")
    check_size(raw, characters(raw.messages))
    return raw.model_copy(update={"messages": [kept for m in raw.messages if (kept := without_injected(m))]})


def redacted(said: Transcript, redactor: Redactor) -> Transcript:
    redactor.learn(said.messages, said.metadata)
    messages = redactor.messages(said.messages)
    return said.model_copy(update={"messages": messages, "metadata": redactor.value(said.metadata)})


def content_hash(clean: Transcript) -> str:
    return digest(clean.spoken(), clean.user, clean.ended_at, clean.outcome, clean.metadata)


def characters(messages: Sequence[Message]) -> int:
    arguments = sum(len(orjson.dumps(call.arguments)) for m in messages for call in m.tool_calls)
    return arguments + sum(len(m.content) + len(m.reasoning or "") for m in messages)


def check_size(transcript: Transcript, in_messages: int) -> None:
    size = in_messages + len(orjson.dumps(transcript.metadata))
    if size > MAX_CHARACTERS or len(transcript.messages) > MAX_MESSAGES:
        raise TooLargeError(
            f"Conversation {transcript.id} has {size:,} characters in {len(transcript.messages):,} messages; "
            f"the limit is {MAX_CHARACTERS:,} in {MAX_MESSAGES:,}. Split it."
        )
