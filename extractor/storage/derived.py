"""How records that come from episodes or conversations follow their sources."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from sqlalchemy import Connection, Select


class Derived(Protocol):
    """The first four run inside the transaction that changes the source."""

    def episodes_changed(self, connection: Connection, episode_ids: Sequence[str]) -> None:
        """These were rewritten or removed."""

    def conversations_removed(self, connection: Connection, keys: Sequence[str]) -> None: ...

    def transcripts_pruned(self, connection: Connection, keys: Select[Any]) -> int:
        """Drop what stands in for these conversations' transcripts; returns how many had any."""

    def owner_forgotten(self, connection: Connection, scope: str | None, user: str | None) -> None:
        """None stands for every scope, or every user."""

    def export(self, scope: str | None) -> Iterator[dict[str, Any]]:
        """Lines for an export, each with a `type`."""

    def restore(self, line: dict[str, Any]) -> bool | None:
        """Import a line: whether it was added, or None if its `type` is not one of ours."""
