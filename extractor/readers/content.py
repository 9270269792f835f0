"""What a message holds: text, reasoning, tool calls, tool results, attachments and HTML."""

import re
from dataclasses import dataclass, field
from html.parser import HTMLParser
from typing import NamedTuple

from extractor.readers.options import check_count
from extractor.readers.values import (
    Fields,
    as_fields,
    as_flag,
    as_list,
    as_name,
    as_text,
    as_word,
    json_fields,
    objects,
    pick,
    snake_keys,
    unwrap_json,
)
from extractor.records import Message, ToolCall

RAW_ARGUMENTS = "input"
"""The key that holds tool arguments which are not a JSON object."""

_TEXT = frozenset("text input_text output_text summary_text reasoning_text refusal user_prompt".split())
_REASONING = frozenset({"thinking", "reasoning", "reasoning_content", "redacted_thinking"})
_REASONING_KEYS = "thinking reasoning text content summary reasoning_content reasoning_text".split()
_CALLS = tuple("tool_use tool_call toolcall function_call tool_call_chunk web_search_call mcp_call".split())
_RESULTS = ("tool_result", "tool_call_response", "function_response", "tool_return", "function_call_output")
# An approval names a call that its message also holds.
_NOT_SPOKEN = re.compile("step_start|cache_point|token_budget|source(?:_url)?|flag|tool_approval_.*")
# Gemini and Bedrock name a block by its only key, not by a type.
_KEYED = (
    *("function_call", "function_response", "tool_use", "tool_result", "reasoning_content", "cache_point"),
    *("inline_data", "file_data", "image", "image_url", "document", "video"),
)
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot", "local_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file", "document", "document_url", "container_upload"), "file"),
    **dict.fromkeys(("inline_data", "file_data", "blob", "uri", "binary", "media", "text_plain"), "file"),
}
# The OpenAI Agents SDK marks a failed tool only by the words that it sends in place of the result.
_FAILED_TOOL = re.compile("An error occurred while (?:running the tool|parsing tool arguments)")
_OUTPUT_KEYS = ("result", "output", "outputs", "results", "response", "observation", "tool_result")
_FAILED_OUTPUTS = ("error-text", "error-json", "execution-denied")
# Codex and Claude Code state a command's status above its output; Gemini CLI and Qwen Code below it.
_SHELL_HEADER = re.compile(
    r"(?:(?:(?:Process exited with code|Exit code:?) (?P<code>-?\d{1,9})"
    r"|Process running with session ID (?P<session>\w+)"
    r"|(?:Chunk ID|Wall time|Original token count|Total output lines): .*)(?:\n|\Z))+(?:Output:(?:\n|\Z))?"
)
_SHELL_OPENING = re.compile(r"(?s:Command: .*?\nDirectory: [^\n]*\n)?(?:Output|Stdout): ")
_SHELL_FOOTER = re.compile(
    r"(?=\n)(?:\nError: (?P<error>.*)(?=\nExit Code: \(none|\nExit Code: .*\nSignal))?"
    r"(?:\nExit Code: (?:(?P<code>-?\d{1,9})|\(none\)))?"
    r"(?:\n(?:Signal|Background PIDs|Process Group PGID): .*)*\Z"
)
_UNTRUSTED = re.compile(r"<untrusted_context>\n(.*)\n</untrusted_context>\s*", re.DOTALL)

_LOOKS_LIKE_HTML = re.compile(r"\s*<(?:p|div|br|html|span|ul|ol|h\d|table)\b[^<>]*>", re.IGNORECASE)
_BLOCKS = frozenset("p div li ul ol tr table blockquote pre hr h1 h2 h3 h4 h5 h6".split())
_UNSEEN = re.compile(r"(?is)<!--.*?(?:-->|\Z)|<![^<>]*>|<(script|style|title)\b[^<>]*>.*?(?:</\1\s*>|\Z)")
_NOT_A_TAG = re.compile(r"<(?![^<>]*>)")


