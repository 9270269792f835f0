"""Values that are known by their shape or by the name of their field, and the numbers that make a rule."""

import re
from collections.abc import Collection, Iterator

from extractor.privacy.scripts import LETTER
from extractor.privacy.spans import Span
from extractor.sharing.phrases import any_of, any_phrase

CALENDAR_WORDS = frozenset(
    """january february march april june july august september october november december
    monday tuesday wednesday thursday friday saturday sunday
    mondays tuesdays wednesdays thursdays fridays saturdays sundays""".split()
)
NUMBER_WORDS = {
    word: str(number)
    for words, numbers in (
        ("two three four five six seven eight nine ten eleven twelve thirteen fourteen", range(2, 15)),
        ("fifteen sixteen seventeen eighteen nineteen", range(15, 20)),
        ("twenty thirty forty fifty sixty seventy eighty ninety hundred", range(20, 101, 10)),
        ("thousand million billion", (10**3, 10**6, 10**9)),
    )
    for word, number in zip(words.split(), numbers, strict=True)
}

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t(?:ember)?)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?(?![\d:])"
_YEAR = r"(?:,? (?:19|20)\d\d)?"
_NUMBER = r"\d+(?:[.,]\d+)*"
_CURRENCY = r"(?:(?:dollars?|euros?|pounds|bucks|cents|credits|usd|eur|gbp|yen|yuan)\b|[€元円块원]|บาท)"
_DOMAIN_ENDING = "com|org|net|io|co|me|ly|app|dev|xyz|biz|ru|cn|uk|de|example|link|site|shop"


def _by_slot(**shapes: tuple[str, ...]) -> re.Pattern[str]:
    """The name of the group that matches is the slot."""
    return any_of(*(f"(?P<{slot}>{'|'.join(alternatives)})" for slot, alternatives in shapes.items()))


_SHAPE = _by_slot(
    date=(
        r"\d{4}[-/.]\d\d?[-/.]\d\d?(?:[t ]\d\d:\d\d(?:[:.+-]\d+)*z?)?",
        r"\d\d?[-/.]\d\d?[-/.](?:19|20)?\d\d\b",
        rf"{_MONTH}\.? (?:the )?{_DAY}{_YEAR}|{_MONTH} \d{{4}}",
        rf"{_DAY} (?:of )?(?!may [a-z]){_MONTH}{_YEAR}",
        r"\d\d?(?:st|nd|rd|th)\b",
        r"(?:\d{2,4}[年년] ?)?\d\d?[月월] ?(?:\d\d?[日号일])?",
    ),
    time=(
        r"\d\d?(?::\d\d){0,2} ?(?:[ap]\.m\.|[ap]m\b|o'? ?clock)",
        r"\d\d?(?::\d\d){1,2}(?:\+\d)?|\d\d?[点時](?![间間])",
    ),
    amount=(rf"[$€£¥₹] ?{_NUMBER}k?", rf"{_NUMBER} ?{_CURRENCY}"),
    id=(
        r"#[a-z]*\d[a-z0-9_-]*",
        r"\d{5,}(?![.,]\d)[a-z0-9_-]*",
        r"(?:[a-z_]+-?\d|\d+[_-]?[a-z]+\d)[a-z0-9_]*(?:-[a-z]*\d[a-z0-9]*)*",
        r"\d+(?!(?:[kmg]b|[khms]|kg|lbs?|hrs?|hours?|days?|weeks?|mins?)\b)[a-z][a-z0-9_]*",
    ),
    number=(rf"{_NUMBER}(?:[-/]{_NUMBER})*",),
)
_LINK = _by_slot(
    email=(
        rf"(?<![a-z0-9.+-])(?:{LETTER}|[\d_.+-]){{1,64}}@(?:{LETTER}|[\d-]|\.(?=\w))+",
        r"\w+ at \w+ dot \w+",
    ),
    name=(r"(?<![\w.])@(?!property|class|static|pytest)[a-z0-9_]+",),
    link=(
        r"(?:\b[a-z]{2,10}://|\bwww\.)[!-~]*[a-z0-9/]",
        rf"(?<![a-z0-9.-])(?:[a-z0-9-]+\.)+(?:{_DOMAIN_ENDING})(?![a-z0-9_(]|\.[a-z_]{{3}})(?:/[!-~]*[a-z0-9/])?",
    ),
    path=(r"""(?:/home/|/users/|[a-z]:\\+users\\+)[^\s/\\"'\0]+""",),
)
_MAY_HOLD_A_LINK = re.compile(r"[@/\\]|[a-z0-9]\.[a-z]| dot ")
_STREET_WORD = any_phrase("street|st|road|rd|avenue|ave|lane|boulevard|blvd")
_STREET = re.compile(
    r"(?:\b\d+[a-z]? |(?<=\bon )|(?<=\bat )|(?<=\bonto )|(?<=\bto )|(?<=\bfrom ))"
    r"(?!(?:the|an?|my|your|this) )"
    rf"(?:[a-z]+ ){{1,2}}{_STREET_WORD.pattern}(?! address| name| number)"
)

