"""Which words of a text carry its meaning, and whether the text is English."""

import re
import unicodedata

STOP_WORDS = frozenset(
    """a about after again all also am an and any are as at be because been before but by can could did do
    does for from get got had has have he hello her here hey hi him his how i if in into is it its just like
    ll me my need no not now of oh ok okay on only or our please re she should so some sure thank thanks that
    the their them then there they this to too up us ve very want was we well were what when where which while
    who will with would yeah yes you your""".split()
)
"""English words, in lower case, that say nothing of a text's subject."""

# How every episode tells its story.
_NARRATION = frozenset("agent customer user case mistake ask asked wanted said".split())
# Frequent in Spanish, Portuguese, French, Italian, German, Dutch, Polish, Turkish or Indonesian, and rare in
# English.
_FOREIGN_WORDS = frozenset(
    """el los las que por para una con del mi mis está quiero puedo tengo hola gracias não meu minha uma você
    quero je le les des une est pas mon mes vous pour avec bonjour il che non mio mia sono della vorrei der
    das und ich ist nicht mein meine ein eine bitte habe ik het een niet mijn nie się jest mój bir için değil
    saya yang tidak""".split()
)
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u024f]")
_PLAIN_WORD = re.compile(r"(?<!\S)[^\W\d_]+(?=[.,;:!?]?(?:\s|$))")
_READ_CHARACTERS = 4000
# Redacted values say nothing about the case, and a live chat holds the address that an episode lacks.
_PERSONAL = re.compile(r"\[[A-Z][A-Z_]*_\d+\]|(?<![\w.+-])[\w.+-]+@[\w-]+\.[\w.-]+")
# Thai, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")
# English prose of this many words has a stop word in every ten. A shorter text may be a list of keywords.
_PROSE_WORDS = 20
_LEAST_SHARE = 0.1


def without_personal(text: str) -> str:
    """The text without placeholders and e-mail addresses, and without the middle of a long one."""
    if len(text) > _READ_CHARACTERS:
        # A pasted log or stack trace has its point at one of its ends.
        text = f"{text[: _READ_CHARACTERS // 2]} {text[-_READ_CHARACTERS // 2 :]}"
    return _PERSONAL.sub(" ", text) if "[" in text or "@" in text else text


def plain_words(text: str) -> str:
    """`without_personal`, ready to be split into words: a script without spaces becomes pairs of letters."""
    text = without_personal(text)
    return text if text.isascii() else _UNSPACED.sub(_pairs, unicodedata.normalize("NFKC", text))


def keywords(text: str) -> set[str]:
    """The lower-case words that carry meaning, without a plural's s."""
    words = set(re.findall(r"[^\W_]{3,}", text.lower())) - STOP_WORDS
    return {word.removesuffix("s") if len(word) > 3 else word for word in words} - STOP_WORDS - _NARRATION


def is_english(text: str) -> bool:
    """False only on evidence of another language, so that "Refund order 12." and a stack trace pass."""
    if len(_OTHER_SCRIPT.findall(text)) >= max(4, sum(map(str.isalpha, text)) / 4):
        return False
    words = _PLAIN_WORD.findall(text.lower())
    # Shorter ones, such as "a", "me" and "so", are words in many languages.
    english = sum(word in STOP_WORDS and len(word) > 2 for word in words)
    if len(_FOREIGN_WORDS.intersection(words)) > max(1, english):
        return False
    return len(words) < _PROSE_WORDS or sum(word in STOP_WORDS for word in words) >= _LEAST_SHARE * len(words)


def _pairs(run: re.Match[str]) -> str:
    letters = run[0]
    return f" {' '.join(letters[at : at + 2] for at in range(max(len(letters) - 1, 1)))} "
