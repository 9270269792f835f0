"""From messages to a `Transcript`: the native record, its owner and its outcome."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import pairwise

from extractor.errors import InputError
from extractor.readers.messages import MessageDecoder, decode_messages, updated
from extractor.readers.times import Dates
from extractor.readers.values import Fields, as_name, json_fields, objects, pick, snake_case, snake_keys
from extractor.records import Message, Outcome, ToolCall, Transcript
from extractor.records.base import digest, validated
from extractor.text.strings import printable

log = logging.getLogger(__name__)

RECORD_TIMES = ("ended_at", "updated_at", "created_at", "timestamp", "created", "date")
"""All but the first serve only where no message has a time."""

USER_FIELDS = (
    *("user", "user_id", "userid", "user_uuid", "end_user", "end_user_id", "enduser_id"),
    *("customer_id", "requester_id", "visitor_id", "safety_identifier"),
)

_IDENTIFIER = r"(?:_?(?:id|uuid|guid|key|name|email|number|no|ref|slug))?"
_USERS = "user|owner|customer|client|member|patient|student|visitor|contact|requester|caller|person"
_TENANTS = "tenant|org|organi[sz]ation|workspace|company|account|team|namespace|scope"
_SENDERS = "(?:author_|sender_)?e_?mail|(?:author|sender)_id"
_LOOKALIKES = {
    "user": re.compile(
        rf"(?:\w+_)?(?:{_USERS}|subscriber|uid|distinct_id|created_by){_IDENTIFIER}|{_SENDERS}"
    ),
    "scope": re.compile(rf"(?:\w+_)?(?:{_TENANTS}){_IDENTIFIER}"),
}
_UNREAD = {
    "user": "looks like an owner but is not read as one, so the conversation is shown to every user",
    "scope": "looks like a tenant but is not read as one, so it does not keep conversations apart",
}

_WORDS: dict[Outcome, str] = {
    "success": "success successful succeeded resolved pass passed correct good positive satisfied thumbs_up",
    "partial": "partial partially_resolved partially_correct",
    "failure": "failure failed fail unresolved unsuccessful incorrect bad negative unsatisfied thumbs_down",
    "unknown": "unknown",
}
_OUTCOMES = {word: outcome for outcome, words in _WORDS.items() for word in words.split()}

_YES_OR_NO_SCORES = frozenset(
    {"success", "task_success", "resolved", "correct", "correctness", "passed", "pass", "task_completed"}
    | {"goal_achieved", "thumbs", "thumbs_up", "user_thumbs", "helpful", "outcome"}
)
# For these, a 1 could mean yes or the worst of five stars, so only words and booleans count.
_OPINION_SCORES = frozenset(
    {"user_feedback", "feedback", "user_score", "user_rating", "rating", "satisfaction", "helpfulness"}
)


def decode_conversation(record: Mapping[str, object]) -> Transcript:
    """Decode `{id?, messages, scope?, user?, ended_at?, outcome?, metadata?}`.

    `user` may also be spelt `user_id`, `userId` or `customer_id`. Another field that looks like an owner or
    a tenant is logged once. Raises `InputError` naming the field or message that cannot be used.
    """
    transcript = decode_record(record, Dates())
    for warning in owner_warnings(record):
        _log_once(warning)
    return transcript


@lru_cache(maxsize=256)
def _log_once(warning: str) -> None:
    log.warning("%s", printable(warning))


def decode_record(record: object, dates: Dates) -> Transcript:
    if not isinstance(record, Mapping):
        raise InputError(f"a conversation must be an object with messages, not {type(record).__name__}")
    if record.get("messages") is None:
        raise InputError("the conversation has no messages; put them in a list named messages")
    dates.learn(map(record.get, RECORD_TIMES))
    return with_messages(record, MessageDecoder(dates).decode(record["messages"]), dates)


def with_messages(record: Mapping[str, object], messages: list[Message], dates: Dates) -> Transcript:
    """The transcript of a native record whose messages have already been decoded."""
    key = "ended_at" if last_time(messages) else next(filter(record.get, RECORD_TIMES), "ended_at")
    try:
        ended_at = dates.parse(record.get(key)) or last_time(messages)
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    if not isinstance(metadata := record.get("metadata") or {}, Mapping):
        raise InputError(f"metadata must be an object, not {type(metadata).__name__}")
    named = {"id": record.get("id"), "scope": record.get("scope"), "user": stated_user(record)}
    fields = {key: _name(key, value) for key, value in named.items()} | {"messages": messages}
    if (outcome := outcome_named(stated := pick(record, "outcome"))) is None and stated is not None:
        raise InputError("outcome must be success, partial, failure or unknown")
    return validated(Transcript, **fields, ended_at=ended_at, outcome=outcome, metadata=metadata)


def assemble(
    messages: list[Message],
    id: object,
    *,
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
        metadata=filled(**metadata),
    )


def last_time(messages: Sequence[Message]) -> datetime | None:
    return next((message.at for message in reversed(messages) if message.at), None)


def path_to(leaf: str | None, parents: Mapping[str | None, str | None]) -> list[str | None]:
    """The ids from a tree's root down to `leaf`. It ends early at a missing link or a loop."""
    path: dict[str | None, None] = {}
    while leaf in parents and leaf not in path:
        path[leaf] = None
        leaf = parents[leaf]
    return list(reversed(path))


