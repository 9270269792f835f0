"""A check of ids: the model's prose may invent no number, id or tool, nor copy from our example.

It cannot tell whether a sentence in plain words is true.
"""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import combinations

from extractor.records import Message
from extractor.text.strings import strings_in, unquoted, without_base64

# The subjects of prompts/example.md; a test keeps the two in step.
EXAMPLE_WORDS = ("telescope", "wobbly", "tripod", "clamp", "which part moves")

_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?")
# 1.200,50 and 1 200,50 and 12,5, as much of Europe writes them.
_CONTINENTAL = re.compile(r"\d{1,3}(?:[. \u00a0\u202f']\d{3})+(?!\d)(?:,\d+)?|\d+,\d\d?(?!\d)")
_WORD = re.compile(r"[A-Za-z0-9]+(?:[_-][A-Za-z0-9]+)*")
# A number with its unit, or a range, rather than an id: 2pm, 13th-16th, 3-day, 3x4.
_MEASURE = re.compile(
    r"\d+[a-z]{0,5}(?:-(?:\d+[a-z]{0,5}|[a-z]+))*|[a-z]{3,}(?:-[a-z]+)*-\d{1,2}|\d+(?:x\d+)+", re.I
)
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
_VALUE_OF_WORD = {
    word: Decimal(value) for words in _SPELLED for value, word in enumerate(words.split()) if word != "-"
}
# A model may count things for itself: "3 tries", "both of the 2 bags".
_LARGEST_COUNT = 10
# In a long transcript nearly every number is some sum, so only neighbours are added up.
_NEIGHBOURS = 6
_LONGEST_AMOUNT = 20
# A run of fewer characters than this is found in any long text by chance.
_SHORTEST_ID = 6


class Facts:
    """What a transcript contains. `allowed` adds the wording of the schema and the instructions."""

    def __init__(self, messages: Sequence[Message], allowed: str) -> None:
        parts = []
        for message in messages:
            parts += [message.content, message.reasoning or "", message.name or ""]
            parts += [f"{call.name} {unquoted(call.arguments)}" for call in message.tool_calls]
        self._text = without_base64("\n".join([*parts, allowed])).lower()

    def flaw(self, content: object, had_example: bool) -> str | None:
        """Describe the first thing in `content` that the transcript lacks, or return None.

        The description quotes only invented text, so it is safe to store and log.
        """
        for prose in strings_in(content):
            copied = (word for word in EXAMPLE_WORDS if word in prose.lower() and word not in self._text)
            if had_example and (word := next(copied, None)):
                return f"'{word}' comes from the prompt's example, not from the conversation"
            if invented := next(self._invented(_OWN_NUMBERING.sub(" ", prose)), None):
                return f"'{invented[:40]}' does not occur in the conversation"
        return None

    def _invented(self, prose: str) -> Iterator[str]:
        def checked(found: re.Match[str]) -> str:
            return " " if _is_id(found[0]) and self._has_word(found[0]) else found[0]

        rest = _WORD.sub(checked, prose)
        for word in _WORD.findall(rest):
            # A value without spaces, such as `late_delivery`, is a label of the model's own.
            is_tool = " " in prose and ("_" in word or re.fullmatch(r"[a-z]{3,}(?:[A-Z][a-z]+)+", word))
            if _is_id(word) or (is_tool and not self._has_word(word)):
                yield word
        rest = _CONTINENTAL.sub(lambda n: " " if self._has_number(_continental(n[0])) else n[0], rest)
        for found in _NUMBER.finditer(rest.replace(":00", "")):
            if not (self._has_number(_value(found[0])) or self._is_respaced(found)):
                yield found[0]

    def _has_word(self, word: str) -> bool:
        if word.lower() in self._text:
            return True
        return any(character.isdigit() for character in word) and _squeezed(word) in self._squeezed_text

    def _is_respaced(self, number: re.Match[str]) -> bool:
        """Whether, with the words beside it, it spells an id or a long number: SW1A 1AA for SW1A1AA."""
        before = re.search(r"(\w*[ -]?\w*)$", number.string[max(number.start() - 20, 0) : number.start()])
        after = re.match(r"\w*[ -]?\w*", number.string[number.end() :])
        runs = (number[0], (before[0] if before else "") + number[0], number[0] + (after[0] if after else ""))
        spellings = map(_squeezed, runs)
        return any(len(text) >= _SHORTEST_ID and text in self._squeezed_text for text in spellings)

    def _has_number(self, number: Decimal) -> bool:
        is_count = number <= _LARGEST_COUNT and number == int(number)
        return is_count or number in self._numbers or self._is_sum(number)

    def _is_sum(self, total: Decimal) -> bool:
        """Whether numbers that stand near each other add up to it, or leave it as their difference."""
        amounts = self._amounts
        for at, amount in enumerate(amounts):
            near = amounts[at + 1 : at + _NEIGHBOURS]
            if any(total in (amount + other, abs(amount - other)) for other in near):
                return True
            if any(total == amount + one + other for one, other in combinations(near[:3], 2)):
                return True
        return False

    @cached_property
    def _squeezed_text(self) -> str:
        return re.sub(r"[ _()\u00a0-]|(?<=\d)[./](?=\d)", "", self._text)

    @cached_property
    def _amounts(self) -> list[Decimal]:
        """The numbers that stand alone, in order. Parts of ids, dates and times are not added up."""
        alone = re.finditer(rf"(?<![\w:/.#-])(?:{_NUMBER.pattern})(?![\w/-]|[:.]\d)", self._text)
        return [_value(found[0]) for found in alone if len(found[0]) <= _LONGEST_AMOUNT]

    @cached_property
    def _numbers(self) -> set[Decimal]:
        written = {*_NUMBER.findall(self._text), *re.findall(r"\d+", self._text)}
        numbers = set(map(_value, written)) | set(map(_continental, _CONTINENTAL.findall(self._text)))
        numbers |= {number.to_integral_value("ROUND_HALF_UP") for number in numbers}
        words = set(re.findall(r"[a-z]{3,9}", self._text))
        numbers |= {value for word, value in _VALUE_OF_WORD.items() if word in words}
        # 19:00 may be told as 7 pm, and 7 pm as 19:00.
        numbers |= {Decimal(hour) - 12 for hour in re.findall(r"(?<!\d)(1[3-9]|2[0-4]):\d\d", self._text)}
        return numbers | {Decimal(hour) + 12 for hour in re.findall(r"\b(\d\d?)(?::\d\d)? ?pm", self._text)}


def _is_id(word: str) -> bool:
    return any(character.isdigit() for character in word) and not _MEASURE.fullmatch(word)


def _squeezed(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _continental(number: str) -> Decimal:
    return Decimal(re.sub(r"[^\d,]", "", number).replace(",", "."))