@dataclass(slots=True)
class Content:
    """The blocks of a message, sorted by what they are."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """Tool results and system prompts, which some APIs put inside another role's message."""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, self.texts))

    @property
    def reasoning(self) -> str | None:
        return "\n".join(dict.fromkeys(filter(None, self.thoughts))) or None


def split_content(value: object) -> list[Content]:
    """A message's content, in more than one piece where it goes on after a tool's result."""
    if isinstance(value, str):
        return [Content([value])]
    check_count(len(as_list(value)))
    pieces = [Content()]
    for block in value if isinstance(value, list | tuple) else [value]:
        kind, fields = _classify(block)
        if pieces[-1].results and not kind.endswith((*_RESULTS, "tool_error")):
            pieces.append(Content())
        _add_block(pieces[-1], kind, fields, block)
    return pieces


def plain_text(value: object) -> str:
    """A tool's output or a prompt as text: blocks are joined, and other data stays JSON."""
    if isinstance(value, str):
        return value
    blocks = as_list(value) or [value]
    if all(isinstance(block, str) for block in blocks) or not all(map(_is_shown_as_text, blocks)):
        return as_text(value)
    return "\n".join(piece.text for piece in split_content(value))


def placeholder(kind: str, name: object = None) -> str:
    label = as_name(name)
    return f"[{kind}: {label[:80]}]" if label and not label.startswith("data:") else f"[{kind}]"


def with_files(text: str, files: object) -> str:
    names = (pick(file, "file_name", "filename", "name", "title") for file in objects(files))
    return "\n".join(filter(None, [text, *(placeholder("file", name) for name in names)]))


def decode_call(value: object) -> ToolCall:
    fields = as_fields(value)
    inner = as_fields(fields.get("function")) or as_fields(fields.get("custom")) or fields
    arguments = pick(inner, "arguments", "args", "input", "parameters", "action")
    name = as_name(pick(inner, "name", "tool_name", "toolName", "function_name"))
    name = name or as_word(fields.get("type")).removesuffix("_call") or "tool"
    call_id = as_name(pick(fields, "call_id", "callId", "tool_call_id", "toolCallId", "tool_use_id", "id"))
    return ToolCall(name=name, arguments=decode_arguments(arguments), id=call_id)


def decode_arguments(value: object) -> dict[str, object]:
    decoded = unwrap_json(value)
    if decoded in (None, "", {}):
        return {}
    return dict(as_fields(decoded)) or {RAW_ARGUMENTS: decoded}


def decode_result(fields: Fields) -> Message:
    output = pick(fields, "content", "output", "result", "response", "tools")
    is_failure = pick(output, "type") in _FAILED_OUTPUTS  # Vercel's AI SDK
    text = plain_text(pick(output, "value", "reason", "type") if is_failure else output)
    return Message(
        role="tool",
        content=text,
        tool_call_id=as_name(pick(fields, "tool_use_id", "tool_call_id", "call_id", "id")),
        name=as_name(pick(fields, "name", "tool_name")),
        is_error=is_failure or has_failed(fields, text),
    )


def result_in_call(call: Fields) -> Message | None:
    """The result that some logs, hosted tools and Vercel's AI SDK keep in the call itself."""
    fields = snake_keys(call)
    error = fields.get("error") or fields.get("error_text")
    if fields.get("state") in ("output-error", "output-denied"):
        error = error or pick(fields, "approval.reason") or fields["state"]
    outputs = [output for key in _OUTPUT_KEYS if (output := fields.get(key)) is not None]
    if not (error or outputs) or fields.get("type") == "invalid_tool_call":
        return None
    output = outputs[0] if outputs and (not error or error is True) else error
    failed = bool(error) or has_failed(fields)
    return decode_result({"content": output, "call_id": decode_call(call).id, "is_error": failed})


