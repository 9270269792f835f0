"""Check that the model's prose invents no number, id or tool, and copies nothing from our example."""

import re
from collections.abc import Iterator, Sequence

from extractor.records import Message
from extractor.text import strings_in, unquoted

# The subjects of prompts/example.md; a test keeps the two in step.
EXAMPLE_WORDS = ("telescope", "wobbly", "tripod", "clamp", "which part moves")

_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+(?:\.\d+)?")
_WORD = re.compile(r"[A-Za-z0-9]+(?:[_-][A-Za-z0-9]+)*")
# A number with its unit, or a range, rather than an id: 2pm, 13th-16th, 3-day.
_MEASURE = re.compile(r"\d+[a-z]{0,5}(?:-(?:\d+[a-z]{0,5}|[a-z]+))*|[a-z]{3,}(?:-[a-z]+)*-\d{1,2}", re.I)
_OWN_NUMBERING = re.compile(
    r"\b(?:messages?|steps?|turns?) \d+(?:(?:-|–|, | to | and )\d+)*|\[\d+\]|(?:^"
    r"|(?<=[\s(]))\d\d?\)|(?:^|(?<=[.:;\n] ))\d\. ",
    re.I,
)
_SPELLED = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty",
    "- first second third fourth fifth sixth seventh eighth ninth tenth",
    "- january february march april may june july august september october november december",
)
_VALUE_OF_WORD = {word: str(value) for words in _SPELLED for value, word in enumerate(words.split())}


class Facts:
    """What a transcript contains. `allowed` adds the wording of the schema and the instructions."""

    def __init__(self, messages: Sequence[Message], allowed: str) -> None:
        parts = []
        for message in messages:
            parts += [message.content, message.reasoning or "", message.name or ""]
            parts += [f"{call.name} {unquoted(call.arguments)}" for call in message.tool_calls]
        self._text = "\n".join([*parts, allowed]).lower()
        self._numbers: set[str] | None = None
        self._squeezed: str | None = None

    def flaw(self, content: object, had_example: bool) -> str | None:
        """What is not in the transcript. It names only invented text, so it is safe to store and log."""
        for prose in strings_in(content):
            if had_example and (
                word := next((w for w in EXAMPLE_WORDS if w in prose.lower() and w not in self._text), None)
            ):
                return f"'{word}' comes from the prompt's example, not from the conversation"
            if invented := next(self._invented(_OWN_NUMBERING.sub(" ", prose)), None):
                return f"'{invented[:40]}' does not occur in the conversation"
        return None

    def _invented(self, prose: str) -> Iterator[str]:
        for word in _WORD.findall(prose):
            has_digit = any(character.isdigit() for character in word)
            is_id = has_digit and not _MEASURE.fullmatch(word)
            # A value without spaces, such as `late_delivery`, is a label of the model's own.
            is_tool = " " in prose and ("_" in word or re.fullmatch(r"[a-z]{3,}(?:[A-Z][a-z]+)+", word))
            if (is_id or is_tool) and not self._has_word(word):
                yield word
        for number in _NUMBER.findall(prose.replace(":00", "")):
            if _canonical(number) not in self._known_numbers():
                yield number

    def _has_word(self, word: str) -> bool:
        if word.lower() in self._text:
            return True
        if self._squeezed is None:
            self._squeezed = re.sub(r"[\s_-]", "", self._text)
        return any(c.isdigit() for c in word) and re.sub("[_-]", "", word.lower()) in self._squeezed

    def _known_numbers(self) -> set[str]:
        if self._numbers is None:
            written = {*_NUMBER.findall(self._text), *re.findall(r"\d+", self._text)}
            self._numbers = {_canonical(number) for number in written}
            self._numbers |= {
                value for word, value in _VALUE_OF_WORD.items() if re.search(rf"\b{word}\b", self._text)
            }
            # 19:00 may be told as 7 pm.
            self._numbers |= {
                str(int(hour) - 12) for hour in re.findall(r"\b(1[3-9]|2[0-4]):\d\d", self._text)
            }
        return self._numbers


def _canonical(number: str) -> str:
    whole, _, fraction = number.replace(",", "").partition(".")
    return f"{whole.lstrip('0') or '0'}.{fraction.rstrip('0')}".rstrip(".")
