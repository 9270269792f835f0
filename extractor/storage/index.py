"""What the catalog needs from a recall index, so that both change in one transaction."""

from collections.abc import Sequence
from typing import Any, Protocol

from sqlalchemy import Connection

from extractor.records import StoredEpisode


class EpisodeIndex(Protocol):
    def prepare(self, episodes: Sequence[StoredEpisode]) -> Sequence[Any]:
        """Embed: one entry for each episode. Slow, so it runs before the transaction."""

    def write(self, connection: Connection, entries: Sequence[Any]) -> None:
        """Add prepared entries, replacing those with the same episode id."""

    def update(self, connection: Connection, episodes: Sequence[StoredEpisode]) -> None:
        """Take over what `Filters` can ask about. Loads no model."""

    def remove(self, connection: Connection, episode_ids: Sequence[str]) -> None:
        """Leave no vector or term of these episodes. Loads no model."""
