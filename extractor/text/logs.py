"""Find the lines that matter in a tool's text output: errors, test verdicts and diffs."""

import re

from extractor.text.strings import elide, shorten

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


def error_line(output: str, limit: int) -> str:
    """The line that says what went wrong: of a traceback its exception, and of a short error all of it."""
    lines = _lines(output)
    if len(lines) <= 1 or (len(output) <= limit and "Traceback" not in output):
        return shorten(output, limit)
    for pattern in (*_CAUSES, _TESTS_FAILED):
        if causes := [line for line in lines if pattern.search(line)]:
            # An exception comes last in its traceback; a compiler's later errors follow from its first.
            return shorten(causes[-1] if pattern is _CAUSES[0] else causes[0], limit)
    return shorten(lines[-1], limit)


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


def _lines(output: str) -> list[str]:
    plain = re.sub(r"\x1b\[[\d;]*m", "", output)
    return [line.strip()[: _LINE_LENGTH * 2] for line in plain.splitlines() if line.strip()]
