"""Personal details that can be recognised by their form. The patterns read folded text."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module

from extractor.privacy.scripts import LETTERS, UNSPACED, Span, fold

compiled = functools.cache(re.compile)
"""Compiling every pattern takes longer than most processes spend on the few that they need."""


@dataclass(frozen=True)
class Pattern:
    """One way to find one kind of detail."""

    kind: str
    regex: str
    """The value is the group `value` if there is one, else the whole match."""
    needs: str
    """A quick test that spares most texts the full search."""
    length: Callable[[str], int] = len
    """How much of the match is really the value; 0 rejects it."""
    flags: int = re.ASCII
    """By default `\\w` and `\\b` know only ASCII, so a value ends where Chinese or Thai text begins."""
    after: str = ""
    """What must come earlier on the value's line, such as the command that a flag belongs to."""

    def spans(self, text: str) -> Iterator[Span]:
        regex = compiled(self.regex, self.flags)
        position = 0
        while match := regex.search(text, position):
            start, end = match.span("value" if "value" in regex.groupindex else 0)
            length = self.length(text[start:end])
            if length and self._is_in_place(text, start):
                yield Span(start, start + length, self.kind)
            # What was matched but not taken may hold the next value, as in two cards in a row.
            position = start + max(length, 1)

    def _is_in_place(self, text: str, start: int) -> bool:
        if self.after:
            line = text[max(0, start - 2000) : start].replace("\\\n", " ").rpartition("\n")[2]
            return bool(re.search(self.after, line))
        # A number that is named as a reference stays, even when it looks like a card or a phone number.
        is_number = self.kind in ("CARD", "PHONE", "NATIONAL_ID") and text[start] != "+"
        return not (is_number and _REFERENCE.search(text[max(0, start - 40) : start]))


def same_value(kind: str, text: str) -> str:
    """One spelling for the ways a value may be written, so that they share a placeholder."""
    text = fold(text)
    if kind == "PHONE":
        return _digits(text)[-9:] or text
    return text if kind == "KEY" else re.sub(r"[ -]", "", text.lower())


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _prefixes(text: str) -> Iterator[str]:
    """The match, then shorter ones: a number may run straight into an expiry date or a word."""
    yield text
    for gap in reversed(list(re.finditer("[ -]", text))):
        yield text[: gap.start()].rstrip(" (-")


def _longest(text: str, is_valid: Callable[[str], object]) -> int:
    return len(next(filter(is_valid, _prefixes(text)), ""))


def _with_checksum(module: str, form: str = ".+", **options: bool) -> Callable[[str], int]:
    """`module` is stdnum's, which is slow to import. `form` is that of the value without its gaps."""

    def is_valid(text: str) -> object:
        value = re.sub("[ .-]", "", text).upper()
        return re.fullmatch(form, value) and import_module(module).is_valid(value, **options)

    return lambda text: _longest(text, is_valid)


def _phone(text: str) -> int:
    if re.fullmatch(r"\d{4}-\d\d-\d\d.*|\d\d?[./-]\d\d?[./-](?:19|20)?\d\d(?: .*)?", text):
        return 0
    return _longest(text, lambda part: 7 <= len(_digits(part)) <= 15)


def _national_phone(text: str) -> int:
    is_decimals = re.search(r"\d\.\d+ \d+\.\d", text)
    return _phone(text) if len(_digits(text)) >= 9 and not is_decimals else 0


def _international_phone(text: str) -> int:
    """Each country's numbering plan says where the number ends, so a count that follows it stays."""
    import phonenumbers

    if re.fullmatch(r"\+\d\.\d{6,9}|\+\d\.\d{11,}|\+\d{4,}\.\d+", text):
        return 0
    possible = 0
    for part in _prefixes(text):
        try:
            number = phonenumbers.parse(part)
        except phonenumbers.NumberParseException:
            continue
        if phonenumbers.is_valid_number(number):
            return len(part)
        if not possible and phonenumbers.is_possible_number(number):
            possible = len(part)
    # A mistyped number is still somebody's.
    return possible or _national_phone(text)


def _email(text: str) -> int:
    if _NOT_AN_ADDRESS.search(text):
        return 0
    # In "kim@example.com.Thanks", the next sentence has lost its space.
    glued = re.fullmatch(r"(.+\.(?:com|org|net|edu|gov))\.[A-Z][a-z]+", text)
    return len(glued[1] if glued else text)


# Only Visa, Diners Club and American Express have issued cards with fewer than 16 digits.
_CARD = _with_checksum("stdnum.luhn", r"[2-6]\d{15,18}|4\d{12}|3\d{13,14}")
_IBAN = _with_checksum("stdnum.iban", r"\w{15,}", check_country=False)
_CHINESE_ID = _with_checksum("stdnum.iso7064.mod_11_2")
_AADHAAR = _with_checksum("stdnum.verhoeff", r"\d{12}")
_DNI = _with_checksum("stdnum.es.dni")
# A Git remote, an image for dense screens, or a file.
_NOT_AN_ADDRESS = re.compile(
    r"(?i)^(?:git|hg)@|@\d(?:\.\d+)?x\.|\.(?:png|jpe?g|gif|svg|webp|avif|ico|css|[cm]?js|json|tgz|gz|whl|html|txt"
    r"|pdf|ya?ml|lock|patch|service|socket)$"
)
_REFERENCE = re.compile(
    r"(?i)(?:(?<![a-z])(?:ord(?:er)?|tracking|inv(?:oice)?|ticket|booking|reservation|reference|ref|confirmation|sku|item"
    r"|parcel|serial|product)s?(?:[ _]?(?:number|no\.?|id|code|#))?(?: is)?|订单号?|单号|注文番号|주문 ?번호)"
    r"""[是为は]?["']?\s?[:=#/_-]?\s?["'#]?$"""
)

