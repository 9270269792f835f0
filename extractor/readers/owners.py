"""Whose conversation a record is. One without an owner is shown whole to everyone, and `forget` misses it."""

import re
from collections.abc import Iterator, Mapping

from extractor.readers.values import (
    Fields,
    as_fields,
    as_name,
    first,
    objects,
    snake_case,
    snake_keys,
    unwrap_json,
)

USER_FIELDS = (
    *("user", "user_id", "userid", "user_uuid", "end_user", "end_user_id", "enduser_id"),
    *("customer_id", "requester_id", "visitor_id", "safety_identifier"),
)

_IDENTIFIER = r"(?:_?(?:id|uuid|guid|key|name|email|number|no|ref|slug))?"
_LIKE_A_USER = re.compile(
    r"(?:\w+_)?(?:user|owner|customer|client|member|patient|student|visitor|contact|requester|caller|person"
    rf"|subscriber|uid|distinct_id|created_by){_IDENTIFIER}|(?:author_|sender_)?e_?mail|(?:author|sender)_id"
)
_LIKE_A_TENANT = re.compile(
    rf"(?:\w+_)?(?:tenant|org|organi[sz]ation|workspace|company|account|team|namespace|scope){_IDENTIFIER}"
)


def stated_user(record: Fields) -> object:
    """The owner under any usual spelling, such as `user_id` or `userId`, on the record or its messages."""
    fields = snake_keys(record)
    if (user := first(fields, *USER_FIELDS)) is not None:
        return user
    if "model" in fields and (user := _metadata(fields).get("user_id")):  # an Anthropic request
        return user
    asked = (message for message in objects(fields.get("messages")) if message.get("role") == "user")
    users = {as_name(first(message, "user_id", "userId")) for message in asked} - {None}
    return users.pop() if len(users) == 1 else None


def owner_warnings(record: Fields) -> list[str]:
    """A warning for each field that seems to name an owner or a tenant while the record has none."""
    fields = snake_keys(record)
    beside = {**{f"metadata.{key}": value for key, value in _metadata(fields).items()}, **record}
    return list(
        unread_owners(beside, has_user=stated_user(record) is not None, has_scope=bool(fields.get("scope")))
    )


def unread_owners(
    fields: Fields, *, has_user: bool, has_scope: bool, remedy: str = "put it in a field named {part}"
) -> Iterator[str]:
    """A warning for each field that looks like the missing user or scope.

    `remedy` says how to supply the `{part}`, which is `user` or `scope`, from the field `{name}`.
    """
    for name, value in fields.items():
        key = snake_case(str(name))
        if len(str(name)) > 60 or not _is_identifier(value):
            continue
        if not has_user and _LIKE_A_USER.fullmatch(key):
            yield (
                f"{name} looks like an owner but is not read as one, so the conversation is shown to every "
                f"user; if it is one, {remedy.format(part='user', name=name)}"
            )
        elif not has_scope and _LIKE_A_TENANT.fullmatch(key):
            yield (
                f"{name} looks like a tenant but is not read as one, so it does not keep conversations "
                f"apart; if it is one, {remedy.format(part='scope', name=name)}"
            )


def _metadata(fields: Fields) -> Fields:
    return as_fields(unwrap_json(fields.get("metadata")))


def _is_identifier(value: object) -> bool:
    return as_name(first(value, "id", "name", "email") if isinstance(value, Mapping) else value) is not None
