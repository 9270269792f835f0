"""An owner's details that need no origin: those that data labels, and those that are known by their shape."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from extractor.privacy.labelled import labelled_values
from extractor.privacy.redact import PLACEHOLDER
from extractor.privacy.scripts import IS_UNSPACED, Span, fold, is_inside_a_word, lower
from extractor.privacy.vocabulary import is_also_a_name, is_everyday
from extractor.sharing.words import is_english_grammar

Phrases = Mapping[str, str]
"""Phrases that are the owner's wherever they stand, each with the slot that takes its place."""

_SLOT_OF_A_KIND = {"ADDRESS": "place", "BIRTH_DATE": "date", "KEY": "secret", "NATIONAL_ID": "id"} | {
    kind: kind.lower() for kind in ("NAME", "EMAIL", "PHONE", "CARD", "IBAN")
}
_THEIRS = (
    "user|customer|client|member|patient|account|order|booking|reservation|ticket|invoice|payment|card"
    "|contract|subscription|tracking|confirmation|transaction|serial|passport|employee"
)
_PEOPLE = "user|customer|guest|patient|passenger|recipient|sender|contact|owner|holder|payee"
# By the words of a field's name. The first match gives the slot.
_OWNERS_FIELDS = {
    "email": r"\be?mail(?: address)?$",
    "phone": r"\b(?:phone|mobile|tel|fax)\b",
    "id": rf"\b(?:{_THEIRS}) (?:ids?|number|no|ref|reference|code)$|^(?:serial|username|user name|login)$",
    "amount": r"\b(?:balance|salary|income)$",
    "name": rf"\b(?:first|last|full|middle|given|family|maiden|sur|nick|{_PEOPLE}) ?name$",
}
_OTHER_FIELDS = {
    "secret": r"\b(?:password|passcode|pin|token|secret)\b",
    "id": rf"\b(?:ids?|uuid|reference)$|^(?:{_THEIRS})$(?<!user)(?<!customer)(?<!patient)",
    "date": r"\b(?:date|dob|birthday|birth)\b",
    "amount": r"\b(?:amount|total)$",
    "place": r"\b(?:address ?\d?|street|city|town|zip|postcode|origin|destination|latitude|longitude)$",
    "name": rf"^(?:name|{_PEOPLE})s?$",
    "detail": r"\b(?:diagnosis|allerg\w+|medications?|gender|sex|religion|age|nationality|employer)$",
}

