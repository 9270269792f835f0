"""Claude.ai's data export."""

from collections.abc import Iterator

from extractor.readers.conversation import assemble, is_blank
from extractor.readers.formats.base import JsonReader, JsonRecord
from extractor.readers.problems import Item
from extractor.readers.values import Fields, as_name, dig, first, objects


class ClaudeAiReader(JsonReader):
    """Each record is a conversation, with its messages in `chat_messages`."""

    name = "claude-ai"

    def recognises(self, fields: Fields) -> bool:
        return isinstance(fields.get("chat_messages"), list)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = record.fields
        branch = _final_branch(
            objects(fields["chat_messages"]), as_name(fields.get("current_leaf_message_uuid"))
        )
        messages = record.decode([_as_api_message(message) for message in branch])
        yield assemble(
            [message for message in messages if not is_blank(message)],
            id=first(fields, "uuid", "id"),
            user=dig(fields, "account", "uuid"),
            fallback_time=record.dates.parse(first(fields, "updated_at", "created_at")),
            title=fields.get("name"),
        )


def _final_branch(messages: list[Fields], leaf: str | None) -> list[Fields]:
    """Newer exports link each message to its parent, and keep the branches that were edited away."""
    by_id = {as_name(message.get("uuid")): message for message in messages}
    if len(by_id) < len(messages) or not all(message.get("parent_message_uuid") for message in messages[1:]):
        return messages
    current = leaf if leaf in by_id else next(reversed(by_id), None)
    branch: list[Fields] = []
    while message := by_id.pop(current, None):
        branch.append(message)
        current = as_name(message.get("parent_message_uuid"))
    # A branch that does not start at the root has lost a link, and file order is the safer reading.
    starts_at_root = messages and current == as_name(messages[0].get("parent_message_uuid"))
    return branch[::-1] if starts_at_root else messages


def _as_api_message(message: Fields) -> Fields:
    blocks = objects(message.get("content"))
    # `text` repeats the blocks, with a notice in place of each tool call.
    has_blocks = any(block.get("type") != "text" or block.get("text") for block in blocks)
    files = objects(message.get("attachments")) + objects(message.get("files") or message.get("files_v2"))
    text = first(message, "text") or (not blocks and message.get("content")) or ""
    return {
        "role": first(message, "sender", "role"),
        "content": blocks if has_blocks else text,
        "id": message.get("uuid"),
        "at": message.get("created_at"),
        "attachments": list({as_name(file.get("file_name")): file for file in files}.values()),
    }
