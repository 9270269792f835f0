"""The words of a text in any script, and who said each of them first."""

import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from extractor.privacy.scripts import IS_UNSPACED, LETTERS, UNSPACED, fold, lower
from extractor.privacy.vocabulary import grammar_words, stem
from extractor.text.words import STOP_WORDS

Kind = Literal["plain", "proper", "value"]
"""A proper word has a capital where no sentence begins, and a value has a digit."""

_ABUGIDAS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
_TOKEN = re.compile(
    r"(?<![\w'])[A-Za-z0-9](?:[ .-][A-Za-z0-9](?![\w'])){3,}"  # Spelled out, a character at a time.
    rf"|[{_ABUGIDAS}]+|(?:(?![{_ABUGIDAS}])[{UNSPACED}])+"
    rf"|[{LETTERS}0-9]+(?:(?:[-_]|(?<=[0-9])[.,:/](?=[0-9]))[{LETTERS}0-9]+)*"
    r"|[^\W_]|[\U0001f300-\U0001faff]"  # A letter of a script that `LETTERS` lacks, or a picture.
)
_CAPITALISED = re.compile(r"(?<=[a-z] )[A-Z][a-z]+")
_PART = re.compile(r"[^-_.,:/]+")
_DIGIT = re.compile("[0-9]")
_SENTENCE_OPENS = re.compile(r"(?:^|[.!?\n]|^\W*[0-9]{1,2}\))\W{0,4}$")
_ACCENTS = dict.fromkeys(range(0x300, 0x370))
_UNSPACED_LANGUAGES = ("zh", "ja", "ko", "th")
_LONGEST_ROOT = 6


class Word(NamedTuple):
    """A word at its place in a text. In a script without spaces, each few characters in a row are one."""

    start: int
    end: int
    spelling: str
    """In lower case, without accents and separators."""
    kind: Kind

    @property
    def term(self) -> str:
        """What stands for it when asking who else has said it. "Carrie" is no form of "carry"."""
        return stem(self.spelling) if self.kind == "plain" else self.spelling


class Turn(NamedTuple):
    """Something that was said: by the agent, or to it by the user, a tool or the system."""

    is_agents: bool
    text: str


def words_in(text: str) -> Iterator[Word]:
    """Every word but the grammar of scripts without spaces, in order."""
    text = fold(text)
    for token in _TOKEN.finditer(text):
        at = token.start()
        for start, end, spelling, kind in _words_of(token[0]):
            if kind == "proper" and text[at + start : at + end].istitle():
                opens = _SENTENCE_OPENS.search(text[max(0, at + start - 6) : at + start])
                kind = "plain" if opens and not text.endswith(("Mr. ", "Ms. ", "Dr. "), 0, at) else kind
            yield Word(at + start, at + end, spelling, kind)


def terms_in(texts: Iterable[str]) -> set[str]:
    """The `term` of every word of the texts, whichever kind it is taken for."""
    return set().union(*map(_terms_of, texts))


class Origins:
    """Tells which words of a conversation reached the agent from outside, before it said them itself."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._said: dict[tuple[str, bool], int] = {}
        self._heard: dict[str, int] = {}
        self._heard_exactly: dict[str, int] = {}
        self._heard_as_names: set[str] = set()
        """Words that came as those in "Doris Day" and "my son Will" do. They are no grammar then."""
        seen: dict[bool, set[str]] = {True: set(), False: set()}
        for number, (is_agents, text) in enumerate(turns):
            if not is_agents:
                self._heard_as_names.update(map(lower, _CAPITALISED.findall(text)))
            tokens = _tokens(text) - seen[is_agents]
            seen[is_agents] |= tokens
            for _, _, spelling, kind in (word for token in tokens for word in _words_of(token)):
                if is_agents:
                    self._said.setdefault((spelling, kind == "proper"), number)
                    continue
                self._heard_exactly.setdefault(spelling, number)
                for form in _forms(spelling):
                    self._heard.setdefault(form, number)
        self._grammar = _grammar_for({*self._heard_exactly, *(spelling for spelling, _ in self._said)})

    def is_from_outside(self, word: Word, *, in_any_form: bool = True) -> bool:
        """`in_any_form` also takes "dad" for the user's if they said "dads", or "Москве" after "Москва"."""
        is_a_name = word.kind == "proper" and word.spelling in self._heard_as_names
        is_grammar = word.spelling in self._grammar or word.term in self._grammar
        # Words of one or two letters are grammar in languages that have no list, too.
        is_short = word.spelling < "\u0e00" and word.end - word.start <= (2 if word.kind == "plain" else 1)
        if is_short or (is_grammar and not is_a_name):
            return False
        # An agent that said "I can mark it" has not yet said the name Mark.
        said = self._said.get((word.spelling, True), math.inf)
        if word.kind != "proper":
            said = min(said, self._said.get((word.spelling, False), math.inf))
        if not in_any_form and word.kind == "plain":
            return self._heard_exactly.get(word.spelling, math.inf) < said
        return any(self._heard.get(form, math.inf) < said for form in _forms(word.spelling))