_UNIT = any_of(
    r"\+?[ -]?(?:(?:business|working|calendar) )?(?:second|minute|min|hour|hr|h|day|night|week|month|year"
    r"|percent|kg|lb|[kmg]b|character|time|attempt|hora|día|jour|heure|tage?|stunde)[sn]?\b(?![ -]old)",
    r"%|个?(?:工作日|小时|分钟|月)|天|時間|営業日|日以内|日間|시간",
)
_LIMIT_BEFORE = any_of(
    r"\b(?:within(?: the(?: last| first| past| next)?)?|than|up to|at least|at most|beyond|limited to) $",
    r"\b(?:exceed(?:s|ed|ing)?|(?:limit|maximum|minimum|max|cap|fee)(?: of| is)?) $",
    r"(?:dentro de|innerhalb von|超过|最多|至少) ?$",
)
_WEAK_LIMIT_BEFORE = re.compile(r"\b(?:after|before|over|under|above|below|only|every|takes?|last|first) $")
_LIMIT_AFTER = any_of(
    r"(?:[ -]?[a-z%]+)?[ -](?:per|each|fee|limit|window|policy|rule|period|notice|warranty|free"
    r"|or (?:more|less|fewer)|in advance|(?:business|working) days?)\b",
    r".{0,3}(?:以?内|以上|工作日|営業日|이내)",
)
_OWN_MONEY = re.compile(r"refund|difference|total|balance|paid|pay |charged|price|fare|your")
_ERROR_CODE_BEFORE = re.compile(r"\b(?:http|status|error|errno|exit)(?: code| status)?:? $")
_LIST_NUMBER_BEFORE = re.compile(r"(?:\b(?:option|step) |^|[:.?] )$")
_ERROR_CODE = re.compile(r"(?:err(?:or)?|ora|http)[_-]?\d{1,5}")

# By the words of a field's name. The first match gives the slot.
_FIELDS = {
    "email": any_phrase("e?mail"),
    "phone": any_phrase("phone|mobile|tel|fax"),
    "secret": any_phrase("password|passcode|pin|token|secret|answer"),
    "id": any_phrase(
        "ids?|uuid|sku|ref|reference|username|login|handle",
        "(?:account|order|card|flight|ticket) (?:number|no)",
    ),
    "date": any_phrase("date|dob|birthday|birth|born"),
    "amount": any_phrase("amount|price|cost|balance|salary|income|total$"),
    "place": any_phrase(
        "address|street|city|town|country|province|zip|postcode|location|origin|destination",
        "airport|venue|hotel|lat|latitude|lon|lng|longitude",
    ),
    "name": any_phrase(
        "(?:first|last|full|middle|given|family|maiden|sur|nick) ?name",
        "(?:user|customer|guest|patient|passenger|contact|recipient) ?name",
        "^(?:name|user|customer|guest|patient|passenger|recipient|sender|owner|who)s?$",
    ),
    "detail": any_phrase(
        r"diagnosis|conditions?|allerg\w+|medications?|drugs?|symptoms?|diet\w*",
        "gender|sex|religion|race|age|nationality|occupation|employer",
    ),
}


