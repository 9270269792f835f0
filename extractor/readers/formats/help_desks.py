"""Zendesk, Intercom and Slack, where people write to people and an author's role must be worked out."""

import html
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from extractor.readers.accounting import Doubt, Item, Origin, holds_speech, reported, unknown_kind
from extractor.readers.content import file_placeholders, html_to_text, text_of
from extractor.readers.conversation import assemble, outcome_named
from extractor.readers.formats import JsonReader, JsonRecord, Spool
from extractor.readers.messages import is_message
from extractor.readers.options import ReadOptions
from extractor.readers.speakers import PRIVATE_NOTE, cast_speakers, is_named_agent
from extractor.readers.times import Dates
from extractor.readers.values import (
    Fields,
    as_fields,
    as_flag,
    as_list,
    as_name,
    as_number,
    as_text,
    as_word,
    dig,
    first,
    objects,
    updated,
)
from extractor.records import Message, Outcome, Role
from extractor.records.base import storable

_ZENDESK_ROLES: dict[str, Role] = {"end-user": "user", "agent": "assistant", "admin": "assistant"}
_TICKET_IN_URL = re.compile(r"/tickets/(\d+)")
_NO_ID = "\0"
_AUTOMATION = "-1"  # the author id of triggers and automations
_TICKET_KEYS = ("subject", "status", "satisfaction_rating", "collaborator_ids", "description", "created_at")

_INTERCOM_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "lead", "contact", "visitor"), "user"),
    **dict.fromkeys(("admin", "bot", "team", "operator", "fin", "nobody_admin"), "assistant"),
}
# The middle rating says nothing about whether the case was solved.
_STARS: dict[str, Outcome] = {"1": "failure", "2": "failure", "4": "success", "5": "success"}
_PART_LISTS = ("conversation_parts", "ticket_parts")

_SLACK_STAMP = re.compile(r"\d{9,11}\.\d{1,6}")
_SLACK_POSTS = frozenset(
    {"", "bot_message", "thread_broadcast", "reply_broadcast", "file_share", "me_message"}
)
_SLACK_NOTICES = (
    *("channel_", "group_", "message_", "bot_", "app_", "huddle_", "reminder_", "assistant_app_thread"),
    *("pinned_item", "unpinned_item", "tombstone", "joiner_notification", "slackbot_response"),
)
_ESCAPED = re.compile("&(?:amp|lt|gt);")


class _Part(NamedTuple):
    """What one record says about a ticket. Until roles are known, a comment's `name` is its author's id."""

    origin: Origin
    ticket: Fields
    comments: list[Message]


def _with_files(text: str, files: object, *name_keys: str) -> str:
    return "\n".join(filter(None, [text, *file_placeholders(files, *name_keys)]))


def _posted(role: Role, text: str, author: object, post_id: object, at: datetime | None) -> Message:
    return Message(role=role, content=text, name=as_name(author), id=as_name(post_id), at=at)


