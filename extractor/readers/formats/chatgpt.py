"""ChatGPT's data export."""

import re
from collections.abc import Iterator
from functools import partial

from extractor.errors import InputError
from extractor.readers.accounting import Item
from extractor.readers.content import decode_arguments, placeholder, with_files
from extractor.readers.conversation import assemble, join_steps, outcome_named, path_to
from extractor.readers.formats import UNKNOWN_AUTHOR, JsonReader, JsonRecord
from extractor.readers.options import ReadOptions
from extractor.readers.speakers import role_named
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_text, as_word, objects, pick
from extractor.records import Message, Outcome, ToolCall
from extractor.records.base import EPOCH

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
        # A record of model_comparisons.json only repeats pieces of the conversations.
        is_comparison = fields.keys() >= _COMPARISON_KEYS and isinstance(fields["input"], dict)
        is_conversation = isinstance(fields.get("mapping"), dict) or "linear_conversation" in fields
        return is_conversation or is_rating or is_comparison

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = record.fields
        if "mapping" in fields or "linear_conversation" in fields:
            nodes = _final_branch(record) if "mapping" in fields else objects(fields["linear_conversation"])
            shown = [one for node in nodes if (one := _message(as_fields(node.get("message")), record))]
            record.account_for(fields, [], "mapping", "linear_conversation")
            # A rating of an earlier answer says nothing about how the conversation ended.
            is_answered = shown and shown[-1].role == "assistant" and shown[-1].id
            yield assemble(
                join_steps(shown),
                id=pick(fields, "conversation_id", "id"),
                fallback_time=record.dates.parse(pick(fields, "update_time", "create_time")),
                outcome=self._ratings.get(shown[-1].id) if is_answered else None,
                title=fields.get("title"),
            )
        elif "rating" in fields:
            self._ratings[as_name(pick(fields, "message_id", "id"))] = outcome_named(fields["rating"])


def _final_branch(record: JsonRecord) -> list[Fields]:
    nodes = {as_name(key): as_fields(node) for key, node in as_fields(record.fields["mapping"]).items()}
    parents = {as_name(child): key for key, node in nodes.items() for child in as_list(node.get("children"))}
    parents = {key: as_name(node.get("parent")) or parents.get(key) for key, node in nodes.items()}
    leaf = stated = as_name(record.fields.get("current_node"))
    if stated not in nodes:
        inner = set(parents.values())
        times = {key: record.dates.parse(pick(nodes[key], "message.create_time")) for key in reversed(nodes)}
        leaf = max(times, key=lambda key: (key not in inner, times[key] or EPOCH), default=None)
    path = path_to(leaf, parents)
    if path and parents[path[0]] in nodes:
        raise InputError("its messages' parent links form a loop; export it again")
    if path and (parents[path[0]] or stated not in (None, leaf)):
        record.doubt("a link between its messages is broken, so it may be incomplete")
    return [nodes[key] for key in path]


def _message(fields: Fields, record: JsonRecord) -> Message | None:
    content = as_fields(fields.get("content"))
    metadata = as_fields(fields.get("metadata"))
    kind = as_word(content.get("content_type"))
    is_hidden = metadata.get("is_visually_hidden_from_conversation") or metadata.get("is_user_system_message")
    if not fields or is_hidden or kind in _NOT_SHOWN:
        return None
    if (role := role_named(as_word(pick(fields, "author.role", "role")))) is None:
        record.doubt(UNKNOWN_AUTHOR)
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
            files = [one for one in files if "image/" not in as_word(pick(one, "mime_type", "mimeType"))]
        return message(content=with_files(text, files).strip())
    return message(content=_CITATION.sub("", _ENTITY.sub(r"\1", text)))


def _text(content: Fields) -> str:
    if "parts" not in content:
        return as_text(pick(content, "text", "result", "content", "summary"))
    parts = as_list(content["parts"])
    is_transcribed = any(pick(part, "content_type") == "audio_transcription" for part in parts)
    return "\n".join(filter(None, (_part(part, is_transcribed) for part in parts)))


def _part(part: object, is_transcribed: bool) -> str:
    if not isinstance(part, dict) or "text" in part:
        return as_text(part["text"] if isinstance(part, dict) else part)
    kind = as_word(pick(part, "content_type"))
    if "audio" in kind:
        return "" if is_transcribed else placeholder("audio")
    return placeholder("image" if "image" in kind else "file")