def has_failed(result: Fields, text: str = "") -> bool:
    """Whether the source marks a tool's result as an error."""
    is_flagged = as_flag(pick(result, "is_error", "isError")) or result.get("successful") is False
    is_flagged = is_flagged or as_word(result.get("status")) in ("error", "failed")
    return is_flagged or bool(_FAILED_TOOL.match(text))


def reasoning_text(fields: Fields) -> str:
    """The readable part of a reasoning block; encrypted reasoning has none."""
    for name in _REASONING_KEYS:
        parts = as_list(fields.get(name)) or [fields.get(name)]
        texts = [part if isinstance(part, str) else pick(part, "text") for part in parts]
        if text := "\n".join(text for text in texts if text and isinstance(text, str)):
            return text
    return ""


def _classify(block: object) -> tuple[str, Fields]:
    if isinstance(block, str):
        return "text", {"text": block}
    fields = as_fields(block)
    if fields.get("type") == "text" and "text" in fields:
        return "text", fields
    fields = snake_keys(fields)
    if kind := as_word(pick(fields, "type", "part_kind")):
        return kind.replace("-", "_"), fields
    for key in _KEYED:
        if fields.get(key) is not None:
            return key, snake_keys(as_fields(fields[key]))
    if isinstance(fields.get("text"), str):
        return "thinking" if fields.get("thought") else "text", fields
    return "", fields


def _is_shown_as_text(block: object) -> bool:
    """Tool output that merely has a `type` or a `text` field among others is data, not a block."""
    kind, fields = _classify(block)
    if kind in _TEXT and isinstance(pick(fields, "text", "content", "value"), str):
        return "type" in fields or len(fields) == 1
    payloads = ("source", "image_url", "data", "base64", "file_id", "file_data", "image", "input_audio")
    return kind in _MEDIA and any(name in fields for name in payloads)


def _add_block(content: Content, kind: str, fields: Fields, block: object) -> None:
    if kind in _TEXT:
        content.texts.append(as_text(pick(fields, "text.value", "text", "content", "refusal", "value")))
    elif kind in _REASONING:
        content.thoughts.append(reasoning_text(fields))
    elif kind.endswith(_CALLS):
        _add_call(content, fields)
    elif kind == "function_response" and (response := as_fields(fields.get("response"))):
        # Gemini wraps a result as `{"output": ...}`, and a failure as `{"error": ...}`.
        is_wrapped = response.keys() in ({"output"}, {"error"}, {"result"})
        failed = bool(response.get("error")) or response.get("status") == "error"
        output = next(iter(response.values())) if is_wrapped else response
        content.results.append(decode_result({**fields, "response": output, "is_error": failed}))
    elif kind.endswith(_RESULTS):
        content.results.append(decode_result(fields))
    elif kind == "system_prompt":
        content.results.append(Message(role="system", content=as_text(fields.get("content"))))
    elif kind == "tool_invocation" and "tool_invocation" in fields:
        _add_call(content, snake_keys(as_fields(fields["tool_invocation"])))
    elif kind == "retry_prompt" or (kind == "tool_error" and "tool_name" in fields):
        content.results.append(decode_result({**fields, "output": fields.get("error"), "is_error": True}))
    elif _NOT_SPOKEN.fullmatch(kind):
        pass
    elif (kind.startswith("tool_") or kind == "dynamic_tool") and "tool_call_id" in fields:
        _add_call(content, {"name": fields.get("tool_name") or kind.removeprefix("tool_"), **fields})
    elif kind in _MEDIA:
        media = as_word(pick(fields, "modality", "mime_type", "media_type")).partition("/")[0]
        name = pick(fields, "filename", "file_name", "title", "name", "file.filename")
        content.texts.append(placeholder(media if media in _MEDIA.values() else _MEDIA[kind], name))
    elif not kind:
        content.texts.append(as_text(block))
    else:
        text = pick(fields, "text", "content")
        content.texts.append(text if isinstance(text, str) else placeholder(kind[:40]))


