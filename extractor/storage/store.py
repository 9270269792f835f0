"""The LangGraph store: the db's own, or the user's."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from extractor.errors import ExtractorError, SetupError, StorageError
from extractor.storage.database import Database
from extractor.storage.outbox import Address
from extractor.storage.settings import SettingRows
from extractor.text.strings import first_line

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

OWNER = "store"


def namespace(collection: str, scope: str) -> tuple[str, str]:
    """Labels refuse dots, so all but plain characters become `~` and the hex of each UTF-8 byte."""
    escaped = re.sub(r"[^A-Za-z0-9_@-]", lambda m: "".join(f"~{b:02X}" for b in m[0].encode()), scope)
    return collection, escaped


class LangGraphStore:
    """Where active records are published. A db remembers whose store that is, which we call its owner."""

    def __init__(self, database: Database, users_store: "BaseStore | None" = None) -> None:
        self._database = database
        self._opened = users_store
        self._owner = "own" if users_store is None else "user"
        self._is_owner_checked = False
        self._is_inspected = users_store is None
        self._is_runtimes = False
        self.inspect: Callable[[bool], None] | None = None
        """Called before a user's store is first used, with whether that store forgets at a restart."""

    def hand_over(self, runtimes_store: "BaseStore") -> None:
        """Use the store that a deployment gives its graphs, which is not known until a graph runs."""
        if not self._is_runtimes:
            self._owner = "user"
            self._is_owner_checked = self._is_inspected = False
            self._is_runtimes = True
        self._opened = runtimes_store

    def open(self) -> "BaseStore":
        self.prepare()
        if self._opened is None:
            with self._reporting_failures():
                self._opened = self._database.open_store()
        return self._opened

    def prepare(self) -> None:
        """Check the owner, and refill a user's store that has lost its items."""
        self.check_owner()
        if not self._is_inspected and self.inspect:
            from langgraph.store.memory import InMemoryStore

            self._is_inspected = True
            try:
                self.inspect(self._is_runtimes or isinstance(self._opened, InMemoryStore))
            except StorageError:
                self._is_inspected = False
                raise

    def check_owner(self) -> None:
        """Refuse a db whose episodes live in another store than this process has."""
        if self._is_owner_checked:
            return
        with self._database.read() as connection:
            owner = SettingRows(self._database, connection).get(OWNER)
        if owner is None:
            with self._database.write() as connection:
                self.check_owner_within(SettingRows(self._database, connection))
        else:
            self._refuse_other(owner)
        self._is_owner_checked = True

    def check_owner_within(self, settings: SettingRows) -> None:
        """As `check_owner`, inside a transaction that may yet be rolled back."""
        if not self._is_owner_checked:
            self._refuse_other(settings.settle(OWNER, self._owner))

    def try_out(self) -> str:
        """Write, read and delete one record, without making this the db's store if it has none yet."""
        with self._database.read() as connection:
            self._refuse_other(SettingRows(self._database, connection).get(OWNER) or self._owner)
        place = ("episode_checks",)
        with self._reporting_failures():
            store = self._database.open_store() if self._opened is None else self._opened
            store.put(place, "check", {"content": "A check."}, index=["content"])
            found = store.get(place, "check")
            store.delete(place, "check")
        if found is None:
            raise StorageError("The LangGraph store took a record and did not give it back.")
        return (
            f"{'The db' if self._owner == 'own' else 'Your code'}'s LangGraph store keeps what it is given."
        )

    def values(self, collection: str, scope: str, record_ids: Sequence[str]) -> list[dict[str, Any]]:
        """Those of the records that the store holds, in the order asked."""
        place = namespace(collection, scope)
        if self._opened is None:
            self.check_owner()
            with self._reporting_failures():
                found = self._database.peek_into_store(".".join(place), record_ids)
            if found is not None:
                return [found[record_id] for record_id in record_ids if record_id in found]
        from langgraph.store.base import GetOp

        with self._reporting_failures():
            items: list[Any] = self.open().batch([GetOp(place, record_id) for record_id in record_ids])
        return [item.value for item in items if item is not None]

    def apply(self, changes: Mapping[Address, dict[str, Any] | None]) -> None:
        """Put each record, or delete it where the value is None."""
        from langgraph.store.base import PutOp

        puts = [
            PutOp(namespace(collection, scope), record_id, value, index=["content"])
            for (collection, scope, record_id), value in changes.items()
        ]
        with self._reporting_failures():
            self.open().batch(puts)

    def _refuse_other(self, owner: str) -> None:
        if owner == self._owner:
            return
        if owner == "user":
            raise SetupError(
                f"The db at {self._database} keeps its episodes in a store that your code passes in. "
                "Pass the same store=, or on the command line --app package.module:memory."
            )
        raise SetupError(
            f"The db at {self._database} keeps its episodes in its own store. Leave store= out, "
            "or export it and import into a new db that uses your store."
        )

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except ExtractorError:
            raise
        except Exception as error:  # A user's store may raise anything.
            raise StorageError(
                f"The LangGraph store failed ({type(error).__name__}: {first_line(error)}). "
                "The catalog keeps the changes and publishes them on the next run."
            ) from error
