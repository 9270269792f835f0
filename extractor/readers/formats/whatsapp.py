"""WhatsApp's exported chats, rewritten as plain `Name: text` lines."""

import re
from collections.abc import Sequence

# WhatsApp writes its stamps and notices in the phone's language.
_DIRECTION_MARKS = "\u200e\u200f\u202a\u202b\u202c\u2068\u2069"
_DATE = r"(?P<date>\d{1,4}[./-] ?\d\d?[./-] ?\d{1,4})\.?"
_MORNING = (
    r"a\.? *m\.?|vorm\.|da manhã|da madrugada|in the morning|π\.μ\.|ÖÖ|"
    r"上午|凌晨|清晨|早上|午前|오전|ص"
)
_AFTERNOON = (
    r"p\.? *m\.?|nachm\.|da tarde|da noite|in the afternoon|in the evening|μ\.μ\.|ÖS|"
    r"下午|中午|傍晚|晚上|午後|오후|م"
)
_HALF_DAY = rf"{_MORNING}|{_AFTERNOON}"
_CLOCK = (
    rf"(?:(?P<before>{_HALF_DAY}) ?)?(?P<hour>\d\d?)(?:[:.]| h )(?P<minute>\d\d)(?:[:.](?P<second>\d\d))?"
    rf"(?: *(?P<after>{_HALF_DAY}))?"
)
_END = r"(?(bracket)\] | +[-–] )"
_STAMPS = [
    re.compile(rf"(?P<bracket>\[)?{_DATE}[,،]? +(?:(?:à|às|um|om|kl\.?|klo) )?{_CLOCK}{_END}", re.IGNORECASE),
    re.compile(rf"(?P<bracket>\[)?{_CLOCK}, +{_DATE}{_END}", re.IGNORECASE),  # copied from WhatsApp Web
]
# A notice may quote a colon, as in `Ines changed the subject to "Order: 12"`.
_QUOTING_NOTICE = re.compile(r'[^"“„«]*["“„«][^"”“»]*')
_SENDER = re.compile(r"[-–|~\s]*(?P<name>[^:：]{1,60})[:：]")
_ENCRYPTION_NOTICE = re.compile(
    r"(?:Messages|Los mensajes|As mensagens|Les messages|Nachrichten|I messaggi|Berichten)\b.{0,80}"
    r"(?:end-to-end|extremo a extremo|ponta a ponta|bout en bout|Ende-zu-Ende)"
)
_MEDIA = re.compile(r"[:<]|omitted|omitid|weggela|omess|absent|ocultad")


def as_plain_lines(lines: Sequence[str]) -> list[str]:
    """Spell a WhatsApp export's times in one way, and blank its notices. Other text is returned as it is."""
    opening = [line for line in lines[:5] if line.strip()][:2]
    if not any(map(_stamp, opening)):
        return list(lines)
    turns = {number: _turn(line, stamp) for number, line in enumerate(lines) if (stamp := _stamp(line))}
    if not any(turns.values()):  # The only stamps are in a heading, or in something pasted.
        return list(lines)
    return [turns.get(number, line) for number, line in enumerate(lines)]


def _stamp(line: str) -> re.Match[str] | None:
    """The date and time that start a line, matched in a copy with plain digits and spaces."""
    start = re.sub(r"\d", lambda digit: str(int(digit[0])), re.sub(r"\s", " ", line[:60]))
    found = next(filter(None, (pattern.match(start.lstrip(_DIRECTION_MARKS)) for pattern in _STAMPS)), None)
    # Program logs start with an ISO date too, and there a line without a speaker is part of a turn.
    if found and re.match(r"\d{4}-", found["date"]) and not _SENDER.match(found.string, found.end()):
        return None
    return found


def _turn(line: str, stamp: re.Match[str]) -> str:
    """The line in plain form, or "" for a notice.

    Android gives a notice no sender, and an iPhone starts its text with an invisible mark.
    """
    rest = line.lstrip(_DIRECTION_MARKS)[stamp.end() :].lstrip(_DIRECTION_MARKS)
    sender = _SENDER.match(rest)
    if sender is None or _QUOTING_NOTICE.fullmatch(sender["name"]):
        return ""
    text = rest[sender.end() :]
    is_marked = text.startswith(" \u200e") and not line.startswith("\u200e") and not _MEDIA.search(text)
    if is_marked or _ENCRYPTION_NOTICE.match(text.lstrip(" " + _DIRECTION_MARKS)):
        return ""
    name = "".join(character for character in sender["name"] if character not in _DIRECTION_MARKS)
    hour = int(stamp["hour"])
    if (half_day := stamp["before"] or stamp["after"]) and hour <= 12:
        hour = hour % 12 + (0 if re.fullmatch(_MORNING, half_day, re.IGNORECASE) else 12)
    clock = f"{hour:02}:{stamp['minute']}:{stamp['second'] or '00'}"
    return f"{stamp['date'].replace(' ', '')} {clock} - {name}:{text}"
