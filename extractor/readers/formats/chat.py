"""Records that hold their messages: native, OpenAI, Anthropic, Gemini, LangChain and ShareGPT."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from extractor.errors import InputError
from extractor.readers.accounting import Doubt, Item, Origin
from extractor.readers.content import plain_text
from extractor.readers.conversation import (
    RECORD_TIMES,
    owner_warnings,
    path_to,
    stated_user,
    with_messages,
    with_system_as_agent,
    without_repeated_calls,
)
from extractor.readers.formats import JsonReader, JsonRecord, Spool
from extractor.readers.formats.text_calls import is_shell_run, with_shell_calls, with_text_calls
from extractor.readers.messages import is_message, message_fields, speaker_label, stated_role, updated
from extractor.readers.options import ReadOptions, check_count
from extractor.readers.values import (
    Fields,
    as_fields,
    as_list,
    as_name,
    objects,
    pick,
    snake_keys,
    unwrap_json,
)
from extractor.records import Role, Transcript

_LIST_KEYS = (
    *("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "chat", "transcript"),
    *("contents", "input", "prompt", "items", "data", "history", "chat_history", "utterances", "trajectory"),
    *("traj", "chosen", "messages_tree", "transcript_with_tool_calls"),
)
_REQUEST_KEYS = ("request", "body", "request_body", "values", "inputs", "input", "chat")
_RESPONSE_KEYS = ("response", "response_body", "output", "outputs", "completion", "preferred_output")
ID_KEYS = ("id", "conversation_id", "thread_id", "session_id", "chat_id", "dialogue_id", "custom_id", "uuid")
# Answers that were not chosen, and what SWE-agent says of its run beside the messages.
_ALTERNATIVES = "choices candidates rejected non_preferred_output trajectory info replay_config".split()
_SYSTEM_KEYS = ("system", "system_prompt", "instructions", "system_instruction", "config.system_instruction")
_SIDES = ("human", "user", "assistant")

_PROMPT_KEYS = ("messages", "contents", "input", "prompt", "prompts", "question", "query", "user_input")
_REPLY_KEYS = ("messages", "output", "outputs", "completion", "response", "answer", "result", "final_output")
_EITHER_KEYS = ("message", "new_message", "text", "content", "body", "update", "kwargs", "args")
_MAX_WRAPPING = 5

_MESSAGE_IDS = ("id", "messageId", "message_id", "uuid")
_PARENT_KEYS = """parentMessageId parent_message_id parent_message_uuid parentId parent_id parentUuid
    parent""".split()
_LEAF_KEYS = ("current_node", "current_id", "current_message_id", "current_leaf_message_uuid", "head_id")


class ChatReader(JsonReader):
    """Finds the list of messages under its usual names, and the response beside a request."""

    name = "chat"
    takes_messages = True

    def recognises(self, fields: Fields) -> bool:
        fields = snake_keys(fields)
        request, _, items = _find_messages(fields)
        if items is None:
            return "messages" in fields or _is_exchange(fields)
        # Messages of several conversations in one list are the rows of a table.
        ids = {as_name(pick(item, "conversation_id", "thread_id")) for item in objects(items[:10_000])}
        return len(ids - {None}) <= 1 or any(key in request for key in ID_KEYS)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = snake_keys(record.fields)
        request, key, listed = _find_messages(fields)
        check_count(len(listed or ()))
        items = [*system_prompt(request), *_with_response(listed, fields)]
        named = {"id": pick(fields, *ID_KEYS), "user": stated_user({**request, **fields})}
        native = {**fields, **named, "metadata": unwrap_json(fields.get("metadata")), "messages": items}
        transcript = conversation_in(native, record, self.options.agents)
        yield from (Doubt(record.origin, cause, is_urgent=True) for cause in owner_warnings(native))
        # A name that is passed over is so at every depth, and another list of that name may lie deeper.
        rest, read = ({**fields, key: None}, []) if key in fields else (record.fields, [key])
        record.account_for(rest, record.read, *read, "metadata", *_ALTERNATIVES)
        if items and "speaker" in as_fields(items[0]):
            transcript = updated(transcript, messages=with_system_as_agent(transcript.messages))
        yield transcript


class MessageListReader(JsonReader):
    """Bare messages: each JSON array of them is a conversation, and so is a file with one on each line."""

    name = "chat"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._messages = Spool[Fields]()
        self._first: JsonRecord | None = None

    def recognises(self, fields: Fields) -> bool:
        # Once a list has begun, an item with an odd role stays in it, where it gets a warning.
        has_text = any(key in fields for key in ("content", "text", "value"))
        return is_message(fields) or (has_text and bool(self._first or self.options.agents))

    def add(self, record: JsonRecord) -> Iterator[Item]:
        if self._first and self._first.array != record.array:
            yield from self.end_file(record.origin.file)
        self._first = self._first or record
        self._messages.add("", record.fields)
        self.held += 1

    def end_file(self, name: str) -> Iterator[Item]:
        if self._first:
            whole = JsonRecord({}, Origin(name, self._first.origin.line), self._first.dates)
            yield from whole.read_by(self._conversation)
        self._messages = Spool[Fields]()
        self._first = None
        self.held = 0

    def _conversation(self, whole: JsonRecord) -> Iterator[Item]:
        yield conversation_in({"messages": self._messages.all("")}, whole, self.options.agents)


def conversation_in(native: Fields, record: JsonRecord, agents: Sequence[str]) -> Transcript:
    """Decode a native record from a file. What is guessed or left out is noted on `record`."""
    items = last_branch(native["messages"], native)
    if is_shell_run(native, items):
        items = with_shell_calls(items)
    record.dates.learn(native.get(key) for key in RECORD_TIMES)
    messages = with_text_calls(without_repeated_calls(record.decode(items, agents)))
    return with_messages(native, messages, record.dates)


def _find_messages(fields: Fields) -> tuple[Fields, str, list[Any] | None]:
    """The object that holds the list of messages, the list's name, and the list."""
    for request in (fields, *(as_fields(fields[key]) for key in _REQUEST_KEYS if key in fields)):
        for key in _LIST_KEYS:
            if not isinstance(items := unwrap_json(request.get(key)), list):
                continue
            if len(items) == 1 and is_message(next(iter(as_list(items[0])), None)):  # a batch of one
                items = items[0]
            if key == "conversation" and all(len(as_fields(pair).keys() & _SIDES) == 2 for pair in items):
                items = [(side, pair[side]) for pair in items for side in _SIDES if side in pair]
                key = "pairs"  # A pair's other fields are accounted for with the record's.
            if key == "messages" or any(map(is_message, items[:3])):
                return snake_keys(request), key, items
    return fields, "", None