class ZendeskReader(JsonReader):
    """Gathers a ticket's comments, details and people from API pages, exports, audits and ticket events."""

    name = "zendesk"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._parts = Spool[_Part]()
        self._people = Spool[tuple[Role, str | None]]()

    def recognises(self, fields: Fields) -> bool:
        has_comments = any("author_id" in comment for comment in _comments_in(fields)[:3])
        is_event = "ticket_id" in fields and ("child_events" in fields or "events" in fields)
        ticket = as_fields(fields.get("ticket")) or fields
        return is_event or has_comments or _is_comment(fields) or _is_ticket(ticket) or _is_user(fields)

    def add(self, record: JsonRecord) -> Iterable[Item]:
        fields = record.fields
        ticket = as_fields(fields.get("ticket")) or fields
        on_ticket = objects([ticket.get(key) for key in ("requester", "submitter", "assignee")])
        for person in [fields, *objects(fields.get("users")), *on_ticket]:
            if (role := _ZENDESK_ROLES.get(as_word(person.get("role")))) and (
                key := as_name(person.get("id"))
            ):
                self._people.add(key, (role, as_name(person.get("name"))))
        comments = [fields] if _is_comment(fields) else _comments_in(fields) or _comments_in(ticket)
        details = {}
        if _is_ticket(ticket):
            details = {key: ticket[key] for key in _TICKET_KEYS if key in ticket}
            details["requester"] = ticket.get("requester_id") or dig(ticket, "requester", "id")
        if details or comments:
            part = _Part(record.origin, details, [_comment(comment, record) for comment in comments])
            self._parts.add(_ticket_id(record, ticket, comments), part)
        return ()

    def finish(self) -> Iterator[Item]:
        for key, part in self._parts.groups():
            yield from reported(part.origin, self._conversation, key)

    def _conversation(self, key: str) -> Iterator[Item]:
        parts = self._parts.all(key)
        ticket = {name: value for part in parts for name, value in part.ticket.items()}
        requester = as_name(ticket.get("requester"))
        listed = [comment for part in parts for comment in part.comments]
        comments = list({comment.id or index: comment for index, comment in enumerate(listed)}.values())
        if all(comment.at for comment in comments):
            comments.sort(key=lambda comment: comment.at.timestamp() if comment.at else 0)
        if not comments:
            cause = "tickets without comments were read as their description alone; export the comments too"
            yield Doubt(parts[0].origin, cause)
            description = text_of(as_text(ticket.get("description")))
            comments = [Message(role="user", name=requester, content=description)]
        authors = (comment.name or "" for comment in comments if comment.role == "user")
        stated = {author: self._stated_role(author, ticket, comments) for author in dict.fromkeys(authors)}
        casting = cast_speakers(stated, self.options.agents)
        if casting.warning and not requester:
            yield Doubt(parts[0].origin, f"{casting.warning}; include=users exports the roles")
        score = dig(ticket, "satisfaction_rating", "score")
        yield assemble(
            [self._spoken(comment, casting.roles) for comment in comments if comment.content],
            id=(comments[0].id and f"comment-{comments[0].id}") if key.startswith(_NO_ID) else key,
            user=requester or next((name for name, role in casting.roles.items() if role == "user"), None),
            fallback_time=Dates().parse(ticket.get("created_at")),
            outcome=outcome_named(as_word(score).removesuffix("_with_comment")),
            title=ticket.get("subject"),
            status=as_word(ticket.get("status")),
        )

    def _stated_role(self, author: str, ticket: Fields, comments: list[Message]) -> Role | None:
        role, name = self._people.last(author) or (None, None)
        requester = as_name(ticket.get("requester"))
        if is_named_agent(self.options.agents, author, name):
            return "assistant"
        if author == requester:
            return "user"
        if role:
            return role
        if any(comment.role == "system" and comment.name == author for comment in comments):
            return "assistant"  # Only agents can write private notes.
        if author in map(as_name, as_list(ticket.get("collaborator_ids"))):
            return "user"
        return "assistant" if requester or author == _AUTOMATION else None

    def _spoken(self, comment: Message, roles: dict[str, Role]) -> Message:
        if comment.role == "system":
            return updated(comment, name=None, content=PRIVATE_NOTE + comment.content)
        _, name = self._people.last(comment.name or "") or (None, comment.name)
        return updated(comment, role=roles[comment.name or ""], name=storable(name))


def _is_comment(fields: Fields) -> bool:
    has_body = any(key in fields for key in ("body", "html_body", "plain_body"))
    return has_body and "author_id" in fields and any(key in fields for key in ("public", "html_body", "via"))


def _is_ticket(fields: Fields) -> bool:
    has_requester = "requester_id" in fields or isinstance(fields.get("requester"), dict)
    return has_requester and any(key in fields for key in ("subject", "description", "comments"))


def _is_user(fields: Fields) -> bool:
    has_role = as_word(fields.get("role")) in _ZENDESK_ROLES
    return has_role and {"id", "name"} <= fields.keys() and not is_message(fields)


