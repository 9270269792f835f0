"""ChatGPT's data export."""

import re
from collections.abc import Iterator
from functools import partial

from extractor.errors import InputError
from extractor.readers.accounting import Item
from extractor.readers.content import decode_arguments, file_placeholders, placeholder
from extractor.readers.conversation import assemble, join_steps, outcome_named, path_to
from extractor.readers.formats import JsonReader, JsonRecord
from extractor.readers.options import ReadOptions
from extractor.readers.speakers import role_named
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_text, as_word, objects, pick
from extractor.records import Message, Outcome, ToolCall

_NOT_SHOWN = frozenset({"user_editable_context", "model_editable_context", "reasoning_recap"})
_COMPARISON_KEYS = frozenset({"conversation_id", "input", "output", "create_time"})
# Private-use characters delimit citations and widgets; older exports use lenticular brackets.
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue200\ue201]*\ue201')
_CITATION = re.compile(" ?\ue200[^\ue200\ue201]*\ue201|[\ue200-\ue206]|【\\d+(?::\\d+)?†[^【】]*】")


class ChatGptReader(JsonReader):
    """Reads conversations.json, and the thumbs in message_feedback.json as outcomes."""

    name = "chatgpt"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._ratings: dict[str | None, Outcome | None] = {}

    def recognises(self, fields: Fields) -> bool:
        is_rating = "conversation_id" in fields and as_word(fields.get("rating")).startswith("thumbs")
        is_conversation = isinstance(fields.get("mapping"), dict) or "linear_conversation" in fields
        return is_conversation or is_rating or _is_comparison(fields)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = record.fields
        if _is_comparison(fields):
            return
        if "mapping" not in fields and "linear_conversation" not in fields:
            self._ratings[as_name(pick(fields, "message_id", "id"))] = outcome_named(fields["rating"])
            return
        tree = {as_name(key): as_fields(node) for key, node in as_fields(fields.get("mapping")).items()}
        current = fields.get("current_node")
        nodes = (
            _final_branch(tree, as_name(current))
            if "mapping" in fields
            else objects(fields["linear_conversation"])
        )
        links = (current, nodes[0].get("parent") if nodes else None)
        if tree and any(link and as_name(link) not in tree for link in links):
            yield record.origin.warning("a link between its messages is broken, so it may be incomplete")
        shown = [message for node in nodes if (message := _message(as_fields(node.get("message")), record))]
        # A rating of an earlier answer says nothing about how the conversation ended.
        is_answered = shown and shown[-1].role == "assistant" and shown[-1].id
        yield assemble(
            join_steps(shown),
            id=pick(fields, "conversation_id", "id"),
            fallback_time=record.dates.parse(pick(fields, "update_time", "create_time")),
            outcome=self._ratings.get(shown[-1].id) if is_answered else None,
            title=fields.get("title"),
        )


def _is_comparison(fields: Fields) -> bool:
    """Whether it is a record of model_comparisons.json, which only repeats pieces of the conversations."""
    return fields.keys() >= _COMPARISON_KEYS and isinstance(fields["input"], dict)


def _final_branch(nodes: dict[str | None, Fields], current: str | None) -> list[Fields]:
    parents = {as_name(child): key for key, node in nodes.items() for child in as_list(node.get("children"))}
    parents |= {key: parent for key, node in nodes.items() if (parent := as_name(node.get("parent")))}
    if current not in nodes:
        inner = set(parents.values())
        leaves = [key for key in reversed(nodes) if key not in inner]
        current = max(leaves, key=lambda key: _created(nodes[key]), default=None)
    path = path_to(current, {key: parents.get(key) for key in nodes})
    if path and parents.get(path[0]) in nodes:
        raise InputError("its messages' parent links form a loop; export it again")
    return [nodes[key] for key in path]


def _created(node: Fields) -> float:
    created = pick(node, "message.create_time")
    return created if isinstance(created, int | float) else 0


def _message(fields: Fields, record: JsonRecord) -> Message | None:
    content = as_fields(fields.get("content"))
    metadata = as_fields(fields.get("metadata"))
    kind = as_word(content.get("content_type"))
    is_hidden = metadata.get("is_visually_hidden_from_conversation") or metadata.get("is_user_system_message")
    if not fields or is_hidden or kind in _NOT_SHOWN:
        return None
    role = role_named(as_word(pick(fields, "author.role", "role")))
    if role is None:
        record.doubt("a message's author has no known role, so the message was kept as a system note")
        role = "system"
    text = _text(content) if content else as_text(fields.get("content"))
    record.account_for(fields, [Message(role=role, content=text)], "thoughts")
    at = record.dates.parse(fields.get("create_time"))
    message = partial(Message, role=role, id=as_name(fields.get("id")), at=at)
    recipient = as_name(fields.get("recipient")) or "all"
    if kind == "thoughts":
        thoughts = (as_text(pick(one, "content", "summary")) for one in objects(content.get("thoughts")))
        return message(reasoning="\n".join(thoughts) or None)
    if role == "assistant" and recipient != "all":
        return message(tool_calls=[ToolCall(name=recipient, arguments=decode_arguments(text))])
    if role == "tool":
        name = as_name(pick(fields, "author.name"))
        return message(content=text, name=name, is_error=kind == "system_error") if text else None
    if role == "user":
        files = objects(metadata.get("attachments"))
        if placeholder("image") in text:  # The images are among the parts too.
            files = [
                file for file in files if not as_word(pick(file, "mime_type", "mimeType")).startswith("image")
            ]
        return message(content="\n".join([text, *file_placeholders(files, "name")]).strip())
    return message(content=_CITATION.sub("", _ENTITY.sub(r"\1", text)))


def _text(content: Fields) -> str:
    if "parts" not in content:
        return as_text(pick(content, "text", "result", "content", "summary"))
    parts = as_list(content["parts"])
    is_transcribed = any(pick(part, "content_type") == "audio_transcription" for part in parts)
    return "\n".join(filter(None, (_part(part, is_transcribed) for part in parts)))


def _part(part: object, is_transcribed: bool) -> str:
    if part is None or isinstance(part, str):
        return part or ""
    if (text := pick(part, "text")) is not None:
        return as_text(text)
    kind = as_word(pick(part, "content_type"))
    if "audio" in kind:
        return "" if is_transcribed else placeholder("audio")
    return placeholder("image" if "image" in kind else "file")