def _is_exchange(fields: Fields) -> bool:
    """Whether it is a request with a plain prompt, or a response alone."""
    if isinstance(fields.get("input"), str):
        return "model" in fields or "output" in fields
    replies = objects(pick(fields, "choices", "output"))
    return bool(replies) and is_message(replies[0])


def _with_response(items: list[Any] | None, fields: Fields) -> list[Any]:
    if items is None:
        if "messages" in fields:
            raise InputError(f"messages must be a list, not {type(fields['messages']).__name__}")
        texts = (text for key in ("instruction", "input") if isinstance(text := fields.get(key), str))
        items = [("user", prompt)] if (prompt := "\n\n".join(texts).strip()) else []
    # OpenAI lists a conversation's items newest first by default.
    if fields.get("object") == "list" and all(isinstance(pick(item, "created_at"), int) for item in items):
        items = items[::-1] if items and items[0]["created_at"] > items[-1]["created_at"] else items
    replies = response_messages({"choices": fields.get("choices")})
    replies = replies or response_messages(pick(fields, *_RESPONSE_KEYS) or as_fields(fields.get("chosen")))
    return _without_repeats(items, replies)


def _without_repeats(items: list[Any], replies: list[Any]) -> list[Any]:
    """A graph returns its whole state, and some logs give the final answer a second time."""
    if not items or not replies:
        return items or replies
    opening, closing, reply = (pick(item, "content", "value") for item in (items[0], items[-1], replies[0]))
    if len(replies) > len(items) and reply and reply == opening:
        return replies
    return items if len(replies) == 1 and reply and reply == closing else [*items, *replies]


def system_prompt(request: Fields) -> list[Fields]:
    """The prompt that Anthropic, Gemini and the Responses API keep outside the messages."""
    prompt = pick(request, *_SYSTEM_KEYS)
    return [{"role": "system", "content": plain_text(pick(prompt, "parts") or prompt)}] if prompt else []


def request_messages(payload: object, depth: int = 0) -> list[Any]:
    value = unwrap_json(payload)
    if (found := _as_messages(value, "user")) or depth >= _MAX_WRAPPING:
        return found
    if len(as_list(value)) == 1:  # LangChain sends a batch of one
        return request_messages(value[0], depth + 1)
    fields = snake_keys(as_fields(value))
    for key in (*_PROMPT_KEYS, *_EITHER_KEYS):
        if found := request_messages(fields.get(key), depth + 1) if key in fields else []:
            history = _as_messages(pick(fields, "chat_history", "history"), "user")
            return [*system_prompt(fields), *(history if key != "messages" else []), *found]
    return []


