"""Runs of agents that write a shell command in their text and get its output back as a user turn."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from extractor.readers.content import plain_text
from extractor.readers.envelopes import CONTENT_KEYS, message_fields, stated_role
from extractor.readers.values import Fields, as_fields, as_list, as_text, dig, first, objects

_COMMAND = re.compile(
    r"```(?:bash|sh|mswea_bash_command)?[ \t]*\n(?P<fenced>(?:(?!\n```).)*+)\n```"
    r"|<mswea_bash_command>(?P<tagged>(?:(?!</?mswea_).)*+)</mswea_bash_command>",
    re.DOTALL,
)
_RETURN_CODE = re.compile(r'\s*(?:<returncode>|\{\s*"returncode": )(-?\d{1,9})')
_SHELL_PROMPT = re.compile(r"\(Current directory: [^\n]*\)\nbash-\$\s*\Z")
_OPENING_TURNS = 8
_TYPED_INTERRUPTIONS = ("UserNewTask", "UserInterruption", "UserRejection")


def is_shell_run(record: Fields, items: Sequence[object]) -> bool:
    """A trajectory of SWE-agent or mini-swe-agent, by its header or by the shell output in its turns."""
    if as_text(record.get("trajectory_format")).startswith("mini-swe-agent"):
        return True
    if "history" in record and "trajectory" in record:
        return True
    opening = map(message_fields, items[:_OPENING_TURNS])
    return any(
        _is_shell_output(after) and _with_call(before) is not before for before, after in pairwise(opening)
    )


def with_shell_calls(items: Sequence[object]) -> list[Any]:
    """Commands become calls and their output results. Only the task and interruptions stay user turns."""
    turns = [turn for item in items for turn in _turns_in(item)]
    converted: list[Any] = []
    has_started = False
    for turn in turns:
        role = stated_role(turn)
        if role == "assistant":
            has_started = True
            turn = _with_call(turn)
        elif (
            role == "user"
            and has_started
            and dig(turn, "extra", "interrupt_type") not in _TYPED_INTERRUPTIONS
        ):
            # With no command before it, this is the harness's complaint about the reply's format.
            is_output = converted[-1].get("tool_calls") and not dig(turn, "extra", "interrupt_type")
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
    text = first(turn, *CONTENT_KEYS)
    if stated_role(turn) != "user" or not isinstance(text, str | list):
        return False
    text = plain_text(text)
    return bool(_RETURN_CODE.match(text) or _SHELL_PROMPT.search(text[-500:]))


def _with_call(turn: Fields) -> Fields:
    if turn.get("tool_calls"):
        return turn
    text = plain_text(first(turn, *CONTENT_KEYS))
    blocks = list(_COMMAND.finditer(text))
    actions = as_list(dig(turn, "extra", "actions"))
    command = as_text(turn.get("action") or (dig(actions[0], "command") if actions else None))
    # Where the log does not state the command, a reply with several blocks was refused and ran none.
    if not command and len(blocks) == 1:
        command = blocks[0]["fenced"] or blocks[0]["tagged"] or ""
    if not command.strip():
        return turn
    if blocks and command.strip() in blocks[-1][0]:
        text = text[: blocks[-1].start()] + text[blocks[-1].end() :]
    return {
        **{key: value for key, value in turn.items() if key not in CONTENT_KEYS},
        "content": text.strip(),
        "tool_calls": [{"name": "bash", "arguments": {"command": command.strip()}}],
    }


def _return_code(turn: Fields) -> int:
    if isinstance(code := as_fields(turn.get("extra")).get("returncode"), int):
        return code
    stated = _RETURN_CODE.match(plain_text(first(turn, *CONTENT_KEYS)))
    return int(stated[1]) if stated else 0
