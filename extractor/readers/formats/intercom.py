"""Intercom's conversations and tickets."""

from collections.abc import Iterator

from extractor.readers.accounting import Item
from extractor.readers.content import html_to_text, with_files
from extractor.readers.conversation import assemble
from extractor.readers.formats import UNKNOWN_AUTHOR, JsonReader, JsonRecord
from extractor.readers.speakers import PRIVATE_NOTE
from extractor.readers.values import Fields, as_fields, as_name, as_number, as_text, as_word, objects, pick
from extractor.records import Message, Outcome, Role

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "lead", "contact", "visitor"), "user"),
    **dict.fromkeys(("admin", "bot", "team", "operator", "fin", "nobody_admin"), "assistant"),
}
# The middle rating says nothing about whether the case was solved.
_STARS: dict[str, Outcome] = {"1": "failure", "2": "failure", "4": "success", "5": "success"}
_DETAILS = "conversation_message custom_attributes ticket_attributes ticket_type conversation_rating".split()
_PART_LISTS = ("conversation_parts", "ticket_parts")


class IntercomReader(JsonReader):
    """A record of its API or a webhook is a conversation: an opening message, and then its parts."""

    name = "intercom"

    def recognises(self, fields: Fields) -> bool:
        fields = _conversation_in(fields)
        has_opening = "author" in as_fields(pick(fields, "source", "conversation_message"))
        return has_opening or any(key in fields for key in _PART_LISTS)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = _conversation_in(record.fields)
        opening = as_fields(pick(fields, "source", "conversation_message"))
        listing = pick(fields, *_PART_LISTS)
        parts = objects(listing) or objects(pick(listing, *_PART_LISTS))
        total = pick(listing, "total_count")
        if listing is None:
            record.doubt("a list of conversations holds only their first messages; fetch each by its id")
        if isinstance(total, int) and total > len(parts):
            yield record.origin.warning(f"only {len(parts)} of this conversation's {total} parts are here")
        record.account_for(fields, [], *_PART_LISTS, *_DETAILS)
        parts = [{"created_at": fields.get("created_at"), **opening}, *parts]
        contacts = objects(pick(fields, "contacts.contacts", "contacts"))
        rating = as_number(pick(fields, "conversation_rating.rating"))
        yield assemble(
            [message for part in parts if (message := _message(part, record))],
            id=fields.get("id"),
            user=contacts[0].get("id") if contacts else pick(fields, "user.id"),
            fallback_time=record.dates.parse(fields.get("created_at")),
            outcome=_STARS.get(as_name(rating) or ""),
            title=html_to_text(as_text(fields.get("title") or opening.get("subject"))),
            status=as_word(fields.get("state")),
            rating=rating,
        )


def _conversation_in(fields: Fields) -> Fields:
    return as_fields(pick(fields, "data.item", "conversation")) or fields


def _message(part: Fields, record: JsonRecord) -> Message | None:
    """The part as a message, or None for an event without words, such as an assignment."""
    record.account_for(part, [], "body", "subject", "assigned_to", "event_details")
    body = as_text(part.get("body"))
    # With display_as=plaintext the body has no tags, and its line breaks count.
    text = html_to_text(body) if "<" in body and ">" in body else body.strip()
    if not (text := with_files(text, part.get("attachments"))):
        return None
    if as_word(part.get("part_type")).startswith(("note", "conversation_summary")):
        return record.post(part, "system", PRIVATE_NOTE + text, pick(part, "author.name"))
    if (role := _ROLES.get(as_word(pick(part, "author.type")))) is None:
        record.doubt(UNKNOWN_AUTHOR)
    return record.post(part, role or "system", text, pick(part, "author.name"))