def response_messages(payload: object, depth: int = 0) -> list[Any]:
    value = unwrap_json(payload)
    if (found := _as_messages(value, "assistant")) or depth >= _MAX_WRAPPING:
        return found
    if any("toolName" in call or "function" in call for call in objects(value)):
        return [{"role": "assistant", "tool_calls": value}]
    if as_list(value):
        return response_messages(value[0], depth + 1)
    fields = snake_keys(as_fields(value))
    if fields.get("tool_calls") or _is_content_blocks(fields.get("content")):
        return [{**fields, "role": "assistant"}]
    # Of several alternatives, a conversation goes on with the first.
    for key in ("choices", "generations", "candidates", *_REPLY_KEYS, *_EITHER_KEYS):
        member = fields.get(key)
        member = as_list(member)[:1] if key in ("choices", "candidates") else member
        if member and (found := response_messages(member, depth + 1)):
            return found
    return []


def _as_messages(value: object, role: Role) -> list[Any]:
    if (isinstance(value, str) and value.strip()) or _is_content_blocks(value):
        return [{"role": role, "content": value}]
    members = [value] if isinstance(value, dict) else [unwrap_json(member) for member in as_list(value)]
    return members if members and is_message(members[0]) else []


def _is_content_blocks(value: object) -> bool:
    blocks = objects(value)
    has_block = any(block.get("type") in ("text", "tool_use", "tool-call") for block in blocks)
    return has_block and not any("role" in block for block in blocks)


def last_branch(items: list[Any], conversation: Fields) -> list[Any]:
    """The messages that lead to the stated or the last one. A list that is no tree is returned as it is."""
    if any(map(_nested_in, items)):
        return _last_nested_branch(items)
    if not any(key in as_fields(item) for item in items[:3] for key in _PARENT_KEYS):
        return items
    nodes = {as_name(pick(item, *_MESSAGE_IDS)): item for item in items}
    parents = {key: as_name(pick(item, *_PARENT_KEYS)) for key, item in nodes.items()}
    if None in nodes or len(nodes) < len(items) or not _has_alternatives(nodes, parents):
        return items
    stated = as_name(pick(conversation, *_LEAF_KEYS))
    inner = set(parents.values())
    leaves = [stated] if stated in nodes else (key for key in reversed(nodes) if key not in inner)
    # A stray message that has lost its parent does not end the chat.
    root = Counter(parent for parent in parents.values() if parent not in nodes).most_common(1)[0][0]
    # One that has replies has only lost the link to what came before it.
    for before, key in pairwise(nodes):
        if key in inner and parents[key] not in nodes and parents[key] != root:
            parents[key] = before
    paths = (path_to(leaf, parents) for leaf in leaves)
    branch = dict.fromkeys(next((path for path in paths if parents[path[0]] == root), []))
    # The results of parallel calls are siblings without being alternatives.
    results = defaultdict(list)
    for key, item in nodes.items():
        if key not in branch and _side(item) == "tool":
            results[parents[key]].append(item)
    return [item for key in branch for item in (nodes[key], *results[key])] or items


def _has_alternatives(nodes: dict[str | None, Any], parents: dict[str | None, str | None]) -> bool:
    """Replies to one message by one side are alternatives. Where both often reply, it is a forum's thread."""
    siblings: defaultdict[str | None, Counter[str | None]] = defaultdict(Counter)
    for key, parent in parents.items():
        if (side := _side(nodes[key])) != "tool":
            siblings[parent][side] += 1
    roots = siblings.keys() - nodes.keys()
    alternatives = sum(max(sides.values()) - 1 for sides in siblings.values())
    strays = sum(sides.total() - max(sides.values()) for sides in siblings.values()) + len(roots) - 1
    return bool(roots) and len(siblings) > len(roots) and alternatives > 3 * strays


def _side(item: object) -> str | None:
    fields = message_fields(item)
    return stated_role(fields) or speaker_label(fields)


def _nested_in(item: object) -> list[Any]:
    children = as_list(pick(item, "children"))
    last = children[-1] if children else None
    return children if isinstance(last, dict) and (is_message(last) or "children" in last) else []


def _last_nested_branch(roots: list[Any]) -> list[Any]:
    """Each message lists its replies in `children`. Top-level messages by one side are alternatives too."""
    branch = []
    for root in roots[-1:] if len(set(map(_side, roots))) == 1 else roots:
        level = [root]
        while level:
            branch.append({**level[-1], "children": None} if _nested_in(level[-1]) else level[-1])
            level = _nested_in(level[-1])
    return branch
