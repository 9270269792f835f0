"""Decide for each word of a text whether it may be shown to another user, and else which slot it gets."""

import functools
import re
from collections.abc import Iterator

from extractor.privacy.scripts import IS_UNSPACED, LETTERS, UNSPACED, lower
from extractor.privacy.spans import Span
from extractor.privacy.vocabulary import GRAMMAR, is_also_a_name, is_everyday, keeps_its_capitals, word_list
from extractor.sharing import unspaced, values
from extractor.sharing.crowd import Crowd, term
from extractor.sharing.owner import Owner, name_parts
from extractor.sharing.remarks import RELATIVES, is_private

TOKEN = re.compile(rf"[{LETTERS}_]+(?:-?\d)?|[$€£¥₹#]? ?\d|[{UNSPACED}]+|[^\W\d]")

_PLACE_WORDS = frozenset(
    """street st road rd avenue ave lane boulevard blvd drive way square park hotel inn resort apartments
    heights center centre hall airport station city town village county beach lake river hill tower building
    restaurant cafe grill clinic hospital school university college bank mall plaza terrace court bay
    island""".split()
)
_BEFORE_A_PLACE = re.compile(r"\b(?:in|at|from|to|near|on|onto|towards?|via|into|visit(?:ing)?) (?:the )?$")
_SENTENCE_START = re.compile(r"""(?:^|[.!?:;\0*#>|"“(\[/-]|\d\))\W{0,4}$|\n""")
_AFTER_A_SUBJECT = re.compile(
    r"(?:[,.!?]|'s\b|$| (?:[a-z]+ed|is|was|has|had|said|here|and|wants|needs|asks)\b)"
)
_CALENDAR_AND_NUMBERS = {*values.CALENDAR_WORDS, *values.NUMBER_WORDS, "may", "mar", "dec", "sep"}
_MODAL_VERB = re.compile(
    r"(?:(?<=\bi )|(?<=\bwe )|(?<=\byou )|(?<=\bit )|(?<=\bthat )|(?<=\bthey ))(?:will|may)\b"
    r"|(?:will|may) (?:i|we|you|it|be|not|have|need)\b"
)
_SPELLED_OUT = re.compile(r"[a-z](?:[ .,-]{1,2}[a-z]\b){2,}")
_GERMAN = re.compile(r"\b(?:ich|und|nicht|ist|der|das|bitte|wurde|habe|ihre?|meine?)\b")
_OPENS_A_SENTENCE = frozenset("ah an do good he so fair".split())
_TIER = re.compile(r" (?:member|customer|plan|card|account|ticket|fare|subscri)")
_SHOUTING = re.compile(r"[A-Z][ ,][A-Z]{2}")
_STRESSED = GRAMMAR | {"all", "any", "yes", "now", "new", "one", "add", "run", "use"}
_CLOCK_ZONES = frozenset("est edt cst cdt pst pdt mst gmt cet bst".split())


