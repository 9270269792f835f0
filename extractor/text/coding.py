"""What a coding agent's tool calls show about its work."""

import re
from collections.abc import Sequence

from extractor.records import ToolCall
from extractor.text.logs import has_diff, passes_tests
from extractor.text.strings import unquoted
from extractor.text.tools import ToolUse

_EDITING_TOOL = re.compile(
    r"^(?:edit|write|multi_?edit|notebook_?edit)$|patch$|str_?replace|(?:edit|write|create|replace)\w*file",
    re.I,
)
_SHELL_TOOL = re.compile(r"bash|shell|terminal|exec|command", re.I)
_EDITING_COMMAND = re.compile(
    r"\b(?:sed|perl) +-\w*i|\bgit +apply\b|\b(?:apply_)?patch\b|\btee\b|\.write(?:_text|lines)?\("
    r"|(?<![-=\d&>])>>? *(?!/dev/|/tmp/)[\w./-]+\.[a-z]{1,4}\b(?<!\.log)(?<!\.txt)"
)


def changes_code(uses: Sequence[ToolUse]) -> bool:
    return any(is_edit(use.call) or (use.result and has_diff(use.result.content)) for use in uses)


def final_tests(uses: Sequence[ToolUse]) -> ToolUse | None:
    """The last test run, unless the code was changed after it."""
    for use in reversed(uses):
        if _verdict(use) is not None:
            return use
        if is_edit(use.call):
            return None
    return None


def is_proven(uses: Sequence[ToolUse]) -> bool:
    """Whether tests that failed earlier pass at the end. Tests that passed all along say nothing of a fix."""
    final = final_tests(uses)
    if final is None or not _verdict(final):
        return False
    return any(use.call.arguments == final.call.arguments and _verdict(use) is False for use in uses)


def _verdict(use: ToolUse) -> bool | None:
    return passes_tests(use.result.content) if use.result else None


def is_edit(call: ToolCall) -> bool:
    """Whether a call changes a file, going by the tool's name or the shell command."""
    if _EDITING_TOOL.search(call.name):
        return True
    return bool(_SHELL_TOOL.search(call.name) and _EDITING_COMMAND.search(unquoted(call.arguments)))
