"""Evidence in the tool results against a success. It reads no one's wording, so it holds in any language."""

from collections.abc import Sequence

from extractor.records import Message
from extractor.text import coding
from extractor.text.logs import passes_tests
from extractor.text.signals import unrecovered_error
from extractor.text.tools import tool_uses


def doubt_about_success(messages: Sequence[Message], first: int, last: int) -> str | None:
    """Why a person should look before messages `first` to `last` become an example."""
    uses = tool_uses(messages, first, last)
    if error := unrecovered_error(uses, messages, last):
        return f"the last call, of {error.tool}, failed in message {error.message}"
    tests = coding.final_tests(uses) if coding.changes_code(uses) else None
    if tests and tests.result and not passes_tests(tests.result.content):
        return f"the last test run, in message {tests.result_number}, had failures"
    return None
