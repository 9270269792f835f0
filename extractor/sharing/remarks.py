"""Find private remarks. The whole clause goes, since the words around an illness tell much of it."""

import functools
import re
from collections.abc import Iterator

from extractor.privacy.spans import Span
from extractor.privacy.vocabulary import word_list
from extractor.sharing.crowd import Crowd, term
from extractor.sharing.phrases import any_of, any_phrase

REMARK = "private remark"

RELATIVES = frozenset(
    """wife husband spouse girlfriend boyfriend fiance fiancee fiancé fiancée son daughter mother father mom
    mum dad sister brother sibling aunt uncle cousin niece nephew grandmother grandfather grandma grandpa
    grandson granddaughter stepson stepdaughter baby kid ex family roommate""".split()
)

_WORD = re.compile(r"[^\W\d_]+")
_MEDICAL_ENDING = re.compile(
    r".{3}(?:itis|ectomy|otomy|oscopy|plasty|a?emia|[lrbht]osis|therapy|phobia|[cnh]oma|pathy)$"
)
_ONLY_LOOKS_PRIVATE = frozenset("empathy sympathy academia dichotomy hospitality infectious".split())
_ON_THE_WAY = re.compile(r"\b(?:from|to|at|pass|past) (?:the |a )?['\"]? ?$")
_WHOSE = r"(?:my|our|your|his|her|their|the user's|the customer's)"
_KIN = "|".join([*sorted(RELATIVES), "partner", "parent", "child", "children", "boss"])

# Private matters that are told in everyday words.
_PHRASE = any_phrase(
    rf"(?:lost|losing|lose|quit|left) {_WHOSE} (?:job|home|house|baby|income|sight|hearing|licen[cs]e)",
    rf"{_WHOSE} (?:recent )?(?:loss(?! of)|operation(?! fail| was| is| has)|treatments?|recovery(?! [cekp]))",
    r"(?:my|his|her|their) (?:condition|health|medications?|medicine|symptoms|sentence|faith)",
    r"(?:broke|broken|hurt) (?:(?:my|his|her|their) )?(?:leg|arm|back|hand|foot|hip|neck|wrist|ankle)s?",
    r"(?:kill|hurt|harm|cut)(?:ing)? (?:my|him|her)self",
    r"not feeling well|(?:heart|panic) (?:attack|condition|failure|problem)s?|mental health",
    r"tested positive|blood (?:pressure|sugar|test)|(?:car|an) accident",
    rf"(?:{_KIN}|he|she|who|friend|dog|cat)s? (?:\w+ )?(?:died|dead|cheated|cheating)",
    r"(?:am|i'm|is|going) blind|criminal record|victim of",
    r"pass(?:ed|ing) away|expecting a (?:baby|child)|(?:gave|giving) birth",
    r"laid off|(?:got|was|been|being|were) (?:fired|let go|robbed|beaten|attacked)(?! by| when| on)",
    r"in court|court (?:date|hearing|order)",
    r"can(?:no|')t afford|i owe(?! you)|food stamps|behind on (?:\w+ )?(?:rent|payments|bills)",
    r"(?:am|i'm|is|are) (?:broke|separated|separating)(?! by| from| in| w)",
    r"(?:broke|breaking|split|splitting) up with",
    r"(?:family|medical|personal) (?:emergency|matter|issue|problem)s?",
    rf"(?:my|our|his|her|their) (?:ex-?)?(?:{_KIN})s? (?:is|are|was|were|has|have|had|just|left|got|and i)",
)
_UNSPACED = any_of(
    "癌|病|化疗|化療|透析|怀孕|懷孕|流产|堕胎|抑郁|憂鬱|艾滋|糖尿|手术|手術|住院|入院",
    "去世|过世|葬|离婚|離婚|破产|破産|失业|失業|坐牢|逮捕|欠债|借金|同性恋",
    "妊娠|流産|がん|うつ|亡くな",
    "항암|임신|이혼|수술|입원|우울증|파산|장례",
    "มะเร็ง|ตั้งครรภ์|หย่า|ผ่าตัด|ป่วย|ล้มละลาย",
)
# Why a person wants something is their own affair, whatever words they use for it.
_OWN_REASON = any_of(
    r"\b(?:because|cause|since) (?=(?:i|we|he|she|his|her)\b)",
    r"\b(?:because of|due to|owing to|on account of) (?=(?:my|our|his|her)\b)",
    r"\b(?:porque|parce que|weil) (?=(?:yo|estoy|tengo|je|j|ich)\b)",
    r"因为(?=我|他|她)",
)
_CLAUSE_START = any_of(
    r"[.,;:!?(。、—\0](?!\d)\s*|因为|因為|由于|ので",
    r"\b(?:because of|because|due to|since|after|following|during|before|while) ",
    r"\b(?:but|so|and|as|for|who|which|that) ",
)
_CLAUSE_END = any_of(
    r"[.;:!?)](?!\w)|,(?!\d)|[。、—\0]| so | but |所以|ので|ため",
    r" and (?:i |we |they |he |she )?(?:need|want|would|ask|request|can|could)",
)


@functools.lru_cache(maxsize=20_000)
def is_private(word: str) -> bool:
    """Whether a word, given in lower case, speaks of health, grief, debt, the law, faith or sex."""
    if word in _ONLY_LOOKS_PRIVATE:
        return False
    is_listed = not word_list("private").isdisjoint((word, word.removesuffix("s")))
    return is_listed or word.startswith(_beginnings()) or bool(_MEDICAL_ENDING.search(word))


def private_remarks(text: str, lowered: str, crowd: Crowd, *, is_users: bool) -> Iterator[Span]:
    """The clauses in order. `text` is folded, and `lowered` is the same in lower case."""
    triggers = [match.span() for match in _PHRASE.finditer(lowered)]
    private = {word for word in set(_WORD.findall(lowered)) if is_private(word)}
    if private := {word for word in private if term(word) not in crowd.of_the_trade}:
        triggers += [
            match.span()
            for match in _WORD.finditer(lowered)
            # "Ill" is mostly "I'll" without its apostrophe.
            if match[0] in private and text[match.start() : match.end()] != "Ill" and not _is_a_stop(match)
        ]
    if not lowered.isascii():
        triggers += [match.span() for match in _UNSPACED.finditer(lowered)]
    reasons = {match.end() for match in _OWN_REASON.finditer(lowered)} if is_users else set()
    done = 0
    for start, end in sorted([*triggers, *((start, start + 1) for start in reasons)]):
        if start < done:
            continue
        if start not in reasons:
            start = max([done, *(match.end() for match in _CLAUSE_START.finditer(lowered, done, start))])
        ending = _CLAUSE_END.search(lowered, end)
        done = ending.start() if ending else len(lowered)
        yield Span(start, done, REMARK)


def _is_a_stop(word: re.Match[str]) -> bool:
    """In "a taxi to the hospital" only the word is private. It still becomes a slot."""
    before = word.string[max(0, word.start() - 16) : word.start()]
    return word[0] in ("hospital", "church") and bool(_ON_THE_WAY.search(before))


@functools.cache
def _beginnings() -> tuple[str, ...]:
    return tuple(word[:-1] for word in word_list("private") if word.endswith("*"))
