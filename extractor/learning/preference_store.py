"""Preferences in the catalog. Of those with one subject and context, the latest holds."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, delete, select

from extractor.learning.words import words
from extractor.records.base import Link
from extractor.records.conversation import conversation_key
from extractor.records.knowledge import Preference
from extractor.storage import tombstones
from extractor.storage.catalog import Catalog
from extractor.storage.learning_tables import preferences

PREFERENCES = "preferences"


class PreferenceStore:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def of_user(self, connection: Connection, scope: str, user: str) -> list[Preference]:
        return self.find(connection, preferences.c.scope == scope, preferences.c.user == user)

    def find(self, connection: Connection, *where: ColumnElement[bool]) -> list[Preference]:
        records = connection.scalars(select(preferences.c.record).where(*where))
        found = map(Preference.model_validate_json, records)
        return sorted(
            found, key=lambda preference: (preference.stated_at, preference.message or 0, preference.id)
        )

    def add(self, connection: Connection, new: Preference) -> Preference:
        """By when it was said, so that importing an old log does not undo a later correction."""
        self._catalog.database.serialise(
            connection, conversation_key(new.scope, f"preferences of {new.user}")
        )
        for other in self.of_user(connection, new.scope, new.user):
            if other.id != new.id and other.state == "current" and _topic(other) == _topic(new):
                is_later = (new.stated_at, new.message or 0) >= (other.stated_at, other.message or 0)
                later, earlier = (new, other) if is_later else (other, new)
                link = Link(source=later.id, kind="supersedes", target=earlier.id)
                later = later.model_copy(update={"links": [*{*later.links, link}]})
                earlier = earlier.model_copy(update={"links": [*earlier.links, link], "state": "superseded"})
                new, other = (later, earlier) if is_later else (earlier, later)
                self._put(connection, other)
        self._put(connection, new)
        return new

    def replace(self, connection: Connection, key: str, stated: Sequence[Preference]) -> None:
        """What a conversation gives when it is extracted again takes the place of what it gave before."""
        before = {p.id: p for p in self.find(connection, preferences.c.conversation_key == key)}
        self.remove(connection, [p for p in before.values() if p.id not in {new.id for new in stated}])
        for preference in stated:
            links = before[preference.id].links if preference.id in before else []
            self.add(
                connection,
                preference.model_copy(update={"links": [k for k in links if k.source == preference.id]}),
            )

    def remove(self, connection: Connection, gone: Sequence[Preference]) -> None:
        for preference in gone:
            connection.execute(delete(preferences).where(preferences.c.id == preference.id))
            self._catalog.outbox.add(connection, PREFERENCES, {(preference.scope, preference.id): None})

    def episodes_changed(self, connection: Connection, episode_ids: Sequence[str]) -> None:
        """A preference comes from a message, not from an episode."""

    def conversations_removed(self, connection: Connection, keys: Sequence[str]) -> None:
        self.remove(connection, self.find(connection, preferences.c.conversation_key.in_(keys)))

    def transcripts_pruned(self, connection: Connection, keys: Select[Any]) -> int:
        return 0

    def owner_forgotten(self, connection: Connection, scope: str | None, user: str | None) -> None:
        given = ((preferences.c.scope, scope), (preferences.c.user, user))
        self.remove(connection, self.find(connection, *(column == value for column, value in given if value)))

    def export(self, scope: str | None) -> Iterator[dict[str, Any]]:
        query = select(preferences.c.record).where(*([preferences.c.scope == scope] if scope else []))
        with self._catalog.database.read() as connection:
            for record in connection.execution_options(yield_per=1000).scalars(
                query.order_by(preferences.c.id)
            ):
                yield {
                    "type": "preference",
                    "preference": Preference.model_validate_json(record).model_dump(mode="json"),
                }

    def restore(self, line: dict[str, Any]) -> bool | None:
        if line["type"] != "preference":
            return None
        saved = Preference.model_validate(line.get("preference"))
        with self._catalog.database.write() as connection:
            is_forgotten = tombstones.forbids(
                connection, _key(saved) or "", saved.scope, saved.user, saved.recorded_at
            )
            if is_forgotten or self.find(connection, preferences.c.id == saved.id):
                return False
            (self.add if saved.state == "current" else self._put)(connection, saved)
        return True

    def _put(self, connection: Connection, preference: Preference) -> None:
        row = {
            "id": preference.id,
            "scope": preference.scope,
            "user": preference.user,
            "conversation_key": _key(preference),
        }
        connection.execute(delete(preferences).where(preferences.c.id == preference.id))
        connection.execute(preferences.insert(), row | {"record": preference.model_dump_json()})
        fields = preference.model_dump(mode="json")
        content = {name: fields.pop(name) for name in ("subject", "context", "value")}
        value = (
            {"kind": "Preference", "content": content, **fields} if preference.state == "current" else None
        )
        self._catalog.outbox.add(connection, PREFERENCES, {(preference.scope, preference.id): value})


def _key(preference: Preference) -> str | None:
    return (
        conversation_key(preference.scope, preference.conversation_id) if preference.conversation_id else None
    )


def _topic(preference: Preference) -> list[set[str]]:
    return [words(text) or {text.lower().strip()} for text in (preference.subject, preference.context)]
