"""The recall index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, delete, select

from extractor.errors import SetupError
from extractor.records import Filters, Message, StoredEpisode
from extractor.search import onnx
from extractor.storage import tables
from extractor.storage.database import Database
from extractor.storage.index_tables import entries as table

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings


@dataclass(frozen=True)
class Match:
    episode_id: str
    score: float
    why: str


class RecallIndex:
    similar_above = 0.6

    def __init__(self, database: Database, embeddings: "Embeddings | str | None") -> None:
        self._database = database
        self._embeddings = embeddings

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        given = self._embeddings
        name = given if isinstance(given, str) else f"object:{type(given).__name__}" if given else None
        settled = self._database.settle("embeddings", name or onnx.DEFAULT_MODEL)
        if name not in (None, settled) or (name is None and settled.startswith("object:")):
            raise SetupError(f"The db was indexed with {settled}. Use --app, or run `episodes reindex`.")
        if given is None or isinstance(given, str):
            found = np.array(list(onnx.load(settled).embed(list(texts), batch_size=1)), np.float32)
        else:
            found = np.array(given.embed_documents(list(texts)), np.float32)
        return found / np.linalg.norm(found, axis=-1, keepdims=True).clip(1e-9)  # type: ignore[no-any-return]

    def prepare(self, episodes: Sequence[StoredEpisode]) -> Sequence[Any]:
        vectors = self.embed([episode.situation[:600] for episode in episodes])
        return [
            {"episode_id": episode.id, "vector": vector.tobytes(), "record": episode.model_dump_json()}
            for episode, vector in zip(episodes, vectors, strict=True)
        ]

    def write(self, connection: Connection, entries: Sequence[Any]) -> None:
        if entries:
            self.remove(connection, [entry["episode_id"] for entry in entries])
            connection.execute(table.insert(), list(entries))

    def update(self, connection: Connection, episodes: Sequence[StoredEpisode]) -> None:
        for episode in episodes:
            row = table.update().where(table.c.episode_id == episode.id)
            connection.execute(row.values(record=episode.model_dump_json()))

    def remove(self, connection: Connection, episode_ids: Sequence[str]) -> None:
        connection.execute(delete(table).where(table.c.episode_id.in_(episode_ids)))

    def vectors(self, episode_ids: Sequence[str]) -> dict[str, NDArray[np.float32]]:
        with self._database.read() as connection:
            rows = connection.execute(select(table).where(table.c.episode_id.in_(episode_ids)))
            return {row.episode_id: np.frombuffer(row.vector, np.float32) for row in rows}

    def search(self, messages: Sequence[Message], filters: Filters, limit: int) -> list[Match]:
        with self._database.read() as connection:
            rows = connection.execute(select(table)).all()
        said = " ".join(message.content for message in messages if message.role == "user")
        if not rows or not said.strip():
            return []
        scores = (
            np.array([np.frombuffer(row.vector, np.float32) for row in rows]) @ self.embed([said[-600:]])[0]
        )
        matches: list[Match] = []
        for at in np.argsort(-scores):
            if scores[at] < 0.3 or len(matches) == limit:
                break
            if filters.admit(StoredEpisode.model_validate_json(rows[at].record)):
                score = min(float(scores[at]), 1.0)
                matches.append(Match(rows[at].episode_id, score, f"Similarity {score:.2f}."))
        return matches

    def reindex(
        self, embeddings: "Embeddings | str", on_progress: Callable[[int, int], None] | None = None
    ) -> int:
        with self._database.write() as connection:
            connection.execute(delete(tables.settings).where(tables.settings.c.name == "embeddings"))
            records = connection.scalars(select(tables.episodes.c.record)).all()
        self._embeddings = embeddings
        entries = self.prepare([StoredEpisode.model_validate_json(record) for record in records])
        with self._database.write() as connection:
            self.write(connection, entries)
        if on_progress:
            on_progress(len(entries), len(entries))
        return len(entries)


def open_index(database: Database, embeddings: "Embeddings | str | None") -> RecallIndex:
    return RecallIndex(database, embeddings)
