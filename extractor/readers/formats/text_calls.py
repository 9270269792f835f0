"""Runs in which the agent writes a call in its text, and gets the result back as a user's turn.

SWE-agent, ReAct, Terminus, OpenHands, Cline, and Cursor's plain transcripts all do.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

from extractor.readers.content import decode_arguments, plain_text
from extractor.readers.messages import CONTENT_KEYS, decode_messages, message_fields, stated_role, updated
from extractor.readers.values import Fields, as_fields, as_list, as_text, json_fields, objects, pick
from extractor.records import Message, Role, ToolCall

_COMMAND = re.compile(
    r"```(?:bash|sh|mswea_bash_command)?[ \t]*\n(?P<fenced>(?:(?!\n```).)*+)\n```"
    r"|<mswea_bash_command>(?P<tagged>(?:(?!</?mswea_).)*+)</mswea_bash_command>",
    re.DOTALL,
)
_RETURN_CODE = re.compile(r'\s*(?:<returncode>|\{\s*"returncode": )(-?\d{1,9})')
_SHELL_PROMPT = re.compile(r"\(Current directory: [^\n]*\)\nbash-\$\s*\Z")
_MAX_LINES = 5000  # A call that is never closed is searched to the end from each of its lines.
_OPENING_TURNS = 8
_TYPED_INTERRUPTIONS = ("UserNewTask", "UserInterruption", "UserRejection")
# Each notation gives a tool's `name` and its `arguments`, or one JSON object that holds both.
_NOTATIONS = [
    re.compile(pattern, re.DOTALL | re.MULTILINE)
    for pattern in (
        r"<tool_call>\s*(?P<arguments>\{(?:(?!</?tool_call>).)*+)</tool_call>",
        r"<function=(?P<name>[\w.-]+)>(?P<arguments>(?:(?!</?function[=>]).)*+)</function>",
        r"^Action(?: \d+)?: *(?P<name>[\w. -]+)\n+Action Input(?: \d+)?:(?P<arguments>.*)",
        r"^Action(?: \d+)?: *(?P<name>[\w.-]+)[\[(](?P<arguments>[^\n]*)[\])] *$",
        r"(?:^Action:|\A)\s*(?:```(?:json)?\s*)?(?P<arguments>\{.*\})\s*(?:```\s*)?\Z",
        r"^\[Tool call\] (?P<name>\S+)(?P<arguments>(?:\n  [^\n]*)*)",
        r"^<(?P<name>[a-z_]+)>\s*(?P<arguments><(?:(?!</?(?P=name)>).)*+)</(?P=name)>",
        r"^```(?P<name>bash)\n(?P<arguments>(?:(?!\n```).)*+)\n```",
    )
]
_ARGUMENTS = {  # by the first character of their call
    "<": re.compile(r"<(?:parameter=)?(\w+)>\n?(.*?)\n?(?:</(?:parameter|\1)>|\Z)", re.DOTALL),
    "[": re.compile(r"^  (\w+): (.*)", re.MULTILINE),
}
_INNER_RESULT = re.compile(
    r"^(?:Observation(?: \d+)?:((?s:.*?))(?=^(?:Thought|Action|Final Answer)\b|\Z)"
    r"|\[Tool result\].*((?:\n.+)*))",
    re.MULTILINE,
)
_RESULT = re.compile(
    r"\s*(?:(?i:observation)(?: \d+)?:|API output:|<tool_response>|EXECUTION RESULT of \[.*\]:"
    r"|New Terminal Output:|\[[a-z_]+\b(?s:.{0,2000}?)\] Result:)"
)
_CLINE_CONTEXT = re.compile(r"<environment_details>.*?(?:</environment_details>|\Z)", re.DOTALL)
_CLINE_TYPED = re.compile(
    r"(?:\A|(?<=\] Result:)(?=\s*<(?:answer|user_))|(?:feedback|instructions|New message)[^\n<]{0,200})\s*"
    r"<(task|feedback|answer|user_message)>(.*?)(?:</\1>|\Z)",
    re.DOTALL,
)
# Cline speaks to the user through tools.
_CLINE_REPLIES = ("attempt_completion", "ask_followup_question", "plan_mode_respond")
_CURSOR_TYPED = re.compile(
    r"(?:\A|(?<=>\n))\s?<user_query>((?:(?!<user_query>).)*)</user_query>\s*\Z", re.DOTALL
)


def with_text_calls(messages: list[Message]) -> list[Message]:
    """Make calls of what the agent wrote as text, where a result follows and so shows that it was run."""
    is_cline = any(m.role == "user" and "</environment_details>" in m.content for m in messages[:3])
    pieces = [piece for message in messages for piece in _pieces(message, is_cline)]
    for number, message in enumerate(pieces):
        if message.role != "assistant":
            continue
        after = pieces[number + 1] if number + 1 < len(pieces) else message
        marker = _RESULT.match(after.content) if after.role in ("user", "system") else None
        if not message.tool_calls and (marker or after.role == "tool" or is_cline):
            pieces[number] = message = _with_written_calls(message)
            if marker and message.tool_calls:
                output = after.content[marker.end() :].strip().removesuffix("</tool_response>").strip()
                pieces[number + 1] = updated(after, role="tool", content=output)
    if is_cline:
        pieces = list(_with_replies(pieces))
    return messages if pieces == messages else decode_messages(pieces)  # Decoding names each result.


def _pieces(message: Message, is_cline: bool) -> Iterator[Message]:
    """A message that holds the turns of several sides, as one message for each."""
    text = message.content
    parts: list[tuple[Role, str]] = []
    if is_cline and message.role in ("user", "tool"):
        text = _CLINE_CONTEXT.sub("", text).strip()
        typed = [found[2] for found in _CLINE_TYPED.finditer(text)]
        marker = _RESULT.match(text)
        rest = _CLINE_TYPED.sub("", text)[marker.end() if marker else 0 :]
        is_result = marker or message.role == "tool"
        parts = [("tool" if is_result else "system", rest), *(("user", one) for one in typed)]
    elif message.role == "user" and "<user_query>" in text and (query := _CURSOR_TYPED.search(text)):
        parts = [("system", text[: query.start()]), ("user", query[1])]
    elif message.role == "assistant" and (results := list(_INNER_RESULT.finditer(text))):
        starts = [0, *(found.end() for found in results)]
        for start, found in zip(starts, results, strict=False):
            parts += [("assistant", text[start : found.start()]), ("tool", found[1] or found[2] or "")]
        opening = _with_written_calls(Message(role="assistant", content=parts[0][1]))
        is_trace = opening.tool_calls and not message.tool_calls
        parts = [*parts, ("assistant", text[starts[-1] :])] if is_trace else []
    if not parts:
        yield message
    for number, (role, part) in enumerate(one for one in parts if one[1].strip() or one[0] == "tool"):
        plain = Message(role=role, at=message.at) if number else message
        yield updated(plain, role=role, content=part.strip())


def _with_written_calls(message: Message) -> Message:
    for notation in _NOTATIONS if message.content.count("\n") < _MAX_LINES else ():
        calls = [call for found in notation.finditer(message.content) for call in _calls_in(found)]
        if calls:
            # Terminus says everything in one JSON object.
            fields = json_fields(message.content)
            thoughts = (as_text(fields.get(key)) for key in ("analysis", "plan"))
            said = "\n".join([notation.sub("", message.content), *thoughts]).strip()
            return updated(message, content=said, tool_calls=calls)
    return message


def _calls_in(found: re.Match[str]) -> list[ToolCall]:
    text = found["arguments"]
    if name := found.groupdict().get("name"):
        pattern = _ARGUMENTS.get(found[0][0])
        named = dict(pattern.findall(text)) if pattern else {"command": text} if found[0][0] == "`" else {}
        return [ToolCall(name=name.strip(), arguments=named or decode_arguments(text.strip()))]
    fields = json_fields(text)
    if commands := objects(fields.get("commands")):
        return [ToolCall(name="bash_command", arguments=dict(command)) for command in commands]
    name = pick(fields, "name", "action", "tool")
    arguments = pick(fields, "arguments", "action_input", "args", "input", "parameters")
    return [ToolCall(name=name, arguments=decode_arguments(arguments))] if isinstance(name, str) else []


def _with_replies(messages: list[Message]) -> Iterator[Message]:
    is_reply = False
    for message in messages:
        call = message.tool_calls[0] if len(message.tool_calls) == 1 else None
        if call and call.name in _CLINE_REPLIES:
            words = as_text(pick(call.arguments, "result", "question", "response"))
            yield updated(message, content=f"{message.content}\n{words}".strip(), tool_calls=[])
        elif not (is_reply and message.role == "tool"):
            yield message
        elif typed := _CLINE_TYPED.match(message.content[message.content.find("<") :]):
            yield Message(role="user", content=typed[2].strip(), at=message.at)
        is_reply = bool(call and call.name in _CLINE_REPLIES)


def is_shell_run(record: Fields, items: Sequence[object]) -> bool:
    """A trajectory of SWE-agent or mini-swe-agent, by its header or by the shell output in its turns."""
    is_named = as_text(record.get("trajectory_format")).startswith("mini-swe-agent")
    if is_named or {"history", "trajectory"} <= record.keys():
        return True
    opening = pairwise(map(message_fields, items[:_OPENING_TURNS]))
    return any(_is_shell_output(after) and _with_call(before) is not before for before, after in opening)


def with_shell_calls(items: Sequence[object]) -> list[Any]:
    """Commands become calls and their output results. Only the task and interruptions stay user turns."""
    converted: list[Any] = []
    has_started = False
    for turn in chain.from_iterable(map(_turns_in, items)):
        role = stated_role(turn)
        interruption = pick(turn, "extra.interrupt_type")
        if role == "assistant":
            has_started = True
            turn = _with_call(turn)
        elif role == "user" and has_started and interruption not in _TYPED_INTERRUPTIONS:
            # With no command before it, this is the harness's complaint about the reply's format.
            is_output = converted[-1].get("tool_calls") and not interruption
            turn = {**turn, "role": "tool" if is_output else "system"}
        converted.append({**turn, "is_error": True} if _return_code(turn) else turn)
    return converted


def _turns_in(item: object) -> Iterator[Fields]:
    fields = message_fields(item)
    if fields.get("object") == "response":  # A whole reply of the Responses API.
        yield from objects(fields.get("output"))
    elif not fields.get("is_demo") and (fields.get("role") != "exit" or fields.get("content")):
        yield fields


def _is_shell_output(turn: Fields) -> bool:
    text = plain_text(pick(turn, *CONTENT_KEYS)) if stated_role(turn) == "user" else ""
    return bool(_RETURN_CODE.match(text) or _SHELL_PROMPT.search(text[-500:]))


def _with_call(turn: Fields) -> Fields:
    if turn.get("tool_calls"):
        return turn
    text = plain_text(pick(turn, *CONTENT_KEYS))
    blocks = list(_COMMAND.finditer(text))
    actions = as_list(pick(turn, "extra.actions"))
    command = as_text(turn.get("action") or (pick(actions[0], "command") if actions else None))
    # Where the log does not state the command, a reply with several blocks was refused and ran none.
    if not command and len(blocks) == 1:
        command = blocks[0]["fenced"] or blocks[0]["tagged"] or ""
    if not command.strip():
        return turn
    if blocks and command.strip() in blocks[-1][0]:
        text = text[: blocks[-1].start()] + text[blocks[-1].end() :]
    call = {"name": "bash", "arguments": {"command": command.strip()}}
    return {**turn, **dict.fromkeys(CONTENT_KEYS), "content": text.strip(), "tool_calls": [call]}


def _return_code(turn: Fields) -> int:
    if isinstance(code := as_fields(turn.get("extra")).get("returncode"), int):
        return code
    stated = _RETURN_CODE.match(plain_text(pick(turn, *CONTENT_KEYS)))
    return int(stated[1]) if stated else 0
