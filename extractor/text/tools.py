"""Read tool results: pair them with their calls, and find their errors, test verdicts and diffs."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from extractor.records import Message, ToolCall
from extractor.text.strings import elide, shorten, unquoted, without_base64
from extractor.text.words import plain_words

_LARGEST_JSON = 200_000
_ERROR_FIELDS = ("error", "errors", "stderr", "message", "output", "stdout")
_ERROR_TEXT = re.compile(
    r"\W{0,3}(?:tool_use_error|error\b(?![ _](?:rate|count|log|handl))|fatal\b|failed\b|failure\b|exception\b"
    r"|traceback \(most recent|[\w.]{0,40}(?:error|exception)[:(]|permission denied|timed out"
    r"|(?:http )?[45]\d\d (?:bad|unauth|forbid|not found|conflict|too many|internal|service|gateway))",
    re.I,
)
_EXIT_CODE = re.compile(r"(?:^|\n)(?:process |command )?exit(?:ed with)?[ _](?:code|status):? -?[1-9]", re.I)
_DIFF = re.compile(r"^(?:diff --git |@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@|\*\*\* (?:Update|Add) File: )", re.M)
# The summaries of pytest, unittest, Jest, Mocha, Cargo, Go, Maven, RSpec and their like.
_TESTS_FAILED = re.compile(
    r"\b[1-9]\d* (?:tests? )?(?:failed|failing|failures?)\b|^FAILED \(|^(?:--- )?FAIL\b|test result: FAILED"
    r"|\b(?:Failures|Errors|Failed): +[1-9]|\b[1-9]\d* (?:errors?|exceptions?)\b.* in \d|BUILD FAIL"
)
_TESTS_PASSED = re.compile(
    r"\b[1-9]\d* (?:tests? )?(?:passed|passing)\b|^OK(?: \(.*\))?$|^ok\s+\S+\s+(?:[\d.]+s|\(cached\))"
    r"|\bTests run: [1-9]|\b[1-9]\d* (?:examples?|tests?), 0 failures|\bPassed: +[1-9]"
)
_TEST_COUNT = re.compile(r"^Ran \d+ tests? in ")
# The first pattern that matches any line names the cause best.
_CAUSES = (
    re.compile(r"^(?:E +)?[\w.]*(?:Error|Exception|DoesNotExist|NotFound|Denied|Exit|Interrupt)\b(?::|$)"),
    re.compile(
        r"(?:^|[:\]] )(?:fatal(?: error)?|error|panic)(?:\[\w+\]| [A-Z]+\d+)?:|^npm (?:ERR!|error)", re.I
    ),
    re.compile(r"^[a-z_][\w.]*\.[A-Z]\w+: "),
    re.compile(r"not found|no such file|permission denied|timed out|refused|cannot |unable to ", re.I),
    re.compile(r"^FAIL|^ERROR\b"),
)
_LINE_LENGTH = 200
_MOST_TELLING_LINES = 6
_SUMMARY_REACH = 600

# What Claude Code, Codex, Gemini CLI and SWE-agent put around a command's output.
_WRAPPING = re.compile(
    r"</?(?:untrusted_context|tool_use_error|output)>|<returncode>-?\d+</returncode>"
    r"|\A(?:<untrusted_context>\s*)?Command: .*\nDirectory: .*"
    r"|^(?:(?:Error: )?(?:(?:Process|Command) )?Exit(?:ed with)? code:? -?\d+|Script (?:completed|failed)"
    r"|(?:Chunk ID|Original token count|Total output lines|Process Group PGID|Background PIDs|Signal): .*"
    r"|Wall time:? [\d.]+ seconds|(?:Error|Stdout|Stderr): \((?:none|empty)\)|Shell cwd was reset to .*)\r?$"
    r"|^(?:Output|Stdout|Stderr): ?",
    re.I | re.M,
)
# The same in an error that an earlier release stored, which put all its lines into one.
_FLATTENED_WRAPPING = re.compile(
    r"wall time|process exited|chunk id: \w+|original token count|process group pgid|background pids"
    r"|untrusted_context|\b(?:output|stdout|stderr|signal):|\((?:none|empty|eval)\)"
)
_PATH = re.compile(r"(?<!\S)\S*[/\\]\S*|(?<![\w.-])[\w.-]+\.(?:py|[jt]sx?|go|rs|java|rb|c|cpp|sh)\b")
_ERROR_CODE = re.compile(r"[a-z]{0,4}\d{3,5}")
# What any error or test summary may say, and so tells none from another.
_ANY_ERROR = frozenset(
    """a an the in at on is was with error errors err exception fatal fail failed failure failures traceback
    most recent call last line bash sh zsh command exit exited code status returned non zero e s test tests
    passed skipped warning warnings deselected xfailed seconds true false tool use""".split()
)
# These are about the code that was just written, so what mended one does not mend the next.
_OWN_CODE = frozenset(["syntaxerror", "indentationerror"])


@dataclass
class ToolUse:
    """A call with its result, if one came. The numbers are those of their messages."""

    number: int
    call: ToolCall
    result_number: int | None = None
    result: Message | None = None

    @property
    def failed(self) -> bool:
        return self.result is not None and is_error(self.result)


def is_error(result: Message) -> bool:
    if result.is_error:
        return True
    text = result.content.lstrip()
    if (fields := _fields_of(text)) is None:
        return bool(_ERROR_TEXT.match(text) or _EXIT_CODE.search(f"{text[:200]}\n{text[-200:]}"))
    exit_code = fields.get("exit_code", fields.get("returncode"))
    return (
        any(fields.get(name) for name in ("error", "errors", "is_error", "isError"))
        or any(fields.get(name) is False for name in ("success", "ok"))
        or fields.get("status") == "error"
        or (isinstance(exit_code, int) and exit_code != 0)
    )


def error_text(result: Message) -> str:
    """What a failed result says, without the JSON that may wrap it."""
    fields = _fields_of(result.content.lstrip()) or {}
    # A flag such as `"error": true` or `"error": false` says nothing of what went wrong.
    telling = (value for value in map(fields.get, _ERROR_FIELDS) if value and value is not True)
    said = next(telling, None)
    return without_base64(result.content if said is None else unquoted(said))


def _fields_of(text: str) -> dict[str, object] | None:
    try:
        return json.loads(text) if text.startswith("{") and len(text) <= _LARGEST_JSON else None
    except (ValueError, RecursionError):
        return None


def tool_uses(messages: Sequence[Message], first: int, last: int) -> list[ToolUse]:
    """Calls made in the span. Some logs reuse ids or have none, so a result answers the oldest open match."""
    uses: list[ToolUse] = []
    waiting: list[ToolUse] = []
    for number in range(first, len(messages) + 1):
        message = messages[number - 1]
        if message.role == "tool":
            use = next((u for u in waiting if u.call.id and u.call.id == message.tool_call_id), None)
            use = use or next((u for u in waiting if message.name in (None, u.call.name)), None)
            if use:
                use.result_number = number
                use.result = message
                waiting.remove(use)
        elif number > last:
            break
        elif message.tool_calls:
            calls = [ToolUse(number, call) for call in message.tool_calls]
            uses += calls
            waiting = [*waiting[-64:], *calls]
    return uses


def has_diff(text: str) -> bool:
    return bool(_DIFF.search(text))


def passes_tests(output: str) -> bool | None:
    """What a test runner's summary says, or None when the output holds no summary."""
    lines = _lines(output)
    if any(_TESTS_FAILED.search(line) for line in lines):
        return False
    # On its own, a line that reads OK could come from any program.
    has_count = any(_TEST_COUNT.match(line) for line in lines)
    passes = (line for line in lines if _TESTS_PASSED.search(line))
    return True if any(has_count or not line.startswith("OK") for line in passes) else None


