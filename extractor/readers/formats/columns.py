"""Which column of a table holds what."""

from collections.abc import Mapping, Sequence

from extractor.errors import InputError
from extractor.readers.values import snake_case

# A part is what a column holds. Each string lists headings that are equally likely for it, likeliest first.
# A table with two headings from one string, such as `message` and `body`, is ambiguous.
_HEADINGS = {
    "conversation": (
        "conversation_id conv_id convo_id dialogue_id dialog_id conversation_uuid",
        "ticket_id case_id chat_id call_id interaction_id transcript_id",
        "thread_id thread_ts",
        "session_id",
        "conversation_number ticket_number case_number",
        "conversation conv dialogue dialog ticket chat thread session case room_id contact_id",
    ),
    "text": (
        "text message content body utterance message_text message_content message_body utterance_text",
        "plain_body comment comment_body msg chat_message tweet_text sentence",
        "html_body transcript line tweet nachricht mensaje texto texte",
    ),
    "role": (
        "role speaker_role sender_role author_role participant_role message_role",
        "speaker_type sender_type author_type user_type participant_type from_type actor_type",
        "direction",
        "message_type type",
    ),
    "speaker": (
        "speaker sender author from",
        "speaker_name sender_name author_name from_name participant actor who party interlocutor sent_by",
        "author_id sender_id speaker_id from_id participant_id",
        "username user_name name user",
        "user_id source absender sprecher autor auteur",
    ),
    "from_user": ("inbound incoming is_inbound is_customer from_customer is_user from_user is_human",),
    "from_agent": ("outbound outgoing is_agent from_agent is_bot is_staff is_assistant",),
    "public": ("public is_public",),
    "private": ("private is_private internal is_internal is_note", "part_type visibility"),
    "time": (
        "timestamp sent_at message_time message_timestamp message_created_at",
        "created_at datetime date_time created create_time created_date creation_date created_time",
        "time sent ts at start_time time_stamp zeit uhrzeit hora heure",
    ),
    "date": ("date day message_date datum fecha",),
    "order": (
        "turn turn_index turn_number turn_no turn_idx message_index message_number utterance_index",
        "sequence seq order position sequence_number",
        "turn_id utterance_id utterance_idx",
    ),
    "id": ("message_id msg_id tweet_id comment_id post_id", "id"),
    "reply_to": (
        "in_response_to_tweet_id in_reply_to in_reply_to_id reply_to reply_to_id in_reply_to_status_id",
        "parent_id parent_message_id reply_to_message_id in_response_to parent",
    ),
    "user": (
        "customer_id requester_id end_user_id client_id visitor_id",
        "user user_uuid end_user safety_identifier",
    ),
    "scope": ("scope",),
    "outcome": ("outcome", "resolved"),
    "reasoning": ("reasoning reasoning_content",),
    "tool_calls": ("tool_calls",),
    "tool_call_id": ("tool_call_id",),
    "prompt": (
        "user_message customer_message user_input user_query user_text customer_query",
        "question prompt query",
        "instruction input user human",
    ),
    "reply": (
        "assistant_message agent_message bot_message bot_response agent_response assistant_response",
        "answer response reply completion",
        "output assistant bot",
    ),
    "messages": ("messages conversations", "transcript conversation dialogue dialog chat"),
}
PARTS = tuple(_HEADINGS)
_RANKS = {
    part: [frozenset(name.replace("_", "") for name in rank.split()) for rank in ranks]
    for part, ranks in _HEADINGS.items()
}
_ENDINGS = {
    "time": ("createdat", "timestamp", "timestamputc"),
    "conversation": ("conversationid", "ticketid"),
}
_SPEAKER_PARTS = ("role", "speaker", "from_user", "from_agent")
# A table with one of these headings surely has a row for each message.
_SURE_SPEAKERS = frozenset[str]().union(*_RANKS["role"][:2], *_RANKS["speaker"][:2])
_MUST_BE_CLEAR = ("conversation", "text")
# A table has a row for each message (`text`), for each question and answer (`prompt`), or for each
# conversation (`messages`). Each layout is listed with the parts that it cannot have.
_EXCLUDED_PARTS = {
    "text": ("prompt", "reply", "messages"),
    "prompt": ("text", "messages", *_SPEAKER_PARTS),
    "messages": ("text", "prompt", "reply", *_SPEAKER_PARTS),
}
_LAYOUTS = tuple(_EXCLUDED_PARTS)

Columns = dict[str, int]
"""The position of each part, such as `{"speaker": 0, "text": 1}`."""
Cells = Sequence[object]


class AmbiguousColumnsError(InputError):
    """The row is a header, but it does not settle which column to read."""


def find_columns(headings: Cells, named: Mapping[str, str]) -> Columns | None:
    """The position of each part, or None when this row is not the header of a table of messages."""
    keys = [_key(heading) for heading in headings]
    if not all(_key(heading) in keys for heading in named.values()):
        return None
    given = {part: keys.index(_key(heading)) for part, heading in named.items()}
    for layout in [layout for layout in _LAYOUTS if layout in given] or _LAYOUTS:
        columns = dict(given)
        ties = {}
        # The layout's own parts choose first, since a heading such as `user` suits several parts.
        for part in sorted(PARTS, key=lambda part: part not in (layout, "reply")):
            if part not in columns and part not in _EXCLUDED_PARTS[layout]:
                ties[part] = _best_positions(part, keys, taken=set(columns.values()))
                if ties[part]:
                    columns[part] = ties[part][0]
        if _is_complete(layout, columns, keys, given):
            for part in _MUST_BE_CLEAR:
                if len(names := [str(headings[position]).strip() for position in ties.get(part, ())]) > 1:
                    cause = f"the {part} could be in column {' or '.join(names)}"
                    raise AmbiguousColumnsError(f"{cause}; say which, like --columns {part}={names[0]}")
            # It may also be the speaker's column, and names the owner only on a user's row.
            owner = "user" if "userid" not in keys and layout == "text" and "role" in columns else "userid"
            columns |= {"user_id": keys.index(owner)} if owner in keys else {}
            return {part: at for part, at in columns.items() if part not in _EXCLUDED_PARTS[layout]}
    return None


def _key(heading: object) -> str:
    """`Conversation ID`, `conversationId` and `Time (UTC)` compare by their letters."""
    text = heading.partition("(")[0] or heading if isinstance(heading, str) else ""
    return snake_case(text).replace("_", "") or text.strip()


def _best_positions(part: str, keys: Sequence[str], taken: set[int]) -> list[int]:
    free = [(position, key) for position, key in enumerate(keys) if position not in taken]
    for rank in _RANKS[part]:
        if found := [position for position, key in free if key in rank]:
            return found
    return [position for position, key in free if key.endswith(_ENDINGS.get(part, ()))]


def _is_complete(layout: str, columns: Columns, keys: Sequence[str], given: Columns) -> bool:
    if layout not in columns:
        return False
    if layout == "prompt":
        return "reply" in columns
    is_per_message = not _SURE_SPEAKERS.isdisjoint(keys) or any(part in given for part in _SPEAKER_PARTS)
    if layout == "messages":
        return layout in given or not is_per_message
    # Beside a mere `name` or `user`, a `transcript` is a whole conversation.
    is_whole = keys[columns["text"]] == "transcript" and not (is_per_message or "text" in given)
    return any(part in columns for part in _SPEAKER_PARTS) and not is_whole
