"""Preferences in the catalog."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, delete, select

from extractor.records.conversation import conversation_key
from extractor.records.knowledge import Preference
from extractor.storage.learning_tables import preferences
from extractor.storage.outbox import PublishedRows
from extractor.storage.rows import PAGE

PREFERENCES = "preferences"


class PreferenceRows(PublishedRows):
    """The preferences, listed in the order in which they were stated. Each change writes to the outbox."""

    def put(self, preference: Preference) -> None:
        row = {
            "id": preference.id,
            "scope": preference.scope,
            "user": preference.user,
            "conversation_key": source_key(preference),
            "record": preference.model_dump_json(),
        }
        self._connection.execute(delete(preferences).where(preferences.c.id == preference.id))
        self._connection.execute(preferences.insert(), row)
        self._publish(preference)

    def remove(self, gone: Sequence[Preference]) -> int:
        for preference in gone:
            self._connection.execute(delete(preferences).where(preferences.c.id == preference.id))
            self._outbox.add(PREFERENCES, {(preference.scope, preference.id): None})
        return len(gone)

    def republish(self, scope: str, ids: Sequence[str]) -> None:
        self._outbox.add(PREFERENCES, {(scope, preference_id): None for preference_id in ids})
        for preference in self._find(preferences.c.id.in_(ids)):
            self._publish(preference)

    def lock_user(self, scope: str, user: str) -> None:
        self._database.serialise(self._connection, conversation_key(scope, f"preferences of {user}"))

    def find(self, preference_id: str) -> Preference | None:
        return next(iter(self._find(preferences.c.id == preference_id)), None)

    def of_owner(self, scope: str | None, user: str | None) -> list[Preference]:
        """None stands for every scope, or every user."""
        given = ((preferences.c.scope, scope), (preferences.c.user, user))
        return self._find(*(column == value for column, value in given if value is not None))

    def of_conversations(self, keys: Sequence[str]) -> list[Preference]:
        return self._find(preferences.c.conversation_key.in_(keys))

    def page(self, scope: str | None, after: Preference | None) -> list[Preference]:
        query = select(preferences.c.record).where(preferences.c.id > (after.id if after else ""))
        if scope:
            query = query.where(preferences.c.scope == scope)
        records = self._connection.scalars(query.order_by(preferences.c.id).limit(PAGE))
        return [Preference.model_validate_json(record) for record in records]

    def _find(self, *where: ColumnElement[bool]) -> list[Preference]:
        records = self._connection.scalars(select(preferences.c.record).where(*where))
        found = map(Preference.model_validate_json, records)
        return sorted(
            found, key=lambda preference: (preference.stated_at, preference.message or 0, preference.id)
        )

    def _publish(self, preference: Preference) -> None:
        fields = preference.model_dump(mode="json")
        content = {name: fields.pop(name) for name in ("subject", "context", "value")}
        value = (
            {"kind": "Preference", "content": content, **fields} if preference.state == "current" else None
        )
        self._outbox.add(PREFERENCES, {(preference.scope, preference.id): value})


def source_key(preference: Preference) -> str | None:
    """The conversation in which it was stated, unless it was added by hand."""
    if preference.conversation_id is None:
        return None
    return conversation_key(preference.scope, preference.conversation_id)
