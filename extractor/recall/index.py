"""The recall index: what it keeps of an episode or a lesson, how it is searched, and a change of model."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from extractor.errors import SetupError
from extractor.recall.candidates import FolderScopes, PostgresScopes, ScopeView
from extractor.recall.embedding import DEFAULT_MODEL, Embedder, EmbeddingSpace, Vectors, unit
from extractor.recall.query import Query
from extractor.recall.ranking import TERM, Ranker
from extractor.recall.trails import error_keys, stored_trail
from extractor.recall.words import Boilerplate, excerpt, terms
from extractor.recent import Recent
from extractor.records import Filters, StoredEpisode
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.index import (
    SPACE_SETTING,
    IndexRows,
    LessonIndexRows,
    ReindexRows,
    filter_columns,
    key,
)
from extractor.storage.index_search import ScopeState, SearchRows
from extractor.text.strings import strings_in

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

SITUATION_WORDS = 40
EMBEDDED_WORDS = 32
OWN_WORDS = 16
LONGEST_TEXT_WORDS = 200
MAX_TERMS = 256

BOILERPLATE_SAMPLE = 16
BOILERPLATE_SECONDS = 600
"""How long a scope's boilerplate is taken as known, once the scope has enough episodes to fill the sample."""

REINDEX_BATCH = 64
SWEEP = 5000
CATCH_UP_PASSES = 5

Progress = Callable[[int, int], None]

_CONDITION = re.compile(r"(.{8,}?)(?:,\s|[，、،])")
_NO_BOILERPLATE = Boilerplate()


def embedded_texts(episode: StoredEpisode, boilerplate: Boilerplate = _NO_BOILERPLATE) -> list[str]:
    """The situation with the user's own first words, and the condition that the takeaway opens with.

    An episode's vector is the mean of theirs. In one text, the product that the user named drowns out the
    condition, which is what decides whether the takeaway applies.
    """
    whole = excerpt(boilerplate.strip(episode.situation), 1000)
    situation = excerpt(whole, SITUATION_WORDS)
    turns = [excerpt(boilerplate.strip(turn), EMBEDDED_WORDS) for turn in episode.user_turns[:EMBEDDED_WORDS]]
    unquoted = [turn for turn in turns if turn not in whole]
    room = max(EMBEDDED_WORDS - len(situation.split()), 0)
    if len(unquoted) == len(turns):
        # A model's summary speaks of "the user"; the next user will speak as this one did.
        room = max(room, OWN_WORDS)
    texts = [f"{situation} {excerpt(' '.join(unquoted), room)}".strip()]
    if condition := _CONDITION.match(episode.takeaway or ""):
        texts.append(excerpt(condition[1], EMBEDDED_WORDS))
    return texts


def plain_columns(
    episode: StoredEpisode, is_postgres: bool, boilerplate: Boilerplate = _NO_BOILERPLATE
) -> dict[str, Any]:
    """All of an episode's row that can be computed without the embedding model."""
    others = [
        episode.takeaway or "",
        *(f"{step.tool or ''} {step.error or ''}" for step in episode.steps if step.tool or step.error),
        *episode.user_turns,
        *strings_in(episode.content),
        episode.avoid or "",
        *(step.text for step in episode.steps),
    ]
    # An error's key is a term that no query has, so it can be looked up like a word.
    errors = error_keys(episode)
    subject = " ".join(embedded_texts(episode, boilerplate))
    return filter_columns(episode) | _term_columns(subject, others, errors, is_postgres)


