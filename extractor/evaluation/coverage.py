"""Look for the agent's real next step in a recalled block, with no language model."""

import functools
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from extractor.evaluation.moves import Embed, Move, portable_name
from extractor.evaluation.turns import Addition
from extractor.recall.blocks import FULL_LENGTH
from extractor.recall.render import CONTINUATION
from extractor.recall.steps import step_line
from extractor.records import Step
from extractor.records.moments import NextStep
from extractor.text.shell import program_of
from extractor.text.strings import shorten

# The cosine from which two replies count as one step. docs/evaluation.md says how well it tells them apart.
SAME_REPLY = 0.7
# A block shows only the beginning of a long reply, so only beginnings are compared.
_REPLY_LENGTH = 240
_LINES_EMBEDDED = 3
_VECTORS_KEPT = 10_000

_SLOT = re.compile(r"\[[a-z ]+\]")
_WORD = re.compile(r"[^\W\d_]+")
_FEWEST_TEMPLATE_WORDS = 4
_TEMPLATE_WORDS_IN_REPLY = 0.85
_REPLY_WORDS_IN_TEMPLATE = 0.5

_FIELD = re.compile(r"- (\w+)(?: \([^)]*\))?: (.+)|<(\w+)>(.+)</\w+>")
_CALL_FIELDS = ("call", "got_past_it_with")
_REPLY_FIELDS = ("reply", "step")
# A block writes a call as `refund(order=7)`, and a command as `bash: make test`.
_CALL = re.compile(r"([^\s(]+?)(?:\(|: (.*))", re.DOTALL)


@dataclass
class _Steps:
    calls: set[str] = field(default_factory=set)
    """The gist of each call, such as `refund` or `$ pytest`."""
    replies: list[str] = field(default_factory=list)


class Coverage:
    """Tells whether a block holds the agent's real next step.

    Two steps are the same if they call one tool, run one program, or are replies of one meaning.
    """

    def __init__(self, embed: Embed) -> None:
        self._vector = functools.lru_cache(_VECTORS_KEPT)(lambda text: embed([text])[0])

    def holds(self, shown: Addition, actual: Sequence[Move]) -> bool:
        return self._has(_steps_in(shown.text), actual)

    def is_right(self, step: NextStep, actual: Sequence[Move]) -> bool:
        steps = _Steps(calls={_gist_of(suggested_move(step))}) if step.tool else _Steps(replies=[step.text])
        return self._has(steps, actual)

    def _has(self, steps: _Steps, actual: Sequence[Move]) -> bool:
        if actual[0].tool:
            return not steps.calls.isdisjoint(map(_gist_of, actual))
        reply = shorten(actual[0].reply, _REPLY_LENGTH)
        texts = dict.fromkeys(shorten(text, _REPLY_LENGTH) for text in steps.replies)
        if reply in texts or any(_fills_in(reply, text) for text in texts):
            return True
        closest = sorted(texts, key=lambda text: -_overlap(text, reply))[:_LINES_EMBEDDED]
        return any(float(self._vector(reply) @ self._vector(text)) >= SAME_REPLY for text in closest)


def suggested_move(step: NextStep) -> Move:
    if step.tool:
        return Move(tool=portable_name(step.tool), arguments=step.arguments)
    return Move(reply=step.text)


def _steps_in(block: str) -> _Steps:
    """The steps are read from the block's text, so one that it had no room for does not count."""
    steps = _Steps()
    for line in block.replace(CONTINUATION, "; ").split("\n"):
        if not (found := _FIELD.fullmatch(line)) or " FAILED" in line:
            continue
        name = found[1] or found[3]
        text = found[2] or html.unescape(found[4])
        if name in _CALL_FIELDS:
            steps.calls.add(_gist(text))
        elif name in _REPLY_FIELDS:
            steps.replies.append(text)
    return steps


def _gist_of(call: Move) -> str:
    step = Step(message=1, kind="tool", tool=call.tool, arguments=call.arguments)
    return _gist(step_line(step, FULL_LENGTH).text.replace("\n", "; "))


def _gist(written_call: str) -> str:
    """The tool's name. A shell is one tool for everything, so there it is the program that is run."""
    if not (call := _CALL.match(written_call)):
        return written_call
    if call[2]:
        return f"$ {program_of(call[2]).removeprefix('python -m ')}"
    return portable_name(call[1])


def _fills_in(reply: str, template: str) -> bool:
    """Whether a reply is another user's with its slots filled, which moves an embedding a long way."""
    if not _SLOT.search(template):
        return False
    wanted = set(_WORD.findall(_SLOT.sub(" ", template).lower()))
    said = set(_WORD.findall(reply.lower()))
    least = (
        _FEWEST_TEMPLATE_WORDS,
        _TEMPLATE_WORDS_IN_REPLY * len(wanted),
        _REPLY_WORDS_IN_TEMPLATE * len(said),
    )
    return len(wanted & said) >= max(least)


def _overlap(one: str, other: str) -> float:
    """The share of three-letter runs that two texts have in common. It needs no spaces between words."""
    first, second = ({text[at : at + 3].lower() for at in range(len(text))} for text in (one, other))
    return len(first & second) / len(first | second)
