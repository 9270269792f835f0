"""Claude.ai's data export."""

from collections.abc import Iterator

from extractor.readers.accounting import Item
from extractor.readers.conversation import assemble, is_blank
from extractor.readers.formats import JsonReader, JsonRecord
from extractor.readers.formats.chat import last_branch
from extractor.readers.values import Fields, as_name, dig, first, objects


class ClaudeAiReader(JsonReader):
    """Each record is a conversation, with its messages in `chat_messages`."""

    name = "claude-ai"

    def recognises(self, fields: Fields) -> bool:
        return isinstance(fields.get("chat_messages"), list)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = record.fields
        # Newer exports keep the branches that were edited away.
        branch = last_branch(objects(fields["chat_messages"]), fields)
        messages = record.decode([_as_api_message(message) for message in branch])
        yield assemble(
            [message for message in messages if not is_blank(message)],
            id=first(fields, "uuid", "id"),
            user=dig(fields, "account", "uuid"),
            fallback_time=record.dates.parse(first(fields, "updated_at", "created_at")),
            title=fields.get("name"),
        )


def _as_api_message(message: Fields) -> Fields:
    blocks = objects(message.get("content"))
    # `text` repeats the blocks, with a notice in place of each tool call.
    has_blocks = any(block.get("type") != "text" or block.get("text") for block in blocks)
    files = objects(message.get("attachments")) + objects(message.get("files") or message.get("files_v2"))
    text = first(message, "text") or (not blocks and message.get("content")) or ""
    return {
        **message,
        "content": blocks if has_blocks else text,
        "text": None,
        "attachments": list({as_name(file.get("file_name")): file for file in files}.values()),
    }
