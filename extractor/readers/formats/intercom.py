"""Intercom conversations and tickets, from any version of its API or a webhook."""

from collections.abc import Iterator

from extractor.readers.accounting import Doubt, Item
from extractor.readers.content import html_to_text, placeholder
from extractor.readers.conversation import assemble, outcome_of_stars
from extractor.readers.formats import JsonReader, JsonRecord
from extractor.readers.speakers import PRIVATE_NOTE
from extractor.readers.values import (
    Fields,
    as_fields,
    as_name,
    as_number,
    as_text,
    as_word,
    dig,
    first,
    objects,
)
from extractor.records import Message, Role

_AUTHORS: dict[str, Role] = {
    **dict.fromkeys(("user", "lead", "contact", "visitor"), "user"),
    **dict.fromkeys(("admin", "bot", "team", "operator", "fin", "nobody_admin"), "assistant"),
}
_PART_LISTS = ("conversation_parts", "ticket_parts")


class IntercomReader(JsonReader):
    """Each record is a conversation: its opening message, and then its parts."""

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
            yield Doubt(
                record.origin,
                "a list of conversations holds only their first messages; retrieve each one by its id",
            )
        if isinstance(total, int) and total > len(parts):
            yield record.origin.warning(
                f"only {len(parts)} of this conversation's {total} parts are in the file"
            )
        parts = [{"created_at": fields.get("created_at"), **opening}, *parts]
        contacts = objects(dig(fields, "contacts", "contacts") or fields.get("contacts"))
        rating = as_number(dig(fields, "conversation_rating", "rating"))
        yield assemble(
            [message for part in parts if (message := _message(part, record))],
            id=fields.get("id"),
            user=contacts[0].get("id") if contacts else dig(fields, "user", "id"),
            fallback_time=record.dates.parse(fields.get("created_at")),
            outcome=outcome_of_stars(rating),
            title=html_to_text(as_text(fields.get("title") or opening.get("subject"))),
            status=as_word(fields.get("state")),
            rating=rating,
        )


def _conversation_in(fields: Fields) -> Fields:
    return as_fields(dig(fields, "data", "item") or fields.get("conversation")) or fields


def _message(part: Fields, record: JsonRecord) -> Message | None:
    """The part as a message, or None for an event without words, such as an assignment."""
    record.account_for(part, [], "body", "subject", "assigned_to", "event_details")
    body = as_text(part.get("body"))
    # With display_as=plaintext the body has no tags, and its line breaks count.
    text = html_to_text(body) if "<" in body and ">" in body else body.strip()
    files = [placeholder("file", file.get("name")) for file in objects(part.get("attachments"))]
    if not (text := "\n".join(filter(None, [text, *files]))):
        return None
    role = _AUTHORS.get(as_word(dig(part, "author", "type")))
    if as_word(part.get("part_type")).startswith(("note", "conversation_summary")):
        role = "system"
        text = PRIVATE_NOTE + text
    if role is None:
        record.doubt("a part's author is of no known type, so the part was kept as a system note")
        role = "system"
    return Message(
        role=role,
        content=text,
        name=as_name(dig(part, "author", "name")),
        id=as_name(part.get("id")),
        at=record.dates.parse(part.get("created_at")),
    )
