"""`memory.preferences`: how one person likes things done, in one context."""

import builtins
from collections.abc import Sequence

from extractor.errors import InputError, NotFoundError
from extractor.learning.preference_reader import ALWAYS
from extractor.learning.preference_store import PreferenceStore
from extractor.learning.words import Relevance, recent_requests, words
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import DEFAULT_SCOPE, Message, utc_now
from extractor.records.base import digest, storable, validated
from extractor.records.knowledge import Preference
from extractor.storage.catalog import Catalog
from extractor.storage.learning_tables import preferences

RECALLED = 4


class Preferences:
    def __init__(self, catalog: Catalog, store: PreferenceStore, redaction: Redaction) -> None:
        self._catalog, self._store, self._redaction = catalog, store, redaction

    def list(
        self, user: str, *, scope: str = DEFAULT_SCOPE, include_past: bool = False
    ) -> builtins.list[Preference]:
        """Oldest first."""
        with self._catalog.database.read() as connection:
            found = self._store.of_user(connection, scope, _as_id(user))
        return [preference for preference in found if include_past or preference.state == "current"]

    def add(
        self, user: str, *, subject: str, context: str, value: str, scope: str = DEFAULT_SCOPE
    ) -> Preference:
        """It supersedes one with the same subject and context. `context="always"` holds everywhere."""
        if not (subject.strip() and context.strip() and value.strip()):
            raise InputError("A preference needs a subject, a context and a value.")
        now = utc_now()
        texts = Redactor(self._redaction).value(
            storable({"subject": subject, "context": context, "value": value})
        )
        identity = f"p-{digest(storable([scope, _as_id(user)]), texts, now)[:14]}"
        preference = validated(
            Preference, id=identity, scope=scope, user=_as_id(user), stated_at=now, recorded_at=now, **texts
        )
        self._catalog.store.check_owner()
        with self._catalog.database.write() as connection:
            preference = self._store.add(connection, preference)
        self._catalog.outbox.publish()
        return preference

    def delete(self, preference_id: str) -> None:
        self._catalog.store.check_owner()
        with self._catalog.database.write() as connection:
            if not (found := self._store.find(connection, preferences.c.id == preference_id)):
                raise NotFoundError(f"There is no preference {preference_id} in {self._catalog.database}.")
            self._store.remove(connection, found)
        self._catalog.outbox.publish()


def _as_id(user: str) -> str:
    """An integer or a UUID will do, but a missing user must not become the user "None"."""
    if user is None:
        raise InputError("Preferences need a user.")
    return str(user)


def relevant_preferences(
    current: Sequence[Preference], messages: Sequence[Message], relevance: Relevance
) -> list[Preference]:
    """Those that hold everywhere, and those whose context the user's request names or resembles."""
    requests = recent_requests(messages)
    said, scores = words(" ".join(requests)), relevance.scores([p.context for p in current], requests)
    fitting = []
    for preference, score in zip(current, scores, strict=True):
        named = words(preference.context)
        if preference.context.lower() == ALWAYS or score >= 0 or len(named & said) > len(named) / 2:
            fitting.append(preference)
    return fitting[::-1][:RECALLED]
