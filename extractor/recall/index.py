"""The recall index: the one entrance to embedding, indexing and ranking."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from extractor.errors import InputError, SetupError
from extractor.recall import query
from extractor.recall.backend import Backend
from extractor.recall.embedder import Embedder, Vectors, unit
from extractor.recall.entries import Entry, embedded_text, plain_columns, prepare, row_filter
from extractor.recall.folder import FolderBackend
from extractor.recall.languages import LanguageWatch
from extractor.recall.matches import Match
from extractor.recall.onnx import DEFAULT_MODEL
from extractor.recall.postgres import PostgresBackend
from extractor.recall.query import Query
from extractor.recall.ranking import Ranker
from extractor.recall.reindex import BATCH, Progress, Reindex
from extractor.recall.searching import Search
from extractor.recall.space import Space, measure
from extractor.recall.trails import trail_of
from extractor.recall.words import excerpt
from extractor.records import Filters, Message, StoredEpisode
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.index_rows import OUTDATED_SETTING, SPACE_SETTING, IndexRows, ReindexRows, TrailRows
from extractor.storage.standing import StandingRows

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

MAX_EMBEDDED_WORDS = 200


class RecallIndex:
    """A db's index of episodes. Threads may share it, and it sees what other processes write."""

    def __init__(self, catalog: Catalog, embeddings: "Embeddings | str | None") -> None:
        """None takes the model that the db remembers. Does no I/O."""
        self._catalog = catalog
        self._is_postgres = catalog.database.is_postgres
        self._chosen = None if embeddings is None else Embedder(embeddings)
        self._remembered: Embedder | None = None
        self._last_space: Space | None = None
        self._languages = LanguageWatch()
        self._backend: Backend = PostgresBackend() if self._is_postgres else FolderBackend()

    @staticmethod
    def needs_embedding(before: StoredEpisode | None, after: StoredEpisode) -> bool:
        return before is None or embedded_text(before) != embedded_text(after)

    def prepare(self, episodes: Sequence[StoredEpisode]) -> list[Entry]:
        """Embed: one entry for each episode. It is slow, so it runs before the transaction."""
        if not episodes:
            return []
        # The model that was last seen will do: `add` notices if the db has moved to another since.
        space = self._last_space
        return self._prepare(episodes, space if space and self._fits(space) else self._settled_space())

    def add(self, transaction: Transaction, entries: Sequence[Entry]) -> None:
        """Write prepared entries. An episode that is in the index already must be removed first."""
        if not entries:
            return
        rows = _guarded(transaction)
        space = self._space(transaction)
        if space and any(entry.space.number != space.number for entry in entries):
            # A reindex finished since `prepare`. That is rare enough to embed inside the transaction.
            entries = self._prepare([entry.episode for entry in entries], space)
        rows.insert([entry.row for entry in entries])
        transaction.rows(TrailRows).add({entry.episode.id: entry.trail.tobytes() for entry in entries})

    def update(self, transaction: Transaction, episodes: Sequence[StoredEpisode]) -> None:
        """Bring these episodes' rows up to date, except for their vectors. Loads no model."""
        if episodes:
            trails = {episode.id: trail_of(episode) for episode in episodes}
            columns = {e.id: plain_columns(e, trails[e.id], self._is_postgres) for e in episodes}
            _guarded(transaction).update(columns)
            trail_rows = transaction.rows(TrailRows)
            trail_rows.remove(list(trails))
            trail_rows.add({name: trail.tobytes() for name, trail in trails.items()})

    def remove(self, transaction: Transaction, episode_ids: Sequence[str]) -> None:
        """Leave no vector, term or trail of these episodes. Loads no model."""
        if episode_ids:
            _guarded(transaction).remove(episode_ids)
            transaction.rows(TrailRows).remove(episode_ids)

    @contextmanager
    def searching(
        self, asked: Query, scope: str, user: str | None = None, *, has_error: bool = False
    ) -> Iterator[Search]:
        """Embed the query, and then open the one read transaction in which it is searched."""
        space = self._last_space
        while True:
            # Embedded outside the transaction, and so once more if the model turns out to have changed.
            vectors = None
            if space and asked.turns and self._fits(space):
                vectors = self.embed_turns([turn.text for turn in asked.turns], space)
            with self._catalog.read() as transaction:
                transaction.begin_snapshot()
                standing = transaction.rows(StandingRows).of(scope, user)
                current = self._numbered_space(transaction, standing.space_number)
                if current is None or not (asked.turns or has_error):
                    yield Search(transaction, standing)
                    return
                if not asked.turns:
                    yield Search(transaction, standing, self._backend.view(transaction, current, scope))
                    return
                if not self._fits(current):
                    raise SetupError(self._mismatch(current))
                if space and space.number == current.number and vectors is not None:
                    view = self._backend.view(transaction, current, scope)
                    ranker = Ranker(asked, vectors, view.background, current)
                    yield Search(transaction, standing, view, ranker)
                    return
            space = current

    def search(self, messages: Sequence[Message], filters: Filters, limit: int) -> list[Match]:
        """The relevant episodes for the conversation so far, best first, with near-copies last."""
        if filters.scope is None:
            raise InputError("Recall searches one scope at a time. Name the scope.")
        with self.searching(query.read(messages), filters.scope) as search:
            return search.ranking(row_filter(filters), limit).first(limit, keeps_copies=True)

    @property
    def space(self) -> Space:
        """The db's embedding model as it was last seen. A db that has none yet gets one."""
        return self._last_space or self._settled_space()

    def embed_turns(self, texts: Sequence[str], space: Space) -> Vectors:
        """Unit vectors of short texts that are likely to come again, which are then not embedded again."""
        self._languages.see(space.model, texts)
        return space.checked(self._embedder(space).embed_turns(texts))

    def update_outdated(self, seconds: float) -> bool:
        """Spend about this long on rows that an older version wrote. True if none is left. Loads no model."""
        deadline = time.monotonic() + seconds
        with self._catalog.database.lock("outdated", 0) as lease:
            while lease:
                with self._catalog.write() as transaction:
                    after = transaction.settings.get(OUTDATED_SETTING)
                    if after is None:
                        return True
                    ids = transaction.rows(ReindexRows).ids_after(after, BATCH)
                    self.update(transaction, transaction.episodes.by_ids(ids, lock=True))
                    transaction.settings.put(OUTDATED_SETTING, ids[-1] if len(ids) == BATCH else None)
                if time.monotonic() > deadline:
                    return len(ids) < BATCH
        return False

    def embed(self, texts: Sequence[str], space: Space | None = None) -> Vectors:
        """Unit vectors, comparable with `vectors`."""
        space = space or self._settled_space()
        if not texts:
            return np.empty((0, space.dimensions), np.float32)
        return space.checked(self._embedder(space).embed([excerpt(t, MAX_EMBEDDED_WORDS) for t in texts]))

    def vectors(self, episode_ids: Sequence[str]) -> dict[str, Vectors]:
        """The stored unit vectors of those episodes that exist. Loads no model."""
        with self._catalog.read() as transaction:
            transaction.begin_snapshot()
            space = self._space(transaction)
            stored = transaction.rows(IndexRows).vectors(space.number, episode_ids) if space else {}
        return {episode_id: unit(np.frombuffer(vector, np.int8)) for episode_id, vector in stored.items()}

    @property
    def similar_above(self) -> float:
        """The cosine above which two situations are the same kind of case, for this db's model."""
        return self._settled_space().similar_above

    def reindex(self, embeddings: "Embeddings | str | None", on_progress: Progress | None = None) -> int:
        """Embed every episode again, then switch. None keeps the model. Returns the number of episodes."""
        embedder = Embedder(embeddings) if embeddings is not None else self._chosen
        embedder = embedder or self._embedder(self._settled_space())

        def adopt() -> None:
            self._chosen = embedder if self._chosen or embedder.is_object else None

        self.update_outdated(math.inf)
        job = Reindex(self._catalog, embedder)
        return job.run(on_progress or (lambda done, total: None), adopt)

    def _prepare(self, episodes: Sequence[StoredEpisode], space: Space) -> list[Entry]:
        self._languages.see(space.model, (episode.situation[:400] for episode in episodes))
        return prepare(episodes, self._embedder(space), space, self._is_postgres)

    def _space(self, transaction: Transaction) -> Space | None:
        return self._numbered_space(transaction, transaction.rows(IndexRows).space_number())

    def _numbered_space(self, transaction: Transaction, number: int | None) -> Space | None:
        space = self._last_space
        if number is None:
            return None
        if space is None or space.number != number:
            space = self._last_space = Space.model_validate(transaction.settings.get(SPACE_SETTING))
        return space

    def _settled_space(self) -> Space:
        with self._catalog.read() as transaction:
            if space := self._space(transaction):
                return space
        first = measure(self._chosen or Embedder(DEFAULT_MODEL))
        return Space.model_validate(self._catalog.settle(SPACE_SETTING, first.model_dump()))

    def _fits(self, space: Space) -> bool:
        return self._chosen.name == space.model if self._chosen else not space.is_object

    def _embedder(self, space: Space) -> Embedder:
        if not self._fits(space):
            raise SetupError(self._mismatch(space))
        embedder = self._chosen or self._remembered
        if embedder is None or embedder.name != space.model:
            embedder = self._remembered = Embedder(space.model)
        return embedder

    def _mismatch(self, space: Space) -> str:
        has = f", and this process is set up with {self._chosen.name}" if self._chosen else ""
        keep = (
            "pass the same object as embeddings=, or on the command line --app package.module:memory"
            if space.is_object
            else "leave the embeddings setting out"
        )
        return (
            f"The db at {self._catalog} is indexed with the embedding model {space.model}{has}. "
            f"To keep it, {keep}. To change it, run `episodes reindex`."
        )


def _guarded(transaction: Transaction) -> IndexRows:
    rows = transaction.rows(IndexRows)
    rows.guard()
    return rows