def passing_summary(output: str) -> str | None:
    """The line that ends a test run in which nothing failed, such as "5 passed"."""
    ending = _unwrapped(output[-_SUMMARY_REACH:])
    if not passes_tests(ending):
        return None
    return next(shorten(line.strip("= "), 80) for line in _lines(ending)[::-1] if _TESTS_PASSED.search(line))


def error_line(output: str, limit: int) -> str:
    """The line that says what went wrong: of a traceback its exception, and of a short error all of it."""
    output = _unwrapped(output)
    lines = _lines(output)
    if len(lines) <= 1 or (len(output) <= limit and "Traceback" not in output):
        # Some agents keep what was printed before the error, and others do not.
        named = (at for at, line in enumerate(lines) if any(cause.search(line) for cause in _CAUSES[:2]))
        return shorten(" ".join(lines[next(named, 0) :]), limit)
    for pattern in (*_CAUSES, _TESTS_FAILED):
        if causes := [line for line in lines if pattern.search(line)]:
            # An exception comes last in its traceback; a compiler's later errors follow from its first.
            return shorten(causes[-1] if pattern is _CAUSES[0] else causes[0], limit)
    return shorten(lines[-1], limit)


def error_key(error: str) -> int:
    """A signed 32-bit number for an error line, whatever its paths and numbers. 0 when it says too little."""
    text = _PATH.sub(" ", _FLATTENED_WRAPPING.sub(" ", plain_words(error).lower()))
    parts = [part for part in dict.fromkeys(re.findall(r"[^\W_]+", text)) if part not in _ANY_ERROR]
    words = [part for part in parts if not any(map(str.isdigit, part))]
    if not _OWN_CODE.isdisjoint(words):
        return 0
    # `ModuleNotFoundError: No module named 'x'` is also reported without its class.
    message = [word for word in words if not word.endswith(("error", "exception"))]
    if len(message) >= 3:
        words = message
    elif len(words) < 2:
        codes = [part for part in parts if _ERROR_CODE.fullmatch(part)]
        if not codes and not message:
            return 0
        words += codes
    return zlib.crc32(f"!{' '.join(sorted(words))}".encode()) - 2**31


def excerpt(output: str, limit: int) -> str:
    """Both ends of a long output, and the verdicts and errors between them."""
    ends = elide(output, limit)
    if ends == output:
        return output
    patterns = (_TESTS_FAILED, _TESTS_PASSED, _TEST_COUNT, *_CAUSES[:2])
    telling = dict.fromkeys(
        shorten(line, _LINE_LENGTH) for line in _lines(output) if any(p.search(line) for p in patterns)
    )
    missing = [line for line in telling if line not in ends][-_MOST_TELLING_LINES:]
    if not missing:
        return ends
    return ends.replace(" …(shortened)… ", "\n".join([" …", *missing, "… "]), 1)


def _unwrapped(output: str) -> str:
    """What a command printed, without what the coding agent that ran it put around it."""
    if "<untrusted_context>" in output:
        output = output.replace("&lt;", "<").replace("&gt;", ">")
    return _WRAPPING.sub("", output).strip() or output


def _lines(output: str) -> list[str]:
    plain = re.sub(r"\x1b\[[\d;]*m", "", output)
    return [line.strip()[: _LINE_LENGTH * 2] for line in plain.splitlines() if line.strip()]
