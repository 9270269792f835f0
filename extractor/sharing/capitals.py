"""Capitalised words are names and places, unless they open a sentence or are a term of the trade."""

import re

from extractor.privacy.scripts import lower
from extractor.privacy.spans import Span
from extractor.privacy.vocabulary import GRAMMAR, is_also_a_name, word_list
from extractor.sharing import values
from extractor.sharing.passage import STAYS, TOKEN, Passage

_PLACE_WORDS = frozenset(
    """street st road rd avenue ave lane boulevard blvd drive square park hotel inn resort apartments
    heights center centre hall airport station city town village county beach lake river hill tower building
    restaurant cafe grill clinic hospital school university college bank mall plaza terrace court bay
    island""".split()
)
_KINDS_OF_PLACE = frozenset("hotel inn resort venue restaurant cafe apartments airport station".split())
_ARTICLES_OF_PLACES = frozenset("la las los el le de van".split())
_NAMES_THAT_MOSTLY_OPEN_SENTENCES = frozenset("ah an do good he so fair".split())
# A stored reply has lost its line breaks, so these may open a sentence with no full stop before them.
_NEVER_NAMES = frozenset(
    """please once would could should let if when thank here there since however unfortunately what which how
    this these your you we it thanks bye goodbye""".split()
)
_OFTEN_STRESSED = GRAMMAR | frozenset("all any yes now new one add run use".split())

_BEFORE_A_PLACE = re.compile(r"\b(?:in|at|from|to|near|on|onto|towards?|via|into|visit(?:ing)?) (?:the )?$")
_BEFORE_A_SENTENCE = re.compile(r"""(?:^|[.!?:;*#>|"“(\[/]| -|\d\))\W{0,4}$|\n\W*$""")
_TITLES = ("mr. ", "ms. ", "mrs. ", "dr. ")
_AFTER_A_SUBJECT = re.compile(r"[,.!?]|'s\b|$| (?:[a-z]+ed|is|was|has|had|said|here|and|wants|needs|asks)\b")
_AFTER_A_TIER = re.compile(r" (?:member|customer|plan|card|account|ticket|fare|subscri)")
_SHOUTING = re.compile(r"[A-Z][ ,][A-Z]{2}")


def all_capitals(passage: Passage, start: int, end: int) -> Span:
    word = passage.lowered[start:end]
    is_shouted = bool(_SHOUTING.search(passage.rest, max(0, start - 4), end + 4))
    # Three capitals alone, such as SEA, are more often an airport or initials than a word.
    is_a_word = is_shouted or len(word) > 3 or word in _OFTEN_STRESSED
    if is_a_word and (passage.is_plain(word) or word in _NAMES_THAT_MOSTLY_OPEN_SENTENCES):
        return Span(start, end, STAYS)
    if _BEFORE_A_PLACE.search(_before(passage, start)):
        return Span(start, end, "place")
    return Span(start, end, "name" if is_shouted and len(word) > 3 else "id")


def capitalised(passage: Passage, start: int, end: int) -> Span:
    """The span may go on over the capitalised words that follow."""
    word = passage.lowered[start:end]
    before = _before(passage, start)
    run_end = _end_of_the_run(passage, end)
    words = passage.lowered[start:run_end].split()
    opens_a_sentence = _BEFORE_A_SENTENCE.search(before) and not before.endswith(_TITLES)
    # In "Type: One Way" the first word belongs to the term. In "Thanks Driver" it does not.
    if before.endswith((": ", ":** ")) and len(words) > 1 and _is_a_term(passage, words, before, run_end):
        return Span(start, run_end, STAYS)
    if word in _NEVER_NAMES or (opens_a_sentence and _can_open_a_sentence(passage, words, run_end)):
        return Span(start, end, STAYS)
    if passage.is_german:
        return Span(start, end, STAYS if passage.is_plain(word) else "detail")
    has_a_place_word = not _PLACE_WORDS.isdisjoint(words) and word not in word_list("first_names")
    is_a_place = has_a_place_word or bool(_BEFORE_A_PLACE.search(before))
    if _is_a_term(passage, words, before, run_end):
        return Span(start, run_end, STAYS)
    if words[-1] in _KINDS_OF_PLACE:
        # "[place] Hotel" tells what sort of case it was, and not where.
        return (
            Span(start, run_end - len(words[-1]) - 1, "place") if len(words) > 1 else Span(start, end, STAYS)
        )
    is_a_possessive = passage.rest.startswith("'s", run_end)
    return Span(start, run_end, "place" if is_a_place and not is_a_possessive else "name")


def _before(passage: Passage, start: int) -> str:
    """From the whole text: a word after a slot does not open a sentence."""
    return lower(passage.whole[max(0, start - 20) : start])


def _end_of_the_run(passage: Passage, end: int) -> int:
    """Where the capitalised words that follow a word end. A date or a known name is no part of them."""
    while passage.rest.startswith(" ", end) and (token := TOKEN.match(passage.rest, end + 1)):
        word = lower(token[0])
        is_a_value = (
            word in values.CALENDAR_WORDS or word == "may" or values.value_at(passage.lowered, end + 1)
        )
        if (
            not token[0].istitle()
            or len(word) < 2
            or is_a_value
            or word in _NEVER_NAMES
            or word in passage.owner.words
        ):
            break
        end = token.end()
    return end


def _can_open_a_sentence(passage: Passage, words: list[str], run_end: int) -> bool:
    """Whether the first of these capitalised words has its capital only because it comes first."""
    word, *following = words
    is_the_owners = word in passage.owner.capitalised
    if following and word in _ARTICLES_OF_PLACES:
        return False
    if word in _NAMES_THAT_MOSTLY_OPEN_SENTENCES or word in GRAMMAR:
        return True
    if not passage.is_known(word):
        return False
    if not is_also_a_name(word):
        return not (following and (is_the_owners or following[0] in _PLACE_WORDS))
    if passage.rest.startswith(":", run_end) and word not in word_list("first_names"):
        return True
    return not (following or is_the_owners or _AFTER_A_SUBJECT.match(passage.lowered, run_end))


def _is_a_term(passage: Passage, words: list[str], before: str, end: int) -> bool:
    if not all(map(passage.is_known, words)) or not word_list("first_names").isdisjoint(words):
        return False
    is_a_heading = passage.rest.startswith((":", "**:"), end)
    is_a_tier = before.endswith((" a ", " an ")) and _AFTER_A_TIER.match(passage.lowered, end)
    if is_a_heading or is_a_tier:
        return True
    if not _PLACE_WORDS.isdisjoint(words) or all(map(is_also_a_name, words)):
        return False
    if passage.owner.has_in_lower_case(words):
        return True
    # Almost any single word is somebody's surname.
    could_be_a_name = len(words) == 1 or any(map(is_also_a_name, words))
    return (
        not could_be_a_name
        and passage.owner.capitalised.isdisjoint(words)
        and not _BEFORE_A_PLACE.search(before)
    )