def slot_of_a_field(words: list[str]) -> str | None:
    """The field's name is given as lower-case words."""
    name = " ".join(words)
    if words[-1:] in (["type"], ["kind"], ["status"], ["count"], ["format"]):
        return None
    return next((slot for slot, names in _FIELDS.items() if names.search(name)), None)


def links(lowered: str) -> Iterator[Span]:
    """Addresses of every sort, which may be made of everyday words."""
    if _MAY_HOLD_A_LINK.search(lowered):
        for match in _LINK.finditer(lowered):
            yield Span(*match.span(), match.lastgroup or "link")


def streets(lowered: str) -> Iterator[Span]:
    """Such as "12 hope street", which has neither a capital nor an unusual word."""
    if _STREET_WORD.search(lowered):
        yield from (Span(*match.span(), "place") for match in _STREET.finditer(lowered))


def value_at(lowered: str, start: int) -> Span | None:
    """The date, time, amount, id or number that begins here."""
    match = _SHAPE.match(lowered, start)
    return Span(start, match.end(), match.lastgroup or "number") if match else None


def numbers_in(lowered: str) -> set[str]:
    return {number.replace(",", "") for number in re.findall(_NUMBER, lowered)}


def is_a_rules_term(lowered: str, value: Span, owners_numbers: Collection[str], *, in_a_rule: bool) -> bool:
    """Whether a value is a limit or a code for everybody, as in "within 24 hours" or "HTTP 429"."""
    found = lowered[value.start : value.end]
    before = lowered[max(0, value.start - 30) : value.start]
    if value.kind == "id":
        return bool(_ERROR_CODE.fullmatch(found))
    if value.kind not in ("number", "amount"):
        return False
    if found.isdigit() and len(found) <= 3 and _ERROR_CODE_BEFORE.search(before):
        return True
    if len(found) == 1 and lowered[value.end : value.end + 1] in ".:)" and _LIST_NUMBER_BEFORE.search(before):
        return True
    if len(found) == 1 and lowered.startswith(". ", value.end) and " 1. " in lowered[: value.start]:
        return True
    numbers = numbers_in(NUMBER_WORDS.get(found, found))
    # Limits are round, and somebody's balance or weight is not.
    if not all(len(number.removesuffix(".00").strip("0")) <= 2 and len(number) < 7 for number in numbers):
        return False
    if value.kind == "amount" and not in_a_rule:
        # In a reply, "$38 per passenger" is more often what this customer pays than a fee for everybody.
        is_like_a_fee = all(number.removesuffix(".00").endswith(("0", "5")) for number in numbers)
        if not is_like_a_fee or _OWN_MONEY.search(before):
            return False
    is_owners = not numbers.isdisjoint(owners_numbers)
    if in_a_rule and len(found) == 1 and not is_owners:
        return True
    is_limit = bool(_LIMIT_BEFORE.search(before) or _LIMIT_AFTER.match(lowered, value.end))
    if not is_limit and re.match(r" \w+ ago\b", lowered[value.end : value.end + 16]):
        return False
    is_weak_limit = bool(_WEAK_LIMIT_BEFORE.search(before))
    if value.kind == "number" and _UNIT.match(lowered, value.end):
        return is_limit or (in_a_rule and is_weak_limit) or ((in_a_rule or is_weak_limit) and not is_owners)
    is_small = value.kind == "number" and len(found) <= 2
    return (is_limit and (is_small or not is_owners)) or (in_a_rule and is_weak_limit and not is_owners)
