"""The recall index: the one entrance to embedding, indexing and ranking."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from extractor.errors import InputError, SetupError
from extractor.recent import Recent
from extractor.records import Filters, Message, StoredEpisode
from extractor.search import query
from extractor.search.backend import Backend, ScopeView
from extractor.search.embedder import Embedder, Vectors, unit
from extractor.search.entries import Entry, embedded_text, plain_columns, prepare
from extractor.search.folder import FolderBackend
from extractor.search.onnx import DEFAULT_MODEL
from extractor.search.postgres import PostgresBackend
from extractor.search.ranking import POOL, Background, Match, Ranker
from extractor.search.reindex import Progress, Reindex
from extractor.search.space import Space, measure
from extractor.search.words import excerpt
from extractor.storage.catalog import Catalog
from extractor.storage.index_rows import SPACE_SETTING, IndexRows
from extractor.storage.transaction import Transaction

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

MAX_EMBEDDED_WORDS = 200


class RecallIndex:
    """Safe to share between threads. It sees what other processes write."""

    def __init__(self, catalog: Catalog, embeddings: "Embeddings | str | None") -> None:
        """None takes the model that the db remembers. Does no I/O."""
        self._catalog = catalog
        self._is_postgres = catalog.database.is_postgres
        self._chosen = None if embeddings is None else Embedder(embeddings)
        self._remembered: Embedder | None = None
        self._last_space: Space | None = None
        self._backend: Backend = PostgresBackend() if self._is_postgres else FolderBackend()
        self._rankers: Recent[tuple[Background, Ranker]] = Recent(32)

    @staticmethod
    def needs_embedding(before: StoredEpisode | None, after: StoredEpisode) -> bool:
        return before is None or embedded_text(before) != embedded_text(after)

    def prepare(self, episodes: Sequence[StoredEpisode]) -> list[Entry]:
        """Embed: one entry for each episode. It is slow, so it runs before the transaction."""
        return self._prepare(episodes, self._settled_space()) if episodes else []

    def write(self, transaction: Transaction, entries: Sequence[Entry]) -> None:
        """Add prepared entries, replacing those of the same episodes."""
        if not entries:
            return
        rows = _guarded(transaction)
        space = self._space(transaction)
        latest = list({entry.episode.id: entry for entry in entries}.values())
        if space and any(entry.space.number != space.number for entry in latest):
            # A reindex finished since `prepare`. That is rare enough to embed inside the transaction.
            latest = self._prepare([entry.episode for entry in latest], space)
        rows.remove([entry.episode.id for entry in latest])
        rows.insert([entry.row for entry in latest])

    def update(self, transaction: Transaction, episodes: Sequence[StoredEpisode]) -> None:
        """Take over all but their vectors. Loads no model."""
        if episodes:
            _guarded(transaction).update({e.id: plain_columns(e, self._is_postgres) for e in episodes})

    def remove(self, transaction: Transaction, episode_ids: Sequence[str]) -> None:
        """Leave no vector or term of these episodes. Loads no model."""
        if episode_ids:
            _guarded(transaction).remove(episode_ids)

    def search(self, messages: Sequence[Message], filters: Filters, limit: int) -> list[Match]:
        """The relevant episodes for the conversation so far, best first, with near-copies last."""
        if filters.scope is None:
            raise InputError("Recall searches one scope at a time. Name the scope.")
        asked = query.read(messages)
        if not asked.turns or limit < 1:
            return []
        space, vectors = self._last_space, None
        while True:
            # Embedded outside the transaction, and so once more if the model turns out to have changed.
            if space and self._fits(space):
                vectors = space.checked(self._embedder(space).embed_turns([t.text for t in asked.turns]))
            with self._catalog.read() as transaction:
                transaction.begin_snapshot()
                current = self._space(transaction)
                if current is None:
                    return []
                if not self._fits(current):
                    raise SetupError(self._mismatch(current))
                if space and space.number == current.number and vectors is not None:
                    view = self._backend.view(transaction, current, filters.scope)
                    ranker = self._ranker(asked, vectors, view.background, current)
                    return _best_matches(view, ranker, filters, limit)
            space, vectors = current, None

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Unit vectors, comparable with `vectors`."""
        space = self._settled_space()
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

        job = Reindex(self._catalog, embedder)
        return job.run(on_progress or (lambda done, total: None), adopt)

    def _ranker(self, asked: query.Query, vectors: Vectors, background: Background, space: Space) -> Ranker:
        # The same ranker for the same question lets a second search with other filters reuse the scan.
        known = self._rankers.get(asked)
        if known is None or known[0] is not background:
            known = self._rankers.put(asked, (background, Ranker(asked, vectors, background, space)))
        return known[1]

    def _prepare(self, episodes: Sequence[StoredEpisode], space: Space) -> list[Entry]:
        return prepare(episodes, self._embedder(space), space, self._is_postgres)

    def _space(self, transaction: Transaction) -> Space | None:
        number = transaction.rows(IndexRows).space_number()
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


def _best_matches(view: ScopeView, ranker: Ranker, filters: Filters, limit: int) -> list[Match]:
    # The first few candidates usually settle it. The whole pool is for when they are irrelevant or copies.
    for count in (2 * limit, max(POOL, 2 * limit)):
        candidates = view.candidates(ranker, filters, count)
        matches = ranker.matches(candidates, limit)
        if len(candidates) != count or (len(matches) == limit and matches[-1].copy_of is None):
            break
    return matches
