"""The terms of an episode that are counted, and those whose counts are needed to show it."""

import functools
import re
from collections.abc import Iterable, Iterator

from extractor.privacy.scripts import IS_UNSPACED, LETTER, UNSPACED, fold, lower
from extractor.privacy.vocabulary import is_everyday
from extractor.records import StoredEpisode
from extractor.records.episode import QUOTING_WRITERS
from extractor.sharing import unspaced
from extractor.sharing.crowd import EVERYONE, term
from extractor.sharing.owner import EpisodeOwner, name_parts
from extractor.sharing.phrases import is_german
from extractor.sharing.remarks import is_private
from extractor.text.strings import strings_in, unquoted

# A word beside a digit or an @ is part of an id or an address.
_RUN = re.compile(rf"[{UNSPACED}]+|(?:{LETTER}|[\d_@])+")
_LONGEST_WORD = 30
_MOST_TERMS = 1000


def counted_terms(episode: StoredEpisode) -> set[str]:
    """What the agent or the writer said in lower case. What a user only typed is never counted."""
    if episode.user is None:
        return set()
    texts = [f"{step.text} {step.error or ''}" for step in episode.steps]
    if episode.model not in QUOTING_WRITERS:
        texts += [*strings_in(episode.content), episode.takeaway or "", episode.avoid or ""]
    text = fold(" ".join(texts))
    counts_capitals = is_german(text)
    runs = [run for run in dict.fromkeys(_RUN.findall(text)) if counts_capitals or not run.istitle()]
    runs += [
        lower(part)
        for step in episode.steps
        for name in _names(step.tool, step.arguments)
        for part in name_parts(name)
    ]
    found = _terms(run for run in runs if not (run.isupper() or re.search(r"[\d@]", run)))
    if found:
        owners = EpisodeOwner(episode).words
        found -= {piece for word in owners for piece in (term(word), *_terms([word]))}
    return {EVERYONE, *found}


def asked_terms(texts: Iterable[str]) -> frozenset[str]:
    """Every term in the texts that the lists do not settle."""
    return frozenset(_terms(dict.fromkeys(_RUN.findall(fold(" ".join(texts))))))


def shown_texts(episode: StoredEpisode) -> Iterator[str]:
    yield unquoted(episode.content)
    yield from filter(None, (episode.takeaway, episode.avoid))
    for step in episode.steps:
        yield from filter(None, (step.text, step.tool, unquoted(step.arguments), step.result, step.error))


def _terms(runs: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for run in runs:
        found.update(_terms_of_a_short_run(run) if len(run) <= _LONGEST_WORD else _terms_of(run))
        if len(found) >= _MOST_TERMS:
            break
    return found


def _terms_of(run: str) -> tuple[str, ...]:
    if IS_UNSPACED.match(run):
        return tuple(unspaced.terms(run))
    words = [run] if run.islower() and run.isalpha() else map(lower, name_parts(run))
    return tuple(term(word) for word in words if _needs_a_count(word))


_terms_of_a_short_run = functools.lru_cache(maxsize=20_000)(_terms_of)


def _needs_a_count(word: str) -> bool:
    return (
        1 < len(word) <= _LONGEST_WORD and not word.isdigit() and (not is_everyday(word) or is_private(word))
    )


def _names(tool: str | None, arguments: object) -> Iterator[str]:
    if tool:
        yield tool
    if isinstance(arguments, dict):
        for key, value in arguments.items():
            yield from _names(key, value)
    elif isinstance(arguments, list):
        for value in arguments:
            yield from _names(None, value)
