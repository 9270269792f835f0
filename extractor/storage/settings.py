"""What a db remembers about itself: its store, schema, embedding model and so on."""

from typing import Any

from sqlalchemy import bindparam, select

from extractor.storage.rows import Rows
from extractor.storage.tables import settings

_GET = select(settings.c.value).where(settings.c.name == bindparam("name"))


class SettingRows(Rows):
    """JSON values by name."""

    def get(self, name: str) -> Any:
        return self._connection.scalar(_GET, {"name": name})

    def put(self, name: str, value: object) -> None:
        row = self._database.insert(settings).values(name=name, value=value)
        self._connection.execute(row.on_conflict_do_update(index_elements=["name"], set_={"value": value}))

    def settle(self, name: str, value: object) -> Any:
        """Keep `value` unless the db has one already, and return the one that holds."""
        row = self._database.insert(settings).values(name=name, value=value)
        self._connection.execute(row.on_conflict_do_nothing())
        return self.get(name)