# A number may touch any mark, but not a letter or a longer number.
_START = r"(?<![A-Za-z0-9])(?<!\d[._-])"
_END = r"(?![A-Za-z0-9]|[._-]\d)"
_WORD_START = r"(?<![A-Za-z0-9])"
_NUMBER = r"\d\d\d|\d\d[ .]\d\d"
_CUE = (
    r"(?:[ _]?(?:number|no\.?|num|#|号码?|番号|번호))?(?: is| was| on| at|[是为は는은])?"
    r"[^\w+]{0,9}?"
)
_ALPHANUMERIC = f"[{LETTERS}0-9]"
_LOCAL = rf"(?:{_ALPHANUMERIC}|[_+%-]|(?<!\.)\.(?!\.)|(?<=(?<![A-Za-z])[oOdD])'(?=[A-Za-z]))"
_EMAIL = (
    rf"(?<!{_ALPHANUMERIC}){_ALPHANUMERIC}{_LOCAL}{{0,63}}(?:@|%40)(?:(?:{_ALPHANUMERIC}|-){{1,63}}\.){{1,6}}"
    # Followed by a bracket, it is a product of matrices, as in `a@b.transpose()`.
    rf"(?:[A-Za-z]{{2,24}}|[{LETTERS}]{{2,24}})(?![A-Za-z0-9]|\(\)|\([a-z0-9_]+[,.]|\.[a-z]{{2}}|_[a-z])"
)

_id = functools.partial(Pattern, "NATIONAL_ID")
_phone_number = functools.partial(Pattern, "PHONE")

# In order: a card number must not be taken for a phone number.
DETAILS = [
    Pattern("EMAIL", _EMAIL, "@|%40", _email, re.UNICODE),
    Pattern(
        "EMAIL",
        rf"[{UNSPACED}]{{1,4}}@(?:[\w-]{{1,63}}\.){{1,3}}(?:[a-z]{{2,24}}|中国|公司|日本|한국)",
        r"[^ -~\s]@",
        flags=re.UNICODE,
    ),
    Pattern(
        "IBAN",
        rf"{_WORD_START}[A-Za-z]{{2}}\d\d(?:[ -]?[A-Za-z0-9]{{4}}){{2,7}}"
        rf"(?:[ -]?[A-Za-z0-9]{{1,3}})?(?![A-Za-z0-9])",
        r"\d\d[ -]?\w{4}[ -]?\w{4}",
        _IBAN,
    ),
    _id(rf"{_START}[1-8]\d{{5}}(?:19|20)\d\d[01]\d{{6}}[\dXx]{_END}", r"\d{17}", _CHINESE_ID),
    Pattern("CARD", rf"{_START}[2-6]\d{{3}}(?: {{0,2}}-? ?\d){{9,19}}(?![A-Za-z0-9])", r"\d{4}", _CARD),
    Pattern("CARD", rf"{_START}[2-6]\d{{3}}(?:\.\d{{4}}){{3}}{_END}", r"\d{4}\.\d{4}", _CARD),
    _id(
        r"(?i)(?<![a-z])(?:ssn|social[ _]security|national[ _](?:id|insurance)|passport|tax[ _]id"
        r"|nino|aadhaar|cpf|dni|bsn|pesel|driver'?s[ _]licen[cs]e"
        r"|身份证|护照|パスポート|マイナンバー|주민등록|여권)"
        rf"{_CUE}(?P<value>[A-Z]{{0,3}} ?\d(?:[ .-]?\d){{4,17}}(?:[A-Z]\w{{0,3}}| (?-i:[A-D]))?)\b",
        r"\d\d",
    ),
    _id(
        rf"{_START}(?:\d{{3}}-\d\d-\d{{4}}|\d{{3}} \d\d \d{{4}}"
        rf"|[A-Z]{{2}} ?\d\d ?\d\d ?\d\d ?[A-D]|\d{{3}}\.\d{{3}}\.\d{{3}}-\d\d){_END}",
        _NUMBER,
    ),
    _id(rf"{_START}(?<!\d )[2-9]\d{{3}} \d{{4}} \d{{4}}{_END}(?! \d)", r"\d{4} \d", _AADHAAR),
    _id(rf"{_START}\d{{8}}-?[A-Z]{_END}", r"\d{8}", _DNI),
    _phone_number(r"(?<![0-9+])(?<!\de)\+[1-9](?:[ .()-]{0,2}\d){7,16}(?!\d)", r"\+\d", _international_phone),
    _phone_number(
        rf"{_START}(?:1[ .-])?(?:\(\d{{3}}\)[ -]?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}(?:x\d{{1,5}})?{_END}",
        r"\d{4}",
    ),
    _phone_number(rf"{_START}\(?0\d{{1,4}}\)?(?:[ .-]\d{{2,8}}){{1,5}}{_END}", _NUMBER, _national_phone),
    _phone_number(
        r"(?i)(?<![a-z])(?:(?:tele|cell)?phone|mobile|cell|tel\.?|fax|whatsapp"
        r"|(?:call|text|reach|ring) me(?: back)?"
        r"|my number|tel[eé]fono?e?|téléphone|[тТ]елефон|电话|電話|手机|手機|携帯|전화|휴대폰|โทร)"
        rf"{_CUE}(?P<value>\(?\d(?:[ .()-]{{0,2}}\d){{6,14}})(?!\d)",
        _NUMBER,
        _phone,
    ),
    # A Chinese mobile number, in Chinese text.
    _phone_number(rf"(?<=[{UNSPACED}])1[3-9]\d(?:[ -]?\d{{4}}){{2}}{_END}", r"[^ -~\s]1[3-9]\d"),
]
