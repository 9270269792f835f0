"""Decide for each word of a text whether it may be shown to another user, and else which slot it gets."""

import functools
import re
from collections.abc import Iterator

from extractor.privacy.scripts import IS_UNSPACED, lower
from extractor.privacy.spans import Span
from extractor.privacy.vocabulary import is_also_a_name, is_everyday, keeps_its_capitals, word_list
from extractor.sharing import capitals, unspaced, values
from extractor.sharing.owner import name_parts
from extractor.sharing.passage import STAYS, TOKEN, Passage
from extractor.sharing.remarks import RELATIVES, is_private

_MAY_BEGIN_A_VALUE = frozenset([*values.CALENDAR_WORDS, *values.NUMBER_WORDS, "may", "mar", "dec", "sep"])
_TIME_ZONES = frozenset("EST EDT CST CDT PST PDT MST GMT CET BST".split())
_MODAL_VERB = re.compile(
    r"(?:(?<=\bi )|(?<=\bwe )|(?<=\byou )|(?<=\bit )|(?<=\bthat )|(?<=\bthey ))(?:will|may)\b"
    r"|(?:will|may) (?:i|we|you|it|be|not|have|need)\b"
)
_SPELLED_OUT = re.compile(r"(?<!')[a-z](?:[ .,-]{1,2}[a-z]\b){2,}")


def personal_spans(passage: Passage, *, is_users: bool, is_a_rule: bool) -> Iterator[Span]:
    done = 0
    while token := TOKEN.search(passage.rest, done):
        written = token[0]
        done = token.end()
        if _needs_no_second_look(written) and written not in passage.owner.words:
            continue
        start = token.end() - len(written.lstrip())
        if IS_UNSPACED.match(written):
            found = unspaced.personal_spans(written, passage.owner.words, passage.crowd)
            yield from (Span(start + first, start + last, slot) for first, last, slot in found)
            continue
        span = _value(passage, start, token.end())
        if span is None:
            span = _word(passage, start, token.end())
        elif _is_impersonal(passage, span, is_users, is_a_rule):
            span = span._replace(kind=STAYS)
        done = span.end
        if span.kind != STAYS:
            yield span


def is_shareable_name(name: str, passage: Passage) -> bool:
    """Whether an identifier such as `get_user` or `KeyError` is made of words that may be shown."""
    parts = [lower(part) for part in name_parts(name)]
    if any(part in passage.owner.words for part in parts):
        return False
    if len(parts) > 1 and parts[0] in word_list("first_names") and all(map(is_also_a_name, parts)):
        return False
    # A letter or a digit may be an axis or a version. More of them are a code.
    if sum(len(part) == 1 for part in parts) > 2 or sum(part.isdigit() for part in parts) > 1:
        return False
    return all(len(part) == 1 or passage.is_known(part) or _is_two_words(part, passage) for part in parts)


def _is_two_words(part: str, passage: Passage) -> bool:
    """Programmers run words together, as in `search_onestop_flight`."""
    cuts = range(3, len(part) - 2) if len(part) < 20 and not is_private(part) else ()
    return any(passage.is_plain(part[:cut]) and passage.is_plain(part[cut:]) for cut in cuts)


@functools.lru_cache(maxsize=20_000)
def _needs_no_second_look(written: str) -> bool:
    """Most words are everyday ones in lower case, whose surroundings do not matter."""
    if written in _MAY_BEGIN_A_VALUE or written.removesuffix("s") in RELATIVES or is_private(written):
        return False
    return written == "I" or (written.islower() and len(written) > 1 and is_everyday(written))


def _value(passage: Passage, start: int, end: int) -> Span | None:
    if passage.lowered[start:end] in values.NUMBER_WORDS:
        return Span(start, end, "number")
    return values.value_at(passage.lowered, start)


def _is_impersonal(passage: Passage, value: Span, is_users: bool, is_a_rule: bool) -> bool:
    written = passage.rest[value.start : value.end]
    # Such as utf8, python3 and address2.
    if re.fullmatch(r"[a-z]+\d", written) and passage.is_plain(written[:-1]):
        return True
    if is_users and value.kind != "id":
        return False
    return values.is_a_rules_term(passage.lowered, value, passage.owner.numbers, in_a_rule=is_a_rule)


def _word(passage: Passage, start: int, end: int) -> Span:
    written = passage.rest[start:end]
    word = passage.lowered[start:end]
    if (slot := _slot_by_meaning(passage, start, end)) is not None:
        return Span(start, end, slot)
    if len(word) == 1:
        if spelled := _SPELLED_OUT.match(passage.lowered, start):
            return Span(start, spelled.end(), "detail")
        return Span(start, end, STAYS if word.isascii() or is_everyday(word) else "detail")
    if keeps_its_capitals(written):
        return Span(start, end, STAYS)
    if written == word and "_" not in word:
        is_a_commands_option = len(word) <= 3 and passage.rest.endswith(" -", 0, start)
        return Span(start, end, STAYS if is_a_commands_option or passage.is_known(word) else "detail")
    if "_" in word or len(name_parts(written)) != 1:
        return Span(start, end, STAYS if is_shareable_name(written, passage) else "id")
    judge = capitals.all_capitals if written.isupper() else capitals.capitalised
    return judge(passage, start, end)


def _slot_by_meaning(passage: Passage, start: int, end: int) -> str | None:
    """For the words that are personal however they are written."""
    written = passage.rest[start:end]
    word = passage.lowered[start:end]
    if word in ("will", "may") and _MODAL_VERB.match(passage.lowered, start):
        return STAYS
    if word in passage.owner.words:
        return passage.owner.words[word]
    if word in values.CALENDAR_WORDS or written == "May":
        return "date"
    if written in _TIME_ZONES:
        return "time"
    if word.removesuffix("s") in RELATIVES:
        return STAYS if passage.lowered.startswith("'s maiden", end) else "relative"
    return None
