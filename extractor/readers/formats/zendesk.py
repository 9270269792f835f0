"""Zendesk's tickets, comments and users."""

import re
from collections.abc import Iterator

from extractor.readers.accounting import Doubt, Item, Origin, reported
from extractor.readers.content import html_to_text, text_of, with_files
from extractor.readers.conversation import assemble, outcome_named
from extractor.readers.formats import UNNAMED, JsonReader, JsonRecord, Spool
from extractor.readers.messages import is_message, updated
from extractor.readers.options import ReadOptions
from extractor.readers.speakers import PRIVATE_NOTE, cast_speakers, is_named_agent
from extractor.readers.times import Dates
from extractor.readers.values import (
    Fields,
    as_fields,
    as_flag,
    as_list,
    as_name,
    as_text,
    as_word,
    objects,
    pick,
)
from extractor.records import Message, Role
from extractor.records.base import EPOCH, storable

_ROLES: dict[str, Role] = {"end-user": "user", "agent": "assistant", "admin": "assistant"}
_TICKET_IN_URL = re.compile(r"/tickets/(\d+)")
_AUTOMATION = "-1"  # the author id of triggers and automations


class ZendeskReader(JsonReader):
    """Gathers a ticket's comments, details and people from API pages, exports, audits and ticket events."""

    name = "zendesk"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._parts = Spool[tuple[Origin, Fields, list[Message]]]()
        """What each record says of a ticket. Until roles are known, a comment's `name` is its author's id."""
        self._people = Spool[tuple[Role, str | None]]()

    def recognises(self, fields: Fields) -> bool:
        has_comments = any("author_id" in comment for comment in _comments_in(fields)[:3])
        is_event = "ticket_id" in fields and ("child_events" in fields or "events" in fields)
        ticket = as_fields(fields.get("ticket")) or fields
        return is_event or has_comments or _is_comment(fields) or _is_ticket(ticket) or _is_user(fields)

    def add(self, record: JsonRecord) -> None:
        fields = record.fields
        ticket = as_fields(fields.get("ticket")) or fields
        on_ticket = map(ticket.get, ("requester", "submitter", "assignee"))
        for person in objects([fields, *on_ticket]) + objects(fields.get("users")):
            if (key := as_name(person.get("id"))) and (role := _ROLES.get(as_word(person.get("role")))):
                self._people.add(key, (role, as_name(person.get("name"))))
        comments = [fields] if _is_comment(fields) else _comments_in(fields) or _comments_in(ticket)
        details = {**ticket, "comments": None} if _is_ticket(ticket) else {}
        if details or comments:
            part = (record.origin, details, [_comment(comment, record) for comment in comments])
            self._parts.add(_ticket_id(record, details, comments), part)

    def finish(self) -> Iterator[Item]:
        for key, (origin, _, _) in self._parts.groups():
            yield from reported(origin, self._conversation, key, origin)

    def _conversation(self, key: str, origin: Origin) -> Iterator[Item]:
        parts = self._parts.all(key)
        ticket = {name: value for _, details, _ in parts for name, value in details.items()}
        requester = as_name(pick(ticket, "requester_id", "requester.id"))
        listed = [comment for _, _, comments in parts for comment in comments]
        comments = list({comment.id or index: comment for index, comment in enumerate(listed)}.values())
        if all(comment.at for comment in comments):
            comments.sort(key=lambda comment: comment.at or EPOCH)
        if not comments:
            yield Doubt(origin, "only the description of a ticket was read; export the comments too")
            description = text_of(as_text(ticket.get("description")))
            comments = [Message(role="user", name=requester, content=description)]
        # What the ticket itself shows of each author. Only agents can write private notes.
        shown: dict[object, Role] = {as_name(one): "user" for one in as_list(ticket.get("collaborator_ids"))}
        shown |= {comment.name: "assistant" for comment in comments if comment.role == "system"}
        authors = (comment.name or "" for comment in comments if comment.role == "user")
        stated = {one: self._stated_role(one, requester, shown.get(one)) for one in dict.fromkeys(authors)}
        roles, warning = cast_speakers(stated, self.options.agents)
        if warning and not requester:
            yield Doubt(origin, f"{warning}; include=users exports the roles")
        yield assemble(
            [self._spoken(comment, roles) for comment in comments if comment.content],
            id=(comments[0].id and f"comment-{comments[0].id}") if key.startswith(UNNAMED) else key,
            user=requester or next((name for name, role in roles.items() if role == "user"), None),
            fallback_time=Dates().parse(ticket.get("created_at")),
            outcome=outcome_named(as_word(pick(ticket, "satisfaction_rating.score")).partition("_")[0]),
            title=ticket.get("subject"),
            status=as_word(ticket.get("status")),
        )

    def _stated_role(self, author: str, requester: str | None, shown: Role | None) -> Role | None:
        role, name = self._people.last(author) or (shown, None)
        if is_named_agent(self.options.agents, author, name):
            return "assistant"
        if author == requester:
            return "user"
        return role or ("assistant" if requester or author == _AUTOMATION else None)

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
    has_role = as_word(fields.get("role")) in _ROLES
    return has_role and {"id", "name"} <= fields.keys() and not is_message(fields)


def _comments_in(fields: Fields) -> list[Fields]:
    author, at = pick(fields, "author_id", "updater_id"), pick(fields, "created_at", "timestamp")
    events = objects(pick(fields, "events", "child_events"))
    comments = [event for event in events if as_word(pick(event, "event_type", "type")).endswith("comment")]
    return objects(fields.get("comments")) or [{"author_id": author, "created_at": at, **c} for c in comments]


def _comment(fields: Fields, record: JsonRecord) -> Message:
    """Until the roles are known, a public comment is a `user` message and a private one a `system` one."""
    record.account_for(fields, [], "body", "html_body", "plain_body", "via")
    text = text_of(as_text(fields.get("body"))) or html_to_text(as_text(fields.get("html_body")))
    text = text or as_text(fields.get("plain_body")).replace("&nbsp;", " ").strip()
    role: Role = "system" if as_flag(fields.get("public")) is False else "user"
    author = pick(fields, "author_id", "author.id")
    return record.post(fields, role, with_files(text, fields.get("attachments")), author)


def _ticket_id(record: JsonRecord, ticket: Fields, comments: list[Fields]) -> str:
    """A page of comments names its ticket only in its links, if at all."""
    fields = record.fields
    stated = ticket.get("id") or fields.get("ticket_id") or (comments and comments[0].get("ticket_id"))
    in_link = _TICKET_IN_URL.search(as_text([*map(fields.get, ("next_page", "previous_page", "links"))]))
    position = record.array if _is_comment(fields) else (record.origin.line, record.origin.item)
    return as_name(stated) or (in_link[1] if in_link else f"{UNNAMED}{record.origin.file} {position}")
