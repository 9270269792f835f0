"""Fill a store again that has lost its items, as an `InMemoryStore` does at every restart."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator

from extractor.records import Filters, StoredEpisode
from extractor.records.knowledge import Lesson, Preference
from extractor.storage.catalog import Catalog
from extractor.storage.episodes import EPISODES
from extractor.storage.lessons import LESSONS, FiledLesson
from extractor.storage.preferences import PREFERENCES
from extractor.storage.rows import PAGE

SAMPLE = 50

_ACTIVE = Filters(scope=None, states=("active",))

log = logging.getLogger(__name__)


def republish_all(catalog: Catalog) -> int:
    """Returns how many episodes, lessons and preferences the store then holds."""
    episodes: Iterator[StoredEpisode] = catalog.stream(lambda t, after: t.episodes.page(_ACTIVE, after))
    filed: Iterator[FiledLesson] = catalog.stream(lambda t, after: t.lessons.page(None, after))
    preferences: Iterator[Preference] = catalog.stream(lambda t, after: t.preferences.page(None, after))
    return (
        _republish(catalog, EPISODES, episodes)
        + _republish(catalog, LESSONS, (each.lesson for each in filed if each.lesson.is_current))
        + _republish(catalog, PREFERENCES, (each for each in preferences if each.state == "current"))
    )


def mend_emptied_store(catalog: Catalog, is_volatile: bool) -> None:
    """A lasting store that is empty may have been emptied on purpose, so that one only gets a warning."""
    with catalog.read() as transaction:
        sample = transaction.episodes.listing(_ACTIVE, SAMPLE)
        published = transaction.outbox.without_rows([episode.id for episode in sample])
    expected = [episode for episode in sample if episode.id in published]
    if not expected or any(catalog.store.values(EPISODES, e.scope, [e.id]) for e in expected):
        return
    if is_volatile:
        log.info("The store was empty, and has %d records again.", republish_all(catalog))
    else:
        log.warning(
            "The store lacks the episodes of the db at %s, so recall will not find them. "
            "`memory.republish()` or `episodes republish` puts them back.",
            catalog,
        )


def _republish(
    catalog: Catalog, collection: str, records: Iterator[StoredEpisode | Lesson | Preference]
) -> int:
    count = 0
    while page := list(itertools.islice(records, PAGE)):
        by_scope = defaultdict(list)
        for record in page:
            by_scope[record.scope].append(record.id)
        with catalog.write() as transaction:
            for scope, ids in by_scope.items():
                transaction.collection(collection).republish(scope, ids)
        count += len(page)
    return count