def _add_call(content: Content, block: Fields) -> None:
    content.calls.append(decode_call(block))
    if result := result_in_call(block):
        content.results.append(result)


class ShellOutput(NamedTuple):
    """What a command printed, and how it ended."""

    text: str
    exit_code: int | None = None
    session: str | None = None
    """Codex's id for a command that is still running."""


def shell_output(text: str) -> ShellOutput:
    """Take off what a coding agent wraps around a command's output, so that one error reads alike in all.

    Text in no known wrapper is returned as it is. A silent failure is given its exit code as its text.
    """
    if text.rstrip().endswith("</hook_context>"):  # Gemini CLI appends what a hook said.
        text = text.rpartition("<hook_context>")[0].rstrip()
    text = fenced[1] if (fenced := _UNTRUSTED.fullmatch(text)) else text
    report = json_fields(text) if text.startswith("{") else {}
    code = pick({**report, **as_fields(report.get("metadata"))}, "exit_code")
    session = as_name(report.get("session_id")) if "wall_time_seconds" in report else None
    if isinstance(report.get("output"), str) and (isinstance(code, int) or session):
        text = report["output"]
    elif (header := _SHELL_HEADER.match(text)) and (header["code"] or header["session"]):
        text, code, session = text[header.end() :], header["code"], header["session"]
    elif (opening := _SHELL_OPENING.match(text)) and (footer := _SHELL_FOOTER.search(text[-2000:])):
        error = "" if footer["error"] in (None, "(none)") else footer["error"]
        printed = text[opening.end() : len(text) - len(footer[0])].removesuffix("(empty)")
        text, code = "\n".join(filter(None, (printed, error))), footer["code"]
    else:
        return ShellOutput(text)
    status = None if code is None else int(code)
    return ShellOutput(text or (f"Exit code {status}" if status else ""), status, session)


def html_to_text(html: str) -> str:
    parser = _TextCollector()
    # Older versions of the parser raise on Outlook's marked sections, and take quadratic time on open tags.
    parser.feed(_NOT_A_TAG.sub("&lt;", _UNSEEN.sub("", html)))
    parser.close()
    lines = (line.rstrip() for line in "".join(parser.pieces).replace("\xa0", " ").split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def text_of(body: str) -> str:
    """The text of a field that holds HTML in some exports and plain text in others."""
    is_html = _LOOKS_LIKE_HTML.match(body) and body.rstrip().endswith(">")
    return html_to_text(body) if is_html else body.strip()


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._is_preformatted = False
        self._link: tuple[str, int] | None = None
        """The open link's address, and the piece at which its text starts."""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._is_preformatted |= tag == "pre"
        if tag in _BLOCKS and not self._is_at_line_start():
            self.pieces.append("\n")
        if tag == "a":
            self._link = dict(attrs).get("href") or "", len(self.pieces)
        elif tag == "img":
            self.pieces.append(placeholder("image", dict(attrs).get("alt")))
        elif mark := {"br": "\n", "li": "- "}.get(tag):
            self.pieces.append(mark)

    def handle_endtag(self, tag: str) -> None:
        self._is_preformatted &= tag != "pre"
        if tag in _BLOCKS and not self._is_at_line_start():
            self.pieces.append("\n")
        elif tag in ("td", "th"):
            self.pieces.append(" ")
        elif tag == "a" and self._link:
            address, start = self._link
            self._link = None
            if address.startswith("http") and "".join(self.pieces[start:]).strip() not in address:
                self.pieces.append(f" ({address})")

    def handle_data(self, data: str) -> None:
        if not self._is_preformatted:
            data = re.sub(r"[ \t\r\n]+", " ", data)
            data = data.lstrip(" ") if self._is_at_line_start() else data
        if data:
            self.pieces.append(data)

    def _is_at_line_start(self) -> bool:
        return not self.pieces or self.pieces[-1].endswith("\n") or self.pieces[-1] == "- "
