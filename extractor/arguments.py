"""Turn what callers pass into records, with errors that name the argument."""

import asyncio
import functools
import logging
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, Concatenate, ParamSpec, TypedDict, TypeVar

from extractor.errors import InputError
from extractor.readers import ReadProblem
from extractor.readers.conversation import decode_conversation
from extractor.readers.messages import decode_messages
from extractor.records import EpisodeState, Filters, Outcome, Report, Transcript, utc_now
from extractor.records.base import storable, validated
from extractor.records.knowledge import Lesson

Messages = Iterable[Any]
"""LangChain messages, OpenAI-style dicts, or (role, text) pairs."""
Conversations = Iterable[Transcript | Mapping[str, Any] | ReadProblem]

Owner = TypeVar("Owner")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_LONGEST_SECONDS = timedelta(days=36_500).total_seconds()

NOT_GIVEN: Any = ...
"""The default of an argument for which None would be a mistake."""

log = logging.getLogger(__name__)


class About(TypedDict, total=False):
    """What may be said of a conversation beside its messages."""

    conversation_id: str | None
    scope: str | None
    user: str | None
    ended_at: datetime | None
    outcome: Outcome | None
    metadata: Mapping[str, Any] | None


class Where(TypedDict, total=False):
    """Filters. `since` (inclusive) and `until` (exclusive) go by when it happened."""

    outcome: Outcome | Iterable[Outcome] | None
    tags: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    since: datetime | None
    until: datetime | None


class Listing(Where, total=False):
    """`scope` is "default" unless given; None spans every scope."""

    scope: str | None
    user: str | None
    conversation_id: str | None
    state: EpisodeState | Iterable[EpisodeState] | None
    approved: bool | None


def async_twin(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Coroutine[Any, Any, Result]]:
    """The same implementation on a thread, so that the two cannot drift apart."""

    @functools.wraps(method)
    async def twin(owner: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        bound: Callable[..., Result] = getattr(owner, method.__name__)
        return await asyncio.to_thread(bound, *args, **kwargs)

    twin.__name__ = f"a{method.__name__}"
    return twin


def check_keywords(given: Mapping[str, object], allowed: Any) -> None:
    if unknown := given.keys() - allowed.__optional_keys__:
        raise TypeError(
            f"Unexpected argument {min(unknown)!r}; choose from "
            f"{', '.join(sorted(allowed.__optional_keys__))}."
        )


def to_transcript(messages: Messages | Transcript, about: About) -> Transcript:
    check_keywords(about, About)
    given: dict[str, Any] = {name: value for name, value in about.items() if value is not None}
    if "conversation_id" in given:
        given["id"] = given.pop("conversation_id")
    given |= {name: str(given[name]) for name in ("id", "user") if name in given}
    if isinstance(messages, Transcript):
        return validated(Transcript, **(vars(messages) | given))
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InputError(f"messages must be a list of messages, not {type(messages).__name__}.")
    return validated(Transcript, messages=decode_messages(messages), **given)


def to_transcripts(conversations: Conversations, scope: str) -> Iterator[Transcript | Report]:
    """A record that cannot be read becomes a failed report, and the rest goes on."""
    validated(Filters, scope=scope)
    for number, item in enumerate(conversations, 1):
        if isinstance(item, ReadProblem):
            if item.is_warning:
                log.warning("%s", item)
            else:
                yield Report(conversation_id=item.place, scope=scope, status="failed", reason=item.cause)
            continue
        try:
            if not isinstance(item, Transcript | Mapping):
                raise InputError("a conversation must be a dict with `messages`")
            transcript = item if isinstance(item, Transcript) else decode_conversation(item)
        except InputError as error:
            yield Report(conversation_id=f"item {number}", scope=scope, status="failed", reason=str(error))
        else:
            within = transcript.scope or scope
            if transcript.messages:
                yield transcript.model_copy(update={"scope": within})
            else:  # Exports often hold chats that were opened and never used.
                yield Report(
                    conversation_id=transcript.identity, scope=within, status="skipped", reason="It is empty."
                )


def to_filters(where: Where, allowed: Any, **fixed: object) -> Filters:
    check_keywords(where, allowed)
    given: dict[str, Any] = {
        name: value for name, value in where.items() if value is not None or name == "scope"
    }
    given |= to_ids(**{name: given[name] for name in ("user", "conversation_id") if name in given})
    for name, plural in (("outcome", "outcomes"), ("state", "states"), ("tags", "tags")):
        if name in given:
            value = given.pop(name)
            is_many = isinstance(value, Iterable) and not isinstance(value, str)
            given[plural] = tuple(value) if is_many else (value,)
    return validated(Filters, **given, **fixed)


def to_period(value: timedelta | float | None, name: str) -> timedelta | None:
    """A number counts seconds."""
    if value is None:
        return None
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not (isinstance(seconds, int | float) and 0 <= seconds <= _LONGEST_SECONDS):
        raise InputError(f"{name} must be a timedelta or a number of seconds, from zero to a hundred years.")
    return timedelta(seconds=seconds)


def to_cutoffs(
    keep_transcripts: timedelta | None, keep_episodes: timedelta | None
) -> tuple[datetime | None, datetime | None]:
    """The moments before which transcripts, and whole conversations, are dropped."""
    transcripts = to_period(keep_transcripts, "keep_transcripts")
    episodes = to_period(keep_episodes, "keep_episodes")
    if transcripts is None and episodes is None:
        raise InputError("Say how long to keep transcripts, episodes or both.")
    now = utc_now()
    return None if transcripts is None else now - transcripts, None if episodes is None else now - episodes


def to_ids(**ids: object) -> dict[str, str | None]:
    """Ids are often integers or UUIDs in the caller's program."""
    return {name: None if value is None else storable(str(value)) for name, value in ids.items()}


def to_given_ids(**ids: object) -> dict[str, str | None]:
    """As `to_ids`, with None for what was left out. A None that was passed is a variable that nobody set."""
    if unset := [name for name, value in ids.items() if value is None]:
        raise InputError(f"{unset[0]} is None, so nothing was done. Give a value, or leave the argument out.")
    return to_ids(**{name: None if value is NOT_GIVEN else value for name, value in ids.items()})


def to_lesson_ids(lessons: Iterable[Lesson | str] | Lesson | str) -> list[str]:
    given = [lessons] if isinstance(lessons, Lesson | str) else lessons
    return [lesson if isinstance(lesson, str) else lesson.id for lesson in given]