class Words:
    """One text of an episode. `text` is folded, with NUL where something has been taken out already."""

    def __init__(self, text: str, owner: Owner, crowd: Crowd, *, is_users: bool, is_a_rule: bool) -> None:
        self._text = text
        self._lowered = lower(text)
        self._owner = owner
        self._crowd = crowd
        self._is_users = is_users
        self._is_a_rule = is_a_rule

    def personal_spans(self) -> Iterator[Span]:
        done = 0
        for token in TOKEN.finditer(self._text):
            word = token[0]
            if _needs_no_second_look(word) and word not in self._owner.words:
                continue
            start = token.end() - len(word.lstrip())
            if start < done:
                continue
            if IS_UNSPACED.match(word):
                found = unspaced.personal_spans(word, self._owner.words, self._crowd)
                yield from (Span(start + first, start + last, slot) for first, last, slot in found)
                continue
            span = self._value(start, token.end()) or self._word(start, token.end())
            done = span.end
            if span.kind:
                yield span

    def _value(self, start: int, end: int) -> Span | None:
        """A span without a kind is one that stays."""
        word = self._lowered[start:end]
        value = (
            Span(start, end, "number")
            if word in values.NUMBER_WORDS
            else values.value_at(self._lowered, start)
        )
        if value is None:
            return None
        whole = self._text[value.start : value.end]
        # Such as utf8, python3 and address2.
        is_a_term = (
            whole[-1].isdigit() and whole[:-1].isalpha() and whole.islower() and self._is_plain(whole[:-1])
        )
        stays = is_a_term or (
            not (self._is_users and value.kind != "id")
            and values.is_a_rules_term(self._lowered, value, self._owner.numbers, in_a_rule=self._is_a_rule)
        )
        return value._replace(kind="") if stays else value

    def _word(self, start: int, end: int) -> Span:
        written = self._text[start:end]
        word = self._lowered[start:end]
        if word in self._owner.words:
            return Span(
                start, end, "" if _MODAL_VERB.match(self._lowered, start) else self._owner.words[word]
            )
        if word in values.CALENDAR_WORDS or (
            written == "May" and not _MODAL_VERB.match(self._lowered, start)
        ):
            return Span(start, end, "date")
        if word in _CLOCK_ZONES and written.isupper():
            return Span(start, end, "time")
        if len(word) == 1:
            spelled = (
                _SPELLED_OUT.match(self._lowered, start) if self._text[start - 1 : start] != "'" else None
            )
            is_a_letter = word.isascii() or is_everyday(word)
            return (
                Span(start, spelled.end(), "detail")
                if spelled
                else Span(start, end, "" if is_a_letter else "detail")
            )
        if keeps_its_capitals(written):
            return Span(start, end, "")
        if word.removesuffix("s") in RELATIVES:
            is_a_question = not self._is_users and self._lowered.startswith("'s maiden", end)
            return Span(start, end, "" if is_a_question else "relative")
        if written == word and "_" not in word:
            return Span(start, end, self._lower_case_slot(start, end))
        parts = name_parts(written)
        if len(parts) != 1 or "_" in word:
            return Span(start, end, "" if self.is_shareable_name(written) else "id")
        return self._capitalised(start, end)

    def is_shareable_name(self, name: str) -> bool:
        """Whether an identifier such as `get_user` or `KeyError` is made of words that may be shown."""
        parts = [lower(part) for part in name_parts(name)]
        if any(part in self._owner.words for part in parts):
            return False
        if len(parts) > 1 and parts[0] in word_list("first_names") and all(map(is_also_a_name, parts)):
            return False
        # One letter or digit may be a version or an axis. More of them are a code.
        if sum(len(part) == 1 for part in parts) > 2 or sum(part.isdigit() for part in parts) > 1:
            return False
        return all(len(part) == 1 or self.is_known(part) for part in parts)

    def is_known(self, word: str) -> bool:
        if is_private(word):
            return term(word) in self._crowd.of_the_trade
        return is_everyday(word) or term(word) in self._crowd.common

    def _is_plain(self, word: str) -> bool:
        return self.is_known(word) and not is_also_a_name(word) and word not in self._owner.words

    def _lower_case_slot(self, start: int, end: int) -> str:
        word = self._lowered[start:end]
        is_an_option = len(word) <= 3 and self._lowered.endswith(" -", 0, start)
        return "" if is_an_option or self.is_known(word) else "detail"

    def _capitalised(self, start: int, end: int) -> Span:
        word = self._lowered[start:end]
        before = self._lowered[max(0, start - 20) : start]
        if self._text[start:end].isupper():
            # Three capitals alone, such as SEA, are more often an airport or initials than a shout.
            is_shouted = (
                len(word) > 3 or word in _STRESSED or _SHOUTING.search(self._text, max(0, start - 4), end + 4)
            )
            if is_shouted and (self._is_plain(word) or word in _OPENS_A_SENTENCE):
                return Span(start, end, "")
            return Span(
                start,
                end,
                "place"
                if _BEFORE_A_PLACE.search(before)
                else "name"
                if _SHOUTING.search(self._text, max(0, start - 4), end + 4) and len(word) > 3
                else "id",
            )
        if (
            _SENTENCE_START.search(before)
            and not before.endswith(("mr. ", "ms. ", "mrs. ", "dr. "))
            and self._can_open_a_sentence(word, end)
        ):
            return Span(start, end, "")
        if len(set(_GERMAN.findall(self._lowered))) > 1:
            # Every noun has a capital there, so a capital says nothing.
            return Span(start, end, "" if self._is_plain(word) else "detail")
        end = self._end_of_the_run(end)
        words = self._lowered[start:end].split()
        has_a_place_word = not _PLACE_WORDS.isdisjoint(words) and words[0] not in word_list("first_names")
        is_a_place = has_a_place_word or bool(_BEFORE_A_PLACE.search(before))
        is_a_kind = (
            before.endswith((" a ", " an "))
            and all(map(self.is_known, words))
            and _TIER.match(self._lowered, end)
        )
        if is_a_kind or self._is_a_term(words, end, is_a_place):
            return Span(start, end, "")
        return Span(start, end, "place" if is_a_place and not self._text.startswith("'s", end) else "name")

    def _can_open_a_sentence(self, word: str, end: int) -> bool:
        run_end = self._end_of_the_run(end)
        following = self._lowered[end:run_end].split()
        if following and word in ("la", "las", "los", "el", "le", "de", "van"):
            return False
        if word in _OPENS_A_SENTENCE or word in GRAMMAR:
            return True
        if not self.is_known(word):
            return False
        if is_also_a_name(word):
            if self._lowered.startswith(":", run_end) and word not in word_list("first_names"):
                return True
            return not (
                following or word in self._owner.capitalised or _AFTER_A_SUBJECT.match(self._lowered, end)
            )
        return not (following and (word in self._owner.capitalised or following[0] in _PLACE_WORDS))

    def _end_of_the_run(self, end: int) -> int:
        """Where the capitalised words that follow a word end. A date or a known name is no part of them."""
        while self._text.startswith(" ", end) and (token := TOKEN.match(self._text, end + 1)):
            word = lower(token[0])
            is_apart = word in values.CALENDAR_WORDS or word == "may" or word in self._owner.words
            if not token[0].istitle() or len(word) < 2 or is_apart or values.value_at(self._lowered, end + 1):
                break
            end = token.end()
        return end

    def _is_a_term(self, words: list[str], end: int, is_a_place: bool) -> bool:
        """Whether capitalised words are a heading or a term such as "Basic Economy", and nobody's name."""
        if not all(map(self.is_known, words)) or not word_list("first_names").isdisjoint(words):
            return False
        is_a_heading = self._text.startswith((":", "**:"), end)
        if is_a_heading and not all(map(is_also_a_name, words)):
            return True
        if not _PLACE_WORDS.isdisjoint(words):
            return False
        if re.search(rf"(?<![A-Za-z]){'[ -]'.join(map(re.escape, words))}\b", self._owner.all_text):
            return True
        is_owners = not self._owner.capitalised.isdisjoint(words)
        return not (is_a_place or is_owners or any(map(is_also_a_name, words)))


@functools.lru_cache(maxsize=20_000)
def _needs_no_second_look(written: str) -> bool:
    """Most words are everyday ones in lower case, whose surroundings do not matter."""
    is_special = (
        written in _CALENDAR_AND_NUMBERS or written.removesuffix("s") in RELATIVES or is_private(written)
    )
    return written == "I" or (
        written.islower() and len(written) > 1 and is_everyday(written) and not is_special
    )