_CAPITAL = "A-ZÀ-ÖØ-ÞĀ-ſΑ-ΩЀ-Я"
_NAME = rf"[{_CAPITAL}][^\W\d_]+(?:['-][^\W\d_]+)*"
_FULL_NAME = rf"({_NAME}(?: {_NAME}){{0,2}})"
_TITLED = re.compile(
    r"\b(?:(?:Mr|Mrs|Ms|Mx|Dr|Prof|Sra?|Mme|Dott)\.?|Miss|Herrn?|Frau|Madame|Monsieur|M\.|[Ss]eñora?|[Dd]on"
    rf"|[Dd]oña|[Ss]enhora?|[Ss]ignora?|[Mm]eneer|[Mm]evrouw) {_FULL_NAME}"
    r"|([\u3400-\u9fff\u30a1-\u30ff]{1,4})(?<![客皆同仕模多母父奥子])(?:様|さん|さま)(?![\u3400-\u9fff])"
    r"|([\u3400-\u9fff])(?:先生|女士|小姐)(?![^\W您你的])"
    r"|([\uac00-\ud7af]{2,3})(?: 고객님| ?씨|(?<!고객) ?님)"
)
_GREETED = re.compile(
    r"(?i:\b(?:hi|hello|hey|dear|thanks|thank you|sorry|welcome(?: back)?|morning|afternoon|evening|bye"
    r"|goodbye|hola|gracias|bonjour|merci|hallo|danke|guten tag|olá|obrigad[oa]|ciao|grazie|buongiorno"
    rf"|здравствуйте|спасибо|привет|merhaba)),? {_FULL_NAME}(?=[,.!?:]| -| —|$)"
)
_INTRODUCED = re.compile(
    r"(?i:\b(?:my name is|my name's|me llamo|je m'appelle|ich heiße|mein name ist|meu nome é|mi chiamo"
    rf"|меня зовут)) {_FULL_NAME}|\b(?:I am|I'm) ({_NAME} {_NAME})(?=[,.!]| and | from |$)"
)

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t(?:ember)?)?"
    r"|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b"
)
_DAY = r"[0-3]?[0-9](?:st|nd|rd|th)?\b"
_NUMBER = r"[0-9]+(?:[.,][0-9]+)*"
_SHAPES = {
    "email": r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}",
    "path": r"""(?:/home/|/Users/|[A-Z]:\\+Users\\+)[^\s/\\"']+""",
    "date": rf"[0-9]{{4}}[-/][01]?[0-9][-/][0-3]?[0-9](?:T[0-9:.+Z-]+)?"
    rf"|[0-3]?[0-9][-/.][0-3]?[0-9][-/.]20[0-9]{{2}}"
    rf"|(?:{_MONTH}\.? {_DAY}|{_DAY} (?:of )?{_MONTH})(?:,? [0-9]{{4}})?",
    "place": rf"[0-9]{{1,5}}[A-Za-z]? (?:{_NAME} ){{1,3}}(?:Street|St|Road|Rd|Avenue|Ave|Lane|Boulevard|Blvd"
    r"|Terrace|Crescent|Mews|Drive|Way|Close|Court|Place|Square|Gardens)\b"
    rf"|(?:[0-9]{{1,4}},? )?(?:[Cc]alle|[Aa]venida|[Rr]ue|[Rr]ua|Via) (?:d\w{{1,2}} (?:la )?)?{_FULL_NAME}"
    rf"(?:,? [0-9]{{1,4}})?|{_NAME}(?:straße|strasse|weg|gasse|straat) [0-9]{{1,4}}",
    "amount": rf"[$€£¥₹] ?{_NUMBER}|{_NUMBER} ?(?:[€円元원]|(?:dollars|euros?|pounds|USD|EUR|GBP)\b)",
    "phone": r"\+?[0-9]{2,4}(?:[ -][0-9]{3,4}){2,3}\b",
    # A long number, or letters and digits that take turns. A product's code, such as MX-14, has neither.
    "id": r"(?!0x)(?:[A-Za-z]+[-_#]?){0,3}[0-9]{5,}[\w-]*|#[A-Za-z]*[0-9]{4,}|[a-z]+_[a-z]+_[0-9]{3,}"
    r"|(?=[A-Z0-9]{6})[A-Z0-9]*(?:[A-Z][0-9]+[A-Z]|[0-9][A-Z]+[0-9])[A-Z0-9]*\b"
    r"|(?=[a-f]*[0-9])[0-9a-f]{8}[0-9a-f-]*\b|(?<=ending in )[0-9]{4}|(?<=ending )[0-9]{4}",
    "name": rf"(?<=[a-z], ){_NAME}(?=[.!?](?: |$))",
}
_SHAPE = re.compile(
    "(?<![A-Za-z0-9])(?:{})".format("|".join(f"(?P<{slot}>{shape})" for slot, shape in _SHAPES.items()))
)
# What is said to be the number of somebody's case or account, whatever its shape.
_NAMED_ID = re.compile(
    r"(?i)\b(?:(?:your|its|their)(?: \w+)? (?:number|id|code|pin|reference)(?: is|:)"
    rf"|(?:{_THEIRS}|case|claim)(?: (?:number|id|code|reference))?(?: is|:)?) \W{{0,2}}"
    r"((?=[a-z-]*[0-9])[a-z0-9][a-z0-9-]{2,}[a-z0-9])\b(?!-| (?:days?|hours?))"
)
_OWN_MONEY = re.compile(r"(?i)\b(?:balance|owe|refund\w*|total|paid|charged|difference)\b[^.$€£]{0,25}$")
_LIMIT = re.compile(r"(?i)\b(?:up to|over|under|above|below|than|at most|at least|limit \w+) $")
# Its words have capitals, but for short ones as in "Ada van der Berg".
_WHOLE_NAME = re.compile(rf"{_NAME}\.?(?:(?: \S{{1,3}}){{0,2}}[ ']{_NAME}){{0,5}}")


def placeholders(text: str) -> list[Span]:
    """Redaction's, whose numbers would be mistaken for those of the viewer's own conversation."""
    matches = PLACEHOLDER.finditer(text) if "[" in text else ()
    return [Span(*match.span(), _SLOT_OF_A_KIND.get(match[1], "detail")) for match in matches]


def shaped(text: str) -> Iterator[Span]:
    """What an agent may know of a customer without being told: an id, an address, a date, a balance."""
    text = fold(text)
    yield from (Span(*match.span(1), "id") for match in _NAMED_ID.finditer(text))
    for match in _SHAPE.finditer(text):
        slot = match.lastgroup or "detail"
        before = text[max(0, match.start() - 40) : match.start()]
        if slot != "amount" or _is_somebodys_money(match[0], before):
            yield Span(*match.span(), slot)


def names_in(text: str, *, is_users: bool) -> Iterator[str]:
    """Names that follow a title, the agent's greeting or the user's introduction."""
    text = fold(text)
    for match in (*_TITLED.finditer(text), *(_INTRODUCED if is_users else _GREETED).finditer(text)):
        name = match[match.lastindex or 0]
        if not is_english_grammar(name.lower()) or is_also_a_name(name.lower()):
            yield name


def possible_places_in(text: str) -> list[str]:
    """Capitalised words after a preposition, unless they begin a path through menus."""
    return re.findall(rf"\b(?:to|at|in|on|from|near) ((?>{_NAME}(?:,? {_NAME})*))(?! >)", text)