def is_english_grammar(spelling: str) -> bool:
    return spelling in _grammar()["en"]


def _grammar_for(spellings: set[str]) -> frozenset[str]:
    """That of English, and of the language that these words are most like. "Son" is grammar only in some."""
    lists = _grammar()
    others = (words - lists["en"] for language, words in lists.items() if language != "en")
    likeliest = max(others, key=lambda words: len(words & spellings))
    is_spoken = len(likeliest & spellings) >= max(2, len(lists["en"] & spellings) / 3)
    return lists["en"] | likeliest if is_spoken else lists["en"]


def added_passages(old: str, new: str) -> list[str]:
    """What a person wrote in changing `old` to `new`. A word that was only moved is still the writer's."""
    before = {word.spelling for word in words_in(old)}
    runs = itertools.groupby(words_in(new), key=lambda word: word.spelling not in before)
    added = [list(words) for is_new, words in runs if is_new]
    return [new[words[0].start : words[-1].end] for words in added]


def _tokens(text: str) -> set[str]:
    return set(_TOKEN.findall(fold(text)))


@functools.lru_cache(maxsize=30_000)
def _words_of(token: str) -> tuple[Word, ...]:
    if IS_UNSPACED.match(token):
        return tuple(_pieces(token))
    if _DIGIT.search(token):
        # A value is one word with all that is joined to it, so that no half of an id is left.
        return (Word(0, len(token), _value_spelling(token), "value"),)
    parts = [(part.start(), part[0]) for part in _PART.finditer(token)]
    if " " in token or (len(parts) > 3 and len(token) < 2 * len(parts)):
        return (Word(0, len(token), re.sub("[ .-]", "", token).lower(), "proper"),)
    return tuple(
        Word(at, at + len(part), _spelling(part), "plain" if part == lower(part) else "proper")
        for at, part in parts
    )


def _pieces(run: str) -> Iterator[Word]:
    """Two Chinese characters say about as much as four letters of Thai."""
    size = 4 if re.match(f"[{_ABUGIDAS}]", run) else 2
    for part in re.finditer(r"\S+", _unspaced_grammar().sub(lambda found: " " * len(found[0]), run)):
        length = min(size, len(part[0]))
        for start in range(part.start(), part.end() - length + 1):
            piece = run[start : start + length]
            if length > 1 or not "\u3040" <= piece <= "\u309f":  # A hiragana alone is a particle.
                yield Word(start, start + length, piece, "plain")


def _spelling(word: str) -> str:
    word = lower(word)
    return word if word.isascii() else unicodedata.normalize("NFD", word).translate(_ACCENTS)


def _value_spelling(token: str) -> str:
    """The same for 1,200.5 and 1.200,50. The parts of an id stay apart."""
    number = re.sub(r"(?<=[0-9])[.,]00?$|(?<=[0-9][.,][1-9])0$", "", _spelling(token))
    return re.sub(r"(?<=[0-9])[.,](?=[0-9])|[ .]", "", number).replace("_", "-")


@functools.lru_cache(maxsize=30_000)
def _forms(spelling: str) -> tuple[str, ...]:
    """Two spellings with a form in common are taken for one word."""
    if _DIGIT.search(spelling):
        parts = re.findall(r"[0-9]{3,}|[^\W\d]{4,}", spelling)
        measured = re.findall(r"^([0-9]+)-?[^\W\d]+$", spelling)  # The 14 of "14th" and "14-day".
        return (spelling, spelling.replace("-", ""), *parts, *measured)
    if IS_UNSPACED.match(spelling):
        return (spelling,)
    # Endings differ by language. Most are short, but Finnish or Turkish ones may outgrow their word.
    may_be_short = spelling.endswith("s") or not spelling.isascii()
    shortest = max(3 if may_be_short else 4, len(spelling) - 3, math.ceil(len(spelling) * 0.7))
    lengths = (_LONGEST_ROOT, *range(shortest, len(spelling)))
    forms = [spelling, stem(spelling), *(spelling[:length] for length in lengths)]
    if "\u0590" <= spelling <= "\u06ff":
        # Hebrew and Arabic join articles and prepositions to the front of a word.
        forms += [spelling[cut:] for cut in (1, 2, 3) if len(spelling) - cut >= 4]
    return tuple(forms)


@functools.lru_cache(maxsize=1000)  # A live conversation's turns come again with every recall.
def _terms_of(text: str) -> frozenset[str]:
    spellings = {word.spelling for token in _tokens(text) for word in _words_of(token)}
    return frozenset({*spellings, *map(stem, spellings)})


@functools.cache
def _grammar() -> dict[str, frozenset[str]]:
    lists = {name: frozenset(map(_spelling, words)) for name, words in grammar_words().items()}
    return lists | {"en": lists["en"] | STOP_WORDS}


@functools.cache
def _unspaced_grammar() -> re.Pattern[str]:
    words = [word for language in _UNSPACED_LANGUAGES for word in grammar_words()[language]]
    return re.compile("|".join(sorted(words, key=len, reverse=True)))
