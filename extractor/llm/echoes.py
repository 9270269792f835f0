"""Make a provider's explanation safe to store and show. It may quote the request or the reply."""

import re

from extractor.text.strings import shorten

LONGEST = 200
_GAP = "…"
# These stay even when the conversation has them too. They say nothing about a person.
_PLAIN_WORDS = frozenset(
    """
    a account additional all allowed an and any api are argument array as at be been but by call calling
    can cannot characters choice content could did disabled do does empty enabled error exceeds expected
    failed false field filter flagged for format found from function has have in input invalid is it
    json least length limit long many match maximum may message messages minimum missing model models
    more must no not null object of on one only or our output parameter please policy prompt properties
    property provided reasoning request required response schema set should size strict string support
    supported system temperature text than that the thinking this to token tokens too tool tools true
    type unknown unsupported usage use used valid value was when which with you your
    """.split()
)
# A quotation, unless it is one word such as 'temperature'; or the start of JSON.
_QUOTATION = re.compile(r"""(?<!\w)(["'`“‘])(?![\w.\[\]/$-]{1,60}["'`”’])|\{""")
_WORD = re.compile(r"[^\W_]+(?:_[^\W_]+)*")


def without_echo(explanation: str, sent: str) -> str:
    """The explanation's first line up to any quotation, with ids and the request's own words masked.

    If the request names Ottoline, "Invalid content: Ottoline" becomes "Invalid content: …".
    """
    line = explanation.strip().partition("\n")[0][: LONGEST * 2]
    if quotation := _QUOTATION.search(line):
        line = line[: quotation.start()] + _GAP
    sent = sent.casefold()

    def checked(found: re.Match[str]) -> str:
        word = found[0].casefold()
        is_safe = word in _PLAIN_WORDS or (re.fullmatch(r"[a-z_]{1,30}|\d{1,7}", word) and word not in sent)
        return found[0] if is_safe else _GAP

    masked = re.sub(rf"{_GAP}(?:\W*{_GAP})+", _GAP, _WORD.sub(checked, line))
    return shorten(masked, LONGEST) if _WORD.search(masked) else ""
