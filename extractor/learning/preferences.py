"""`memory.preferences`: how one person likes things done, in one context."""

import builtins

from extractor.errors import InputError, NotFoundError
from extractor.pipeline.replacement import add_preference
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import DEFAULT_SCOPE, utc_now
from extractor.records.base import digest, storable, validated
from extractor.records.knowledge import Preference
from extractor.storage.catalog import Catalog
from extractor.validation import checked


@checked
class Preferences:
    """A memory's preferences. Each is recalled only for its own user, and in its own context."""

    def __init__(self, catalog: Catalog, redaction: Redaction) -> None:
        self._catalog = catalog
        self._redaction = redaction

    def list(
        self, user: str, *, scope: str = DEFAULT_SCOPE, include_past: bool = False
    ) -> builtins.list[Preference]:
        """Return a user's preferences, oldest first.

        `include_past` adds the superseded ones. Raises `InputError` if `user` is None.
        """
        with self._catalog.read() as transaction:
            found = transaction.preferences.of_owner(scope, _as_id(user))
        return [preference for preference in found if include_past or preference.is_current]

    def add(
        self, user: str, *, subject: str, context: str, value: str, scope: str = DEFAULT_SCOPE
    ) -> Preference:
        """Add a preference. It supersedes any of the user's with the same subject and context.

        Args:
            subject: What it is about, such as "layout".
            context: Where it holds, such as "the weekly report". "always" is everywhere.
            value: What the user likes, such as "bullet points".

        Returns:
            The preference, redacted.

        Raises:
            InputError: The user or a text is missing.
        """
        texts = {"subject": subject, "context": context, "value": value}
        if not all(isinstance(text, str) and text.strip() for text in texts.values()):
            raise InputError("A preference needs a subject, a context and a value.")
        now = utc_now()
        texts = Redactor(self._redaction).value(storable(texts))
        identity = f"p-{digest(storable([scope, _as_id(user)]), texts, now)[:14]}"
        preference = validated(
            Preference, id=identity, scope=scope, user=_as_id(user), stated_at=now, recorded_at=now, **texts
        )
        with self._catalog.write() as transaction:
            return add_preference(transaction, preference)

    def delete(self, preference_id: str) -> None:
        """Delete a preference. One that it superseded does not return.

        Raises `NotFoundError` if there is no such preference.
        """
        with self._catalog.write() as transaction:
            if not (found := transaction.preferences.find(preference_id)):
                raise NotFoundError(f"There is no preference {preference_id} in {self._catalog}.")
            transaction.preferences.remove([found])


def _as_id(user: str) -> str:
    """An integer or a UUID will do, but a missing user must not become the user "None"."""
    if user is None:
        raise InputError("Preferences need a user.")
    return str(user)
