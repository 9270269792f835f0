"""Choose the lessons and preferences that bear on a conversation."""

from collections.abc import Sequence

from extractor.keywords import keywords
from extractor.records import Message, StoredEpisode
from extractor.records.knowledge import ALWAYS, Lesson, Preference
from extractor.search.relevance import Relevance, best_first, recent_requests

LESSONS_RECALLED = 2
PREFERENCES_RECALLED = 4


def relevant_lessons(
    current: Sequence[Lesson],
    messages: Sequence[Message],
    hits: Sequence[StoredEpisode],
    relevance: Relevance,
) -> list[Lesson]:
    """Those that cite a recalled episode, or whose situation is like the user's request."""
    recalled = {hit.id for hit in hits}
    scores = relevance.scores([lesson.applies_when for lesson in current], recent_requests(messages))
    cites = [bool(recalled.intersection([*lesson.supporting, *lesson.contradicting])) for lesson in current]
    merits = [score + 2 * cited for score, cited in zip(scores, cites, strict=True)]
    return best_first(current, merits)[:LESSONS_RECALLED]


def relevant_preferences(
    current: Sequence[Preference], messages: Sequence[Message], relevance: Relevance
) -> list[Preference]:
    """Those that hold everywhere, and those whose context the user's request names or resembles."""
    requests = recent_requests(messages)
    said = keywords(" ".join(requests))
    scores = relevance.scores([p.context for p in current], requests)
    fitting = []
    for preference, score in zip(current, scores, strict=True):
        named = keywords(preference.context)
        if preference.context.lower() == ALWAYS or score >= 0 or len(named & said) > len(named) / 2:
            fitting.append(preference)
    return fitting[::-1][:PREFERENCES_RECALLED]
