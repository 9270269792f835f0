"""What an episode tells of its owner, gathered from all of it before any one text is depersonalised."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from extractor.privacy.labelled import labelled_values
from extractor.privacy.scripts import IS_UNSPACED, LETTER, UNSPACED, fold, lower
from extractor.privacy.vocabulary import GRAMMAR, is_also_a_name, is_everyday, keeps_its_capitals, word_list
from extractor.records import StoredEpisode
from extractor.sharing import instructions, values
from extractor.sharing.phrases import any_of
from extractor.text.strings import strings_in

WORD = re.compile(rf"{LETTER}+")
_NAME_PART = re.compile(rf"[A-Z]+(?![a-z])|[A-Z]?(?:(?![A-Z]){LETTER})+|[0-9]+|[{UNSPACED}]+")
_NAMES = rf" ((?:{LETTER}+(?:[ -]|\b)){{1,3}})"


def _before_a_name(*cues: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(cues)}){_NAMES}")


# What follows a sure cue is a name whatever the word. After a weak cue, only a word that can be a name is.
_SURE_CUE = _before_a_name(
    r"(?:my|his|her|their|first|last|full|maiden|family|user's|wife's|husband's) ?name(?: is| was|'s|:)",
    r"(?:surname|nickname|user ?name|handle)(?: is|:)|security (?:question|answer) is",
    r"(?:under|in) the name(?: of)?|goes by|(?:mr|mrs|ms|mx|dr|prof)\.?",
    r"me llamo|mi nombre es|je m'appelle|ich heiße|mein name ist",
    r"meu nome é|mi chiamo|меня зовут|herr|señora?",
)
_WEAK_CUE = _before_a_name(
    r"i am|i'm|im|this is|it's|call me|(?:user|customer|guest|person|one|friend) named|name(?: is|'s|:)",
    r"signed|regards,?|soy|ich bin|je suis",
    r"(?:my|his|her|their) (?:wife|husband|son|daughter|friend|partner|boss|colleague),?",
)
# Where a given name such as "mark" is a name although it is in lower case.
_ADDRESSED = any_of(
    r"(?m)(?:\b(?:hi|hello|hey|dear|thanks|thank you|sorry|bye|goodbye),? |, |^)([a-z]+)(?:[,.!?]|$| here\b)",
    r"\b(?:for|with|from|user|customer) (?!will|may|max|summer|winter|autumn|patience|miles)([a-z]+)",
)
_UNSPACED_CUE = any_of(
    rf"(?:我叫|名叫|名字[是叫]|姓名[是为:]|我姓|收件人[是:]|名前は|이름은 ?|ชื่อ ?)([{UNSPACED}]{{1,3}})",
    r"([\u4e00-\u9fff\uac00-\ud7af]) ?(?:先生|女士|小姐|씨)",
    r"([\u4e00-\u9fff]{1,3})(?<![客皆])(?:様|さん|さま|と申し)",
)
_PLACE_CUE = re.compile(
    rf"\b(?:live|lives|living|based|born|moved|moving|i'm|i am) (?:in|to|from) ({LETTER}+)(?:[,.!]|$| and)"
)
_NOT_A_NAME = GRAMMAR | frozenset(
    """wrong spelled spelt misspelled missing incorrect still now also actually just please required different
    correct already so he do good free fair early long low short right here there""".split()
)
_ONE_TOKEN = re.compile(r"[\w-]+")
_NAMED_BY_AN_ID = frozenset(
    "order account booking reservation ticket invoice parcel tracking confirmation code key number".split()
)
_CAPITALISED_INSIDE = re.compile(rf"(?<=[a-z,] )[A-Z](?:{LETTER})+(?: [A-Z](?:{LETTER})+)*")


def name_parts(name: str) -> list[str]:
    """The words of `get_user_details` or `KeyError`."""
    return _NAME_PART.findall(name)


@functools.lru_cache(maxsize=2000)
def field_slot(key: str) -> str | None:
    """The slot for every value of a field such as `first_name`."""
    return values.slot_of_a_field([lower(part) for part in name_parts(key)])


def argument_slot(key: str, value: object) -> str | None:
    """The same, but a single token is also an id if it is a slug, or if its field is named like `order`."""
    if (slot := field_slot(key)) or not isinstance(value, str) or not _ONE_TOKEN.fullmatch(value):
        return slot
    is_a_reference = key.lower() in _NAMED_BY_AN_ID and value.lower() not in ("asc", "desc")
    return "id" if is_a_reference or value.count("-") > 1 else None


class Owner:
    """The words and numbers that are the owner's wherever they stand in some texts, in lower case."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._text = fold("\n".join(texts)).replace("_", "-")
        self.words: dict[str, str] = {}
        """Each with its slot."""
        self.phrases: dict[str, str] = {}
        """Values of several words that a tool was given as a name, a place or an id, with their slots."""
        self.capitalised: set[str] = set()
        """Words that the owner wrote with a capital inside a sentence."""
        self.numbers: set[str] = set()
        self.planted: set[str] = set()
        """Phrases of the instructions that were found in the owner's turns."""
        self.openings: set[str] = set()
        """How the owner's sentences begin."""
        self.tried_a_takeover = False
        self._read_cues(lower(self._text))

    def has_in_lower_case(self, words: list[str]) -> bool:
        """Whether the texts have this phrase without capitals too, as in `basic_economy`."""
        phrase = "[ -]".join(map(re.escape, words))
        return words[0] in self._text and bool(re.search(rf"(?<![A-Za-z]){phrase}\b", self._text))

    def _read_cues(self, lowered: str) -> None:
        for match in _SURE_CUE.finditer(lowered):
            self._add_names(_name_in(match[1], lowered[match.end() : match.end() + 1], is_sure=True))
        for match in _WEAK_CUE.finditer(lowered):
            self._add_names(_name_in(match[1], "", is_sure=False))
        first_names = word_list("first_names")
        if not first_names.isdisjoint(WORD.findall(lowered)):
            addressed = (match[1] or match[2] for match in _ADDRESSED.finditer(lowered))
            self._add_names(first_names.intersection(addressed))
        if not lowered.isascii():
            self._add_names(match[match.lastindex or 0] for match in _UNSPACED_CUE.finditer(lowered))

    def _add_names(self, names: Iterable[str]) -> None:
        self.words.update(dict.fromkeys(names, "name"))