def _comments_in(fields: Fields) -> list[Fields]:
    events = objects(first(fields, "events", "child_events"))
    shared = {
        "author_id": first(fields, "author_id", "updater_id"),
        "created_at": first(fields, "created_at", "timestamp"),
    }
    comments = [event for event in events if as_word(first(event, "event_type", "type")).endswith("comment")]
    return objects(fields.get("comments")) or [{**shared, **comment} for comment in comments]


def _comment(fields: Fields, record: JsonRecord) -> Message:
    """Until the roles are known, a public comment is a `user` message and a private one a `system` one."""
    record.account_for(fields, [], "body", "html_body", "plain_body", "via")
    text = text_of(as_text(fields.get("body"))) or html_to_text(as_text(fields.get("html_body")))
    text = text or as_text(fields.get("plain_body")).replace("&nbsp;", " ").strip()
    role: Role = "system" if as_flag(fields.get("public")) is False else "user"
    text = _with_files(text, fields.get("attachments"), "file_name")
    author = fields.get("author_id") or dig(fields, "author", "id")
    return _posted(role, text, author, fields.get("id"), record.dates.parse(fields.get("created_at")))


def _ticket_id(record: JsonRecord, ticket: Fields, comments: list[Fields]) -> str:
    """A page of comments names its ticket only in its links, if at all."""
    fields = record.fields
    stated = ticket.get("id") if _is_ticket(ticket) else fields.get("ticket_id")
    if found := as_name(stated or (comments and comments[0].get("ticket_id")) or None):
        return found
    links = [fields.get("next_page"), fields.get("previous_page"), *as_fields(fields.get("links")).values()]
    if in_link := _TICKET_IN_URL.search(" ".join(map(as_text, links))):
        return in_link[1]
    position = record.array if _is_comment(fields) else (record.origin.line, record.origin.item)
    return f"{_NO_ID}{record.origin.file} {position}"


class IntercomReader(JsonReader):
    """A record of its API or a webhook is a conversation: an opening message, and then its parts."""

    name = "intercom"

    def recognises(self, fields: Fields) -> bool:
        fields = _conversation_in(fields)
        has_opening = "author" in as_fields(first(fields, "source", "conversation_message"))
        return has_opening or any(key in fields for key in _PART_LISTS)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = _conversation_in(record.fields)
        opening = as_fields(first(fields, "source", "conversation_message"))
        listing = first(fields, *_PART_LISTS)
        parts = objects(listing) or objects(first(as_fields(listing), *_PART_LISTS))
        total = dig(listing, "total_count")
        if listing is None:
            record.doubt(
                "a list of conversations holds only their first messages; retrieve each one by its id"
            )
        if isinstance(total, int) and total > len(parts):
            cause = f"only {len(parts)} of this conversation's {total} parts are in the file"
            yield record.origin.warning(cause)
        parts = [{"created_at": fields.get("created_at"), **opening}, *parts]
        contacts = objects(dig(fields, "contacts", "contacts") or fields.get("contacts"))
        rating = as_number(dig(fields, "conversation_rating", "rating"))
        yield assemble(
            [message for part in parts if (message := _intercom_message(part, record))],
            id=fields.get("id"),
            user=contacts[0].get("id") if contacts else dig(fields, "user", "id"),
            fallback_time=record.dates.parse(fields.get("created_at")),
            outcome=_STARS.get(as_name(rating) or ""),
            title=html_to_text(as_text(fields.get("title") or opening.get("subject"))),
            status=as_word(fields.get("state")),
            rating=rating,
        )


def _conversation_in(fields: Fields) -> Fields:
    return as_fields(dig(fields, "data", "item") or fields.get("conversation")) or fields


def _intercom_message(part: Fields, record: JsonRecord) -> Message | None:
    """The part as a message, or None for an event without words, such as an assignment."""
    record.account_for(part, [], "body", "subject", "assigned_to", "event_details")
    body = as_text(part.get("body"))
    # With display_as=plaintext the body has no tags, and its line breaks count.
    text = html_to_text(body) if "<" in body and ">" in body else body.strip()
    if not (text := _with_files(text, part.get("attachments"), "name")):
        return None
    role = _INTERCOM_ROLES.get(as_word(dig(part, "author", "type")))
    if as_word(part.get("part_type")).startswith(("note", "conversation_summary")):
        role = "system"
        text = PRIVATE_NOTE + text
    if role is None:
        record.doubt("a part's author is of no known type, so the part was kept as a system note")
        role = "system"
    return _posted(
        role, text, dig(part, "author", "name"), part.get("id"), record.dates.parse(part.get("created_at"))
    )