def labelled(data: Any, context: str = "") -> dict[str, str]:
    """The phrases that tool data or metadata label as a person's. `context` is the tool's name."""
    found = {value: _SLOT_OF_A_KIND.get(kind, "detail") for kind, value in labelled_values(data, context)}
    # A shorter value, such as a balance of 30, is as likely to be a rule's.
    values = ((path, value) for path, value in values_in(data) if len(value) > 3 and "[" not in value)
    return {value: slot for path, value in values if (slot := _owners_slot(path, value))} | found


def values_in(data: object, path: str = "") -> Iterator[tuple[str, str]]:
    """Each text and number of JSON data, after the path of its field."""
    if isinstance(data, dict):
        for key, item in data.items():
            yield from values_in(item, f"{path}.{key}")
    elif isinstance(data, list):
        for item in data:
            yield from values_in(item, path)
    elif not isinstance(data, bool | None):
        yield path, str(data)


@functools.lru_cache(maxsize=2000)
def field_slot(path: str) -> str | None:
    """The slot for every value under a field such as `passengers.first_name`."""
    for key in reversed(path.split(".")):
        if re.search(r"(?i)(?:type|kind|status|count|format)$", key):
            return None
        if slot := _slot_of_a_key(key, is_owners=True) or _slot_of_a_key(key, is_owners=False):
            return slot
    return None


def listed(personal: Iterable[str]) -> dict[str, str]:
    """The phrases that a model listed, each with its slot."""
    phrases = {}
    for given in personal:
        # A reply is stored on one line, and the model's prose as it was written.
        spellings = PLACEHOLDER.sub("\0", given + "\0" + " ".join(given.split())).replace("\n", " ")
        for part in filter(None, (part.strip(" .,;:!?\"'。、") for part in spellings.split("\0"))):
            is_a_value = " " not in part and re.search("[0-9]", part) and not IS_UNSPACED.search(part)
            phrases[part] = "id" if is_a_value else "name" if _WHOLE_NAME.fullmatch(part) else "detail"
    return phrases


def occurrences(phrases: Phrases, text: str) -> Iterator[Span]:
    """Where the phrases stand in a text, in any case, and where a capitalised word of a name stands alone."""
    folded = fold(text).replace("\n", " ")
    lowered = lower(folded)
    for phrase, slot in phrases.items():
        for needle, has_its_case in _needles(phrase, slot):
            haystack = folded if has_its_case else lowered
            start = haystack.find(needle)
            while start >= 0:
                end = start + len(needle)
                if not (is_inside_a_word(haystack, start) or is_inside_a_word(haystack, end)):
                    yield Span(start, end, slot)
                start = haystack.find(needle, end)


@functools.lru_cache(maxsize=2000)
def _needles(phrase: str, slot: str) -> tuple[tuple[str, bool], ...]:
    """What to look for, each with whether its case must agree. A customer called Mark hides no "mark"."""
    phrase = fold(phrase)
    whole = lower(phrase)
    if slot == "name" and (is_also_a_name(whole) or _is_a_plain_word(whole)):
        return ((phrase.title(), True),)
    if is_english_grammar(whole) or (len(whole) == 1 and whole.isascii()):
        return ()
    # A name that was typed in lower case is written with capitals by the agent and the model.
    is_a_name = slot == "name" or (whole.count(" ") == 1 and not any(map(_is_a_plain_word, whole.split())))
    words = re.findall(_NAME, phrase.title() if phrase == whole else phrase) if is_a_name else []
    parts = (word for word in words if is_also_a_name(lower(word)) or not _is_a_plain_word(lower(word)))
    return ((whole, False), *((part, True) for part in parts if len(part) > 2))


def _is_a_plain_word(word: str) -> bool:
    return is_english_grammar(word) or is_everyday(word)


def _is_somebodys_money(amount: str, before: str) -> bool:
    """A limit or a list price is round, and a balance seldom is."""
    number = re.sub(r"[.,](?:00|99|95|50)$", "", re.findall(_NUMBER, amount)[0])
    is_odd = re.search(r"[0-9]{2}[.,][0-9]{2}$", number) or len(re.sub("[.,]", "", number).strip("0")) > 3
    return bool(is_odd or (_OWN_MONEY.search(before) and not _LIMIT.search(before)))


@functools.lru_cache(maxsize=2000)
def _slot_of_a_key(key: str, *, is_owners: bool) -> str | None:
    name = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", key)).lower()
    fields = _OWNERS_FIELDS if is_owners else _OTHER_FIELDS
    return next((slot for slot, pattern in fields.items() if re.search(pattern, name)), None)


def _owners_slot(path: str, value: str) -> str | None:
    key = path.rpartition(".")[2]
    is_a_person = value.istitle() and re.fullmatch(_PEOPLE, key.lower())
    slot = "name" if is_a_person else _slot_of_a_key(key, is_owners=True)
    # Under `mobile_app` or `login`, a help page has a product's name or a few words.
    shape = {"phone": r"\d", "id": r"\d|^\S+$"}.get(slot or "")
    return None if shape and not re.search(shape, value) else slot