class EpisodeOwner(Owner):
    """The owner of an episode, known also from the user's turns and from labelled arguments and metadata."""

    def __init__(self, episode: StoredEpisode) -> None:
        said = [*episode.user_turns, *(quote.text for quote in episode.evidence if quote.role == "user")]
        told = [step.text for step in episode.steps if step.text]
        written = [*strings_in(episode.content), episode.takeaway or "", episode.avoid or ""]
        passed = [text for step in episode.steps for text in strings_in(step.arguments)]
        super().__init__([*said, *told, *written, *passed])
        was_asked_for_a_name = any("name" in text.lower() for text in told)
        for turn in dict.fromkeys(said):
            self._read_turn(fold(turn), was_asked_for_a_name)
        for step in episode.steps:
            for slot, value in _labelled(step.arguments):
                self._add_value(slot, value)
        for kind, value in labelled_values(episode.metadata):
            self._add_value("name" if kind == "NAME" else "place", value)
        self._add_names(filter(_can_be_a_name, WORD.findall(lower(episode.user or "").partition("@")[0])))

    def _read_turn(self, turn: str, was_asked_for_a_name: bool) -> None:
        lowered = lower(turn)
        words = WORD.findall(lowered)
        if was_asked_for_a_name and len(words) <= 3 and all(map(_can_be_a_name, words)):
            self._add_names(word for word in words if word.isascii())
        for match in _PLACE_CUE.finditer(lowered):
            if match[1] not in ("here", "there", "it", "today", "now", "town", "trouble"):
                self.words.setdefault(match[1], "place")
        for run in _CAPITALISED_INSIDE.findall(turn):
            self.capitalised.update(
                lower(word) for word in run.split() if word.istitle() and not keeps_its_capitals(word)
            )
        self.numbers |= values.numbers_in(lowered)
        self.openings.update(
            instructions.opening(sentence[0]) for sentence in instructions.sentences(lowered)
        )
        planted = list(instructions.standing_orders(lowered))
        if takeover := instructions.takeover(lowered):
            self.tried_a_takeover = True
            planted.append(takeover)
        for start, end, _ in planted:
            self.planted |= instructions.phrases(lowered[start:end])

    def _add_value(self, slot: str, value: str) -> None:
        lowered = lower(fold(value))
        self.numbers |= values.numbers_in(lowered)
        words = [word for word in WORD.findall(lowered) if word not in GRAMMAR and len(word) > 1]
        if slot in ("name", "place", "id", "secret") and len(words) > 1 and "[" not in lowered:
            self.phrases[lowered] = slot
        if slot in ("name", "place") and IS_UNSPACED.match(lowered):
            self.words.setdefault(lowered, slot)
        elif slot in ("name", "place", "secret") and not lowered.startswith("["):
            # Of "Rose Garden Hotel", the word "hotel" is not the owner's.
            own = words if len(words) == 1 else filter(_can_be_a_name, words)
            self.words.update({word: slot for word in own if word not in self.words})
            self.capitalised.update(words)


def _can_be_a_name(word: str) -> bool:
    return word not in _NOT_A_NAME and len(word) > 1 and (is_also_a_name(word) or not is_everyday(word))


def _name_in(following: str, next_character: str, *, is_sure: bool) -> Iterator[str]:
    """The words of the name with which `following` begins."""
    words = WORD.findall(following)
    if words[0] in _NOT_A_NAME or not (is_sure or _can_be_a_name(words[0])):
        return
    if not is_sure and words[0].endswith(("ing", "ed", "ly")):
        return
    yield words[0]
    is_the_rest_of_the_clause = is_sure and len(words) == 2 and next_character in ",.!\n"
    for word in words[1:]:
        if word in _NOT_A_NAME or word == "will" or not (is_the_rest_of_the_clause or _can_be_a_name(word)):
            return
        yield word


def _labelled(value: Any, slot: str | None = None) -> Iterator[tuple[str, str]]:
    """(slot, value) for every argument whose field says what it is."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _labelled(item, argument_slot(key, item) or slot)
    elif isinstance(value, list):
        for item in value:
            yield from _labelled(item, slot)
    elif slot and isinstance(value, str | int | float):
        yield slot, str(value)