def is_blank(message: Message) -> bool:
    """Whether the message says nothing. A tool's result is never blank, since it answers its call."""
    return message.role != "tool" and not (message.content.strip() or message.tool_calls or message.reasoning)


def without_blanks(messages: Iterable[Message]) -> list[Message]:
    return [message for message in messages if not is_blank(message)]


def _name(key: str, value: object) -> str | None:
    value = (isinstance(value, Mapping) and pick(value, "id", "$oid")) or value
    # Dropping an odd scope or user would file the conversation where others can see it.
    if isinstance(value, bool | Mapping | list | tuple):
        raise InputError(f"{key} must be text or a number, not {type(value).__name__}")
    return as_name(value)


def stated_user(record: Fields) -> object:
    """The owner under any usual spelling, such as `user_id` or `userId`, on the record or its messages."""
    fields = snake_keys(record)
    if (user := pick(fields, *USER_FIELDS)) is not None:
        return user
    if "model" in fields and (user := pick(json_fields(fields.get("metadata")), "user_id")):
        return user  # Anthropic's API
    asked = (message for message in objects(fields.get("messages")) if message.get("role") == "user")
    users = {as_name(pick(message, "user_id", "userId")) for message in asked} - {None}
    return users.pop() if len(users) == 1 else None


def owner_warnings(record: Fields) -> list[str]:
    """A warning for each field that seems to name an owner or a tenant while the record has none."""
    fields = snake_keys(record)
    metadata = json_fields(fields.get("metadata"))
    beside = {**{f"metadata.{key}": value for key, value in metadata.items()}, **record}
    known = {"user": stated_user(record) is not None, "scope": bool(fields.get("scope"))}
    return list(unread_owners(beside, "put it in a field named {part}", **known))


def unread_owners(fields: Fields, remedy: str, **is_known: bool) -> Iterator[str]:
    """A warning for each field that looks like the `user` or the `scope`, unless that part is known.

    `remedy` says how to supply the `{part}` from the field `{name}`.
    """
    for name, value in fields.items():
        identifier = as_name(pick(value, "id", "name", "email") if isinstance(value, Mapping) else value)
        for part, pattern in _LOOKALIKES.items() if identifier and len(str(name)) <= 60 else ():
            if not is_known.get(part) and pattern.fullmatch(snake_case(str(name))):
                yield f"{name} {_UNREAD[part]}; if it is one, {remedy.format(part=part, name=name)}"


def outcome_named(value: object) -> Outcome | None:
    if isinstance(value, bool):
        return "success" if value else "failure"
    word = snake_case(value) if isinstance(value, str) else ""
    return outcome_named(word == "true") if word in ("true", "false") else _OUTCOMES.get(word)


def outcome_of_scores(scores: Iterable[tuple[str, object]]) -> Outcome | None:
    """What the scores that judge the whole result agree on. Toxicity, latency and the like do not count."""
    verdicts = {
        outcome_named(value == 1 if key in _YES_OR_NO_SCORES and value in (0, 1) else value)
        for name, value in scores
        if (key := snake_case(name)) in _YES_OR_NO_SCORES | _OPINION_SCORES
    } - {None}
    return verdicts.pop() if len(verdicts) == 1 else None


def join_steps(messages: Sequence[Message]) -> list[Message]:
    """Rejoin an assistant turn that a log wrote in pieces: its reasoning, then its text, then its calls."""
    joined: list[Message] = []
    for message in without_blanks(without_repeated_calls(messages)):
        before = joined[-1] if joined else None
        is_same_turn = before and before.role == message.role == "assistant"
        if not (before and is_same_turn) or (message.content and (before.content or before.tool_calls)):
            joined.append(message)
            continue
        joined[-1] = updated(
            before,
            content=before.content or message.content,
            reasoning="\n".join(filter(None, (before.reasoning, message.reasoning))) or None,
            tool_calls=[*before.tool_calls, *message.tool_calls],
            at=message.at or before.at,
        )
    return decode_messages(joined)  # Decoding names each result after its call.


def without_repeated_calls(messages: Sequence[Message]) -> list[Message]:
    """Drop the calls that were logged twice.

    Some models give every call the same id, so a repeat is dropped only if it has no result of its own.
    """
    results = Counter(message.tool_call_id for message in messages if message.role == "tool")
    seen: Counter[str] = Counter()

    def is_new(call: ToolCall) -> bool:
        seen[key := digest(call.id, call.name, call.arguments)] += 1
        return not call.id or None in results or seen[key] <= max(results[call.id], 1)

    kept = []
    for message in messages:
        if (own := list(filter(is_new, message.tool_calls))) == message.tool_calls:
            kept.append(message)
        elif not is_blank(rest := updated(message, tool_calls=own)):
            kept.append(rest)
    return kept


def with_system_as_agent(messages: list[Message]) -> list[Message]:
    """Dialogue corpora call the agent `system`. Take it so where `user` and `system` strictly alternate."""
    pairs = set(pairwise(message.role for message in messages))
    if len(messages) < 4 or pairs != {("user", "system"), ("system", "user")}:
        return messages
    return [updated(m, role="assistant") if m.role == "system" else m for m in messages]


def filled(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}
