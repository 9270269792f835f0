"""Personal details and secrets that can be recognised by their form."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stdnum import iban, luhn, verhoeff


@dataclass(frozen=True)
class Pattern:
    kind: str
    regex: re.Pattern[str]
    """The value is the group `value` if there is one, else the whole match."""
    needs: re.Pattern[str]
    """A quick test that spares most texts the full search."""
    length: Callable[[str], int] = len
    """How much of the match is really the value; 0 rejects it."""


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _prefixes(text: str) -> Iterator[str]:
    """The match, then shorter ones: a number may run straight into an expiry date or a word."""
    yield text
    for gap in reversed(list(re.finditer("[ -]", text))):
        yield text[: gap.start()]


def _card(text: str) -> int:
    valid = (
        p
        for p in _prefixes(text)
        if re.fullmatch(r"[2-6]\d{12,18}", _digits(p)) and luhn.is_valid(_digits(p))
    )
    return len(next(valid, ""))


def _iban(text: str) -> int:
    return len(next((p for p in _prefixes(text) if iban.is_valid(p, check_country=False)), ""))


def _phone(text: str) -> int:
    if re.fullmatch(r"\d{4}-\d\d-\d\d.*|\d\d?[./-]\d\d?[./-](?:19|20)?\d\d(?: .*)?", text):
        return 0
    return len(next((p for p in _prefixes(text) if 7 <= len(_digits(p)) <= 15), ""))


def _national_phone(text: str) -> int:
    return _phone(text) if len(_digits(text)) >= 9 else 0


def _secret(text: str) -> int:
    return len(text) if re.search(r"\d", text) and re.search("[A-Za-z]", text) else 0


def _national_id(text: str) -> int:
    return len(text) if len(_digits(text)) >= 5 else 0


def _aadhaar(text: str) -> int:
    return len(text) if verhoeff.is_valid(_digits(text)) else 0


def _dni(text: str) -> int:
    return len(text) if "TRWAGMYFPDXBNJZSQVHLCKE"[int(text[:8]) % 23] == text[-1] else 0


def _pattern(kind: str, regex: str, needs: str, length: Callable[[str], int] = len) -> Pattern:
    return Pattern(kind, re.compile(regex), re.compile(needs), length)


_START, _END = r"(?<![\w#$€£./-])", r"(?![\w-]|[.,]\d)"
_NUMBER = r"\d\d\d|\d\d[ .]\d\d"
_CUE = r"""(?:[ _]?(?:number|no\.?|num|#))?(?: is| was| on| at)?["']?\s{0,2}[:=]?\s{0,2}["']?"""
_KEY_PREFIXES = (
    r"gsk_|sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_|lsv2_|npm_|whsec_"
    r"|xai-|AIza|SG\.|pypi-"
)

# In order: a card number must not be taken for a phone number, nor a key's tail for a card.
PATTERNS = [
    _pattern(
        "KEY",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\:,]{0,8000}(?:-----END [A-Z ]{0,30}-----)?",
        "-----BEGIN",
    ),
    _pattern(
        "KEY",
        rf"(?<![A-Za-z0-9])(?:{_KEY_PREFIXES})[\w.-]{{15,}}[\w-]",
        _KEY_PREFIXES,
        lambda text: len(text) if re.search(r"\d|[A-Z]|\w{24}", text[4:]) else 0,
    ),
    _pattern("KEY", r"\b(?:A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,2000}\.[\w-]{8,8000}\.[\w-]{8,})", "A[KS]IA|eyJ"),
    _pattern("KEY", r"://[^\s/:@]{1,100}:(?P<value>[^\s/@\[]{1,200})@", "://"),
    _pattern(
        "KEY",
        r"""(?i)(?:bearer |(?:api[ _-]?key|secret(?:[ _-]?(?:access[ _-]?)?key)?|token)"""
        r"""(?: is """
        r"""|["']?\s?[:=]\s?)["']?)(?P<value>[\w+/=~-][\w.+/=~-]{14,}[\w=])""",
        "earer|[kK]ey|KEY|ecret|SECRET|oken|TOKEN",
        _secret,
    ),
    _pattern(
        "KEY",
        r"""(?i)pass(?:word|wd)(?: is |["']?\s?[:=]\s?)["']?(?P<value>[^\s"',;\[(]{5,200}[^\s"',;.])""",
        "assw|ASSW",
        _secret,
    ),
    _pattern("EMAIL", r"(?<![\w.+%-])[\w.+%-]{1,64}(?:@|%40)(?:[\w-]{1,63}\.){1,6}[^\W\d_]{2,24}\b", "@|%40"),
    _pattern(
        "IBAN",
        r"\b[A-Za-z]{2}\d\d(?:[ -]?[A-Za-z0-9]{4}){2,7}(?:[ -]?[A-Za-z0-9]{1,3})?\b",
        r"\d\d ?\w{4} ?\w{4}",
        _iban,
    ),
    _pattern("CARD", rf"{_START}[2-6]\d{{3}}(?:[ -]?\d){{9,19}}(?!\w)", r"\d{4}", _card),
    _pattern(
        "NATIONAL_ID",
        r"(?i)(?<![a-z])(?:ssn|social[ _]security|national[ _](?:id|insurance)|passport|tax[ _]id"
        r"|nino|aadhaar|cpf|dni|bsn|pesel"
        rf"|driver'?s[ _]licen[cs]e){_CUE}"
        r"(?P<value>[A-Z]{0,3} ?\d(?:[ .-]?\d){4,14}(?:[A-Z]\w{0,3}| (?-i:[A-D]))?)\b",
        r"\d\d",
        _national_id,
    ),
    _pattern(
        "NATIONAL_ID",
        rf"{_START}(?:\d{{3}}-\d\d-\d{{4}}|\d{{3}} \d\d \d{{4}}"
        rf"|[A-Z]{{2}} ?\d\d ?\d\d ?\d\d ?[A-D]|\d{{3}}\.\d{{3}}\.\d{{3}}-\d\d){_END}",
        _NUMBER,
    ),
    _pattern(
        "NATIONAL_ID", rf"{_START}(?<!\d )[2-9]\d{{3}} \d{{4}} \d{{4}}{_END}(?! \d)", r"\d{4} \d", _aadhaar
    ),
    _pattern("NATIONAL_ID", rf"{_START}\d{{8}}-?[A-Z]{_END}", r"\d{8}", _dni),
    _pattern("PHONE", r"(?<![\w+])\+[1-9](?:[ .()\u00a0-]{0,2}\d){7,16}(?!\d)", r"\+\d", _phone),
    _pattern(
        "PHONE", rf"{_START}(?:1[ .-])?(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}{_END}", r"\d{4}"
    ),
    _pattern("PHONE", rf"{_START}\(?0\d{{1,4}}\)?(?:[ .-]\d{{2,8}}){{1,5}}{_END}", _NUMBER, _national_phone),
    _pattern(
        "PHONE",
        r"(?i)(?<![a-z])(?:(?:tele|cell)?phone|mobile|cell|tel\.?|fax|whatsapp|(?:call|text|reach"
        r"|ring) me(?: back)?|my number)"
        rf"{_CUE}(?P<value>\(?\d(?:[ .()-]{{0,2}}\d){{6,14}})(?!\d)",
        _NUMBER,
        _phone,
    ),
]

# A reference that is named as one stays, even when its digits look like a card or a phone number.
_REFERENCE = re.compile(
    r"""(?i)(?<![a-z])(?:order|tracking|invoice|ticket|booking|reservation|reference|ref|confirmation|sku|item|parcel|serial|product)"""
    r"""(?:[ _]?(?:number|no\.?|id|code|#))?(?: is)?["']?\s?[:=#]?\s?["'#]?$"""
)


def is_reference(text_before: str) -> bool:
    return bool(_REFERENCE.search(text_before[-40:]))


def same_value(kind: str, text: str) -> str:
    """One spelling for the ways a value may be written, so that they share a placeholder."""
    if kind == "PHONE":
        return _digits(text)[-9:]
    return text if kind == "KEY" else re.sub(r"[ -]", "", text.lower())