class _Post(NamedTuple):
    origin: Origin
    author: str
    is_bot: bool
    message: Message


class SlackReader(JsonReader):
    """Each thread is a conversation, across files. A file's messages outside threads make one more."""

    name = "slack"
    takes_messages = True

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._posts = Spool[_Post]()

    def recognises(self, fields: Fields) -> bool:
        post = next(iter(objects(fields.get("messages"))), fields)
        has_author = any(key in post for key in ("user", "bot_id", "subtype"))
        return has_author and isinstance(post.get("ts"), str) and bool(_SLACK_STAMP.fullmatch(post["ts"]))

    def add(self, record: JsonRecord) -> Iterable[Item]:
        for post in objects(record.fields.get("messages")) or [record.fields]:
            subtype = as_text(post.get("subtype"))
            if subtype in _SLACK_POSTS:
                self._add_post(post, record)
            elif not subtype.startswith(_SLACK_NOTICES) and holds_speech(post):
                record.doubt(unknown_kind("message", subtype))
        return ()

    def finish(self) -> Iterator[Item]:
        for key, post in self._posts.groups():
            yield from reported(post.origin, self._conversation, key)

    def _add_post(self, post: Fields, record: JsonRecord) -> None:
        # An app may say everything in its blocks or attachments.
        in_blocks = _texts_in([post.get("blocks"), post.get("attachments")])
        text = (as_text(post.get("text")) or "\n".join(in_blocks)).strip()
        text = _with_files(
            _ESCAPED.sub(lambda found: html.unescape(found[0]), text), post.get("files"), "name", "title"
        )
        author = as_name(first(post, "user", "bot_id", "username")) or ""
        name = first(as_fields(post.get("user_profile")), "real_name", "name") or post.get("username")
        name = name or dig(post, "bot_profile", "name") or author
        # The real role is set once the whole thread is known.
        message = _posted("user", text, name, post.get("ts"), record.dates.parse(post.get("ts")))
        record.account_for(post, [message], "text", "blocks", "root", "user_profile", "bot_profile")
        is_bot = bool(post.get("bot_id")) or post.get("subtype") == "bot_message"
        if message.content:
            key = as_name(post.get("thread_ts")) or f"file {record.origin.file}"
            self._posts.add(key, _Post(record.origin, author, is_bot, message))

    def _conversation(self, key: str) -> Iterator[Item]:
        by_stamp = {post.message.id or "": post for post in self._posts.all(key)}
        posts = [by_stamp[stamp] for stamp in sorted(by_stamp)]
        stated = {post.author: self._stated_role(post) for post in posts}
        if "assistant" in stated.values():
            stated = {author: role or "user" for author, role in stated.items()}
        casting = cast_speakers(stated, self.options.agents)
        if casting.warning:
            yield Doubt(posts[0].origin, casting.warning)
        yield assemble(
            [updated(post.message, role=casting.roles[post.author]) for post in posts],
            id=posts[0].message.id if key.startswith("file ") else key,
            user=next((author for author, role in casting.roles.items() if role == "user"), None),
        )

    def _stated_role(self, post: _Post) -> Role | None:
        agents = self.options.agents
        is_agent = is_named_agent(agents, post.author, post.message.name) if agents else post.is_bot
        return "assistant" if is_agent else None


def _texts_in(value: object) -> Iterator[str]:
    for member in as_list(value):
        yield from _texts_in(member)
    for key, member in as_fields(value).items():
        if key in ("pretext", "title", "text", "value") and isinstance(member, str):
            yield member
        elif key != "accessory":
            yield from _texts_in(member)