def _term_columns(
    subject: str, others: Sequence[str], errors: list[int], is_postgres: bool
) -> dict[str, Any]:
    """The terms of the subject lead, with any codes among the others."""
    rest = [term for other in dict.fromkeys(others) for term in terms(other)]
    codes = [term for term in rest if term.is_code][: MAX_TERMS // 4]
    leading = dict.fromkeys(term.key for term in (*terms(subject), *codes))
    keys = list(leading | dict.fromkeys(term.key for term in rest))[:MAX_TERMS] + errors
    columns = {"terms": np.array(keys, TERM).tobytes(), "leading": min(len(leading), MAX_TERMS)}
    return columns | {"term_list": keys} if is_postgres else columns


@dataclass(frozen=True)
class Entry:
    """An episode with its row, made before the transaction that writes it."""

    episode: StoredEpisode
    row: dict[str, Any]
    trail: bytes
    boilerplate: Boilerplate


@dataclass(frozen=True)
class Search:
    """One query's read transaction. An empty db has no `view`, and a query without turns has no `ranker`."""

    transaction: Transaction
    state: ScopeState
    view: ScopeView | None = None
    ranker: Ranker | None = None


class RecallIndex:
    """A db's index of episodes and lessons. Threads may share it, and it sees what other processes write."""

    def __init__(self, catalog: Catalog, embeddings: "Embeddings | str | None") -> None:
        """None takes the model that the db remembers. Does no I/O."""
        self._catalog = catalog
        self._is_postgres = catalog.database.is_postgres
        self._chosen = None if embeddings is None else Embedder(embeddings)
        self._remembered: Embedder | None = None
        self._last_space: EmbeddingSpace | None = None
        self._scopes = PostgresScopes() if self._is_postgres else FolderScopes()
        self._boilerplates: Recent[tuple[float, Boilerplate]] = Recent(1024)

    # Writing

    @staticmethod
    def needs_embedding(before: StoredEpisode | None, after: StoredEpisode) -> bool:
        return before is None or embedded_texts(before) != embedded_texts(after)

    def prepare(self, episodes: Sequence[StoredEpisode]) -> list[Entry]:
        """Embed: one entry for each episode. It is slow, so it runs before the transaction."""
        if not episodes:
            return []
        # The model that was last seen will do: `add` notices if the db has moved to another since.
        space = self._last_space
        space = space if space and self._fits(space) else self._settled_space()
        return self._entries(episodes, [self.boilerplate(one.scope) for one in episodes], space)

    def add(self, transaction: Transaction, entries: Sequence[Entry]) -> None:
        """Write prepared entries. An episode that is in the index already must be removed first."""
        if not entries:
            return
        rows = _guarded(transaction)
        space = self._space(transaction, rows.space_number())
        if space and any(entry.row["space"] != space.number for entry in entries):
            # A reindex finished since `prepare`. That is rare enough to embed inside the transaction.
            entries = self._entries([e.episode for e in entries], [e.boilerplate for e in entries], space)
        rows.insert([entry.row for entry in entries])
        rows.add_trails({entry.episode.id: entry.trail for entry in entries})

    def update(self, transaction: Transaction, episodes: Sequence[StoredEpisode]) -> None:
        """Bring these episodes' rows up to date, except for their vectors. Loads no model."""
        if episodes:
            rows = _guarded(transaction)
            known = {scope: self.boilerplate(scope, transaction) for scope in {e.scope for e in episodes}}
            rows.update({e.id: plain_columns(e, self._is_postgres, known[e.scope]) for e in episodes})
            rows.remove_trails([episode.id for episode in episodes])
            rows.add_trails({episode.id: stored_trail(episode) for episode in episodes})

    def remove(self, transaction: Transaction, episode_ids: Sequence[str]) -> None:
        """Leave no vector, term or trail of these episodes. Loads no model."""
        if episode_ids:
            rows = _guarded(transaction)
            rows.remove_rows(episode_ids)
            rows.remove_trails(episode_ids)

    def _entries(
        self,
        episodes: Sequence[StoredEpisode],
        boilerplates: Sequence[Boilerplate],
        space: EmbeddingSpace,
        embedder: Embedder | None = None,
    ) -> list[Entry]:
        texts = list(map(embedded_texts, episodes, boilerplates))
        embedded = (embedder or self._embedder(space)).embed([text for some in texts for text in some])
        vectors = iter(space.checked(embedded))
        entries = []
        for episode, boilerplate, some in zip(episodes, boilerplates, texts, strict=True):
            row = plain_columns(episode, self._is_postgres, boilerplate)
            row |= self._vector_columns(unit(np.sum([next(vectors) for _ in some], axis=0)), space)
            row |= {"episode_id": episode.id, "draw": key(episode.id)}
            entries.append(Entry(episode, row, stored_trail(episode), boilerplate))
        return entries

    def _vector_columns(self, vector: Vectors, space: EmbeddingSpace) -> dict[str, Any]:
        packed = np.rint(vector * (127 / max(np.abs(vector).max(), 1e-12))).astype(np.int8).tobytes()
        columns = {"space": space.number, "vector": packed}
        return columns | {"code": space.code(vector)} if self._is_postgres else columns

    def _embed_lessons(self, scope: str, user: str | None) -> None:
        """The vectors are stored, so that no other process has to make them."""
        with self._catalog.read() as transaction:
            lessons = transaction.rows(SearchRows).unembedded_lessons(scope, user)
        space = self._settled_space()
        conditions = list(dict.fromkeys(lesson.applies_when for lesson in lessons))
        vectors = dict(zip(conditions, self.embed(conditions, space), strict=True))
        with self._catalog.write() as transaction:
            rows = transaction.rows(LessonIndexRows)
            rows.guard()
            for lesson in lessons if rows.space_number() == space.number else ():
                columns = _term_columns(lesson.applies_when, [lesson.do, lesson.avoid], [], self._is_postgres)
                rows.fill_in(lesson, columns | self._vector_columns(vectors[lesson.applies_when], space))

    # Reading

    def boilerplate(self, scope: str, transaction: Transaction | None = None) -> Boilerplate:
        """What nearly all of the scope's conversations open with."""
        if (known := self._boilerplates.get(scope)) and time.monotonic() < known[0]:
            return known[1]
        if transaction is None:
            with self._catalog.read() as own:
                return self.boilerplate(scope, own)
        sample = transaction.rows(SearchRows).sampled_records(scope, BOILERPLATE_SAMPLE)
        # Of a conversation's episodes, the first.
        sample.sort(key=lambda one: -one.get("first_message", 1))
        openings = {one["conversation_id"]: one["user_turns"][0] for one in sample if one.get("user_turns")}
        found = Boilerplate.of(list(openings.values()))
        if len(sample) == BOILERPLATE_SAMPLE:
            self._boilerplates.put(scope, (time.monotonic() + BOILERPLATE_SECONDS, found))
        return found

    @contextmanager
    def searching(self, query: Query, scope: str, user: str | None, has_error: bool) -> Iterator[Search]:
        """Embed the query, and then open the one read transaction in which it is searched."""
        space = self._last_space
        has_embedded_lessons = False
        while True:
            # Embedded outside the transaction, and so once more if the model turns out to have changed.
            turns = None
            if space and query.turns and self._fits(space):
                turns = space.checked(self._embedder(space).embed_turns([turn.text for turn in query.turns]))
            with self._catalog.read() as transaction:
                transaction.begin_snapshot()
                state = transaction.rows(SearchRows).state(scope, user)
                current = self._space(transaction, state.space_number)
                lessons_wait = bool(query.turns) and state.has_unembedded_lessons and not has_embedded_lessons
                if not lessons_wait and (current is None or not (query.turns or has_error)):
                    yield Search(transaction, state)
                    return
                if current and query.turns and not self._fits(current):
                    raise SetupError(self._mismatch(current))
                is_embedded = turns is not None and space is current
                if current and not lessons_wait and (is_embedded or not query.turns):
                    view = self._scopes.view(transaction, current, scope, state)
                    ranker = None if turns is None else Ranker(query, turns, view.statistics, current)
                    yield Search(transaction, state, view, ranker)
                    return
            if lessons_wait:
                self._embed_lessons(scope, user)
                has_embedded_lessons = True
            space = self._last_space

    def are_similar(self, query: Query, text: str) -> bool:
        """Whether a short text says the same as one of the query's turns."""
        space = self._last_space or self._settled_space()
        vectors = self._embedder(space).embed_turns([text, *(turn.text for turn in query.turns)])
        return bool((vectors[1:] @ vectors[0] >= space.similar_above).any())

    def embed(self, texts: Sequence[str], space: EmbeddingSpace | None = None) -> Vectors:
        """Unit vectors, comparable with `vectors`."""
        space = space or self._settled_space()
        if not texts:
            return np.empty((0, space.dimensions), np.float32)
        return space.checked(self._embedder(space).embed([excerpt(t, LONGEST_TEXT_WORDS) for t in texts]))

    def vectors(self, episode_ids: Sequence[str]) -> dict[str, Vectors]:
        """The stored unit vectors of those episodes that exist. Loads no model."""
        with self._catalog.read() as transaction:
            transaction.begin_snapshot()
            rows = transaction.rows(IndexRows)
            number = rows.space_number()
            stored = {} if number is None else rows.vectors(number, episode_ids)
        return {episode_id: unit(np.frombuffer(vector, np.int8)) for episode_id, vector in stored.items()}

    @property
    def similar_above(self) -> float:
        """The cosine above which two situations are the same kind of case, for this db's model."""
        return self._settled_space().similar_above

    # The embedding model

    def describe_model(self) -> str:
        """Try the model on one text, without making it the db's."""
        space = self._stored_space()
        embedder = self._embedder(space) if space else self._chosen or Embedder(DEFAULT_MODEL)
        vectors = embedder.embed(["My parcel is late."])
        return f"{embedder.name} gives {(space.checked(vectors) if space else vectors).shape[1]} dimensions."

    def _space(self, transaction: Transaction, number: int | None) -> EmbeddingSpace | None:
        space = self._last_space
        if number is None:
            return None
        if space is None or space.number != number:
            space = self._last_space = EmbeddingSpace.model_validate(transaction.settings.get(SPACE_SETTING))
        return space

    def _stored_space(self) -> EmbeddingSpace | None:
        with self._catalog.read() as transaction:
            return self._space(transaction, transaction.rows(IndexRows).space_number())

    def _settled_space(self) -> EmbeddingSpace:
        """The db's model. A db that has none yet gets this process's."""
        if space := self._stored_space():
            return space
        first = EmbeddingSpace.measure(self._chosen or Embedder(DEFAULT_MODEL))
        return EmbeddingSpace.model_validate(self._catalog.settle(SPACE_SETTING, first.model_dump()))

    def _fits(self, space: EmbeddingSpace) -> bool:
        return self._chosen.name == space.model if self._chosen else not space.is_object

    def _embedder(self, space: EmbeddingSpace) -> Embedder:
        if not self._fits(space):
            raise SetupError(self._mismatch(space))
        embedder = self._chosen or self._remembered
        if embedder is None or embedder.name != space.model:
            embedder = self._remembered = Embedder(space.model)
        return embedder

    def _mismatch(self, space: EmbeddingSpace) -> str:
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

    # Moving to another model. The new rows are written beside the old ones, and one setting makes the switch.
    # Other writers remove an episode's rows from every space, so a new row that exists is up to date.

    def reindex(self, embeddings: "Embeddings | str | None", on_progress: Progress | None = None) -> int:
        """Embed every episode again, then switch. None keeps the model. Returns the number of episodes."""
        embedder = Embedder(embeddings) if embeddings is not None else self._chosen
        embedder = embedder or self._embedder(self._settled_space())
        report = on_progress or (lambda done, total: None)
        with self._catalog.database.lock("reindex", 0) as lease:
            if lease is None:
                raise SetupError(f"The db at {self._catalog} is being reindexed already. Wait for that run.")
            # Measured first: a model that cannot be loaded then changes nothing.
            space = EmbeddingSpace.measure(embedder)
            self._sweep(keep=self._catalog.settle(SPACE_SETTING, space.model_dump())["number"])
            passes, count = 0, None
            while count is None:
                self._copy_missing(space, embedder, report)
                count = self._switch(space, embedder, at_any_cost=passes == CATCH_UP_PASSES)
                passes += 1
            self._chosen = embedder if self._chosen or embedder.is_object else None
            self._sweep(keep=space.number)
            report(count, count)
            return count

    def _copy_missing(self, space: EmbeddingSpace, embedder: Embedder, report: Progress) -> None:
        with self._catalog.read() as transaction:
            total = transaction.episodes.count(Filters(scope=None))
            done = total - transaction.rows(ReindexRows).count_missing(space.number)
        after = ""
        while True:
            with self._catalog.read() as transaction:
                records = transaction.rows(ReindexRows).missing(space.number, after, REINDEX_BATCH)
            if not records:
                return
            prepared = self._rows_for(records, space, embedder)
            with self._catalog.write() as transaction:
                rows = transaction.rows(ReindexRows)
                rows.guard(alone=True)
                now = rows.missing_among(space.number, list(records))
                rows.insert([row for name, row in prepared.items() if now.get(name) == records[name]])
            after = list(records)[-1]
            done += len(records)
            report(min(done, total), total)

    def _switch(self, space: EmbeddingSpace, embedder: Embedder, at_any_cost: bool) -> int | None:
        """The number of episodes, or None if some arrived since the last pass."""
        with self._catalog.write() as transaction:
            rows = transaction.rows(ReindexRows)
            rows.guard(alone=True)
            if missing := rows.missing(space.number):
                if not at_any_cost:
                    return None
                # Writers that never pause would put the switch off for ever, so they wait for these last few.
                rows.insert(list(self._rows_for(missing, space, embedder, transaction).values()))
            rows.unembed_lessons()
            transaction.settings.put(SPACE_SETTING, space.model_dump())
            return transaction.episodes.count(Filters(scope=None))

    def _rows_for(
        self,
        records: dict[str, str],
        space: EmbeddingSpace,
        embedder: Embedder,
        transaction: Transaction | None = None,
    ) -> dict[str, dict[str, Any]]:
        episodes = [StoredEpisode.model_validate_json(record) for record in records.values()]
        boilerplates = [self.boilerplate(episode.scope, transaction) for episode in episodes]
        return {e.episode.id: e.row for e in self._entries(episodes, boilerplates, space, embedder)}

    def _sweep(self, keep: int) -> None:
        """Delete the rows of other spaces, in transactions short enough for writers to get between."""
        while True:
            with self._catalog.write() as transaction:
                rows = transaction.rows(ReindexRows)
                rows.guard(alone=True)
                if not rows.remove_other_spaces(keep, SWEEP):
                    return


def _guarded(transaction: Transaction) -> IndexRows:
    rows = transaction.rows(IndexRows)
    rows.guard()
    return rows
