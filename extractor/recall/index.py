"""The recall index: what it keeps of an episode or a lesson, how it is searched, and a change of model."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from extractor.errors import SetupError
from extractor.recall.candidates import CachedScope, ScopeView
from extractor.recall.embedding import Choice, Embedder, EmbeddingSpace, Vectors, embedder_for, unit
from extractor.recall.query import Query
from extractor.recall.ranking import NEAR_COPY, TERM, Ranker, as_rows
from extractor.recall.trails import error_keys, stored_trail
from extractor.recall.words import Boilerplate, advice_words, excerpt, terms
from extractor.recent import Recent
from extractor.records import Filters, StoredEpisode
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.index import OUTDATED, SPACE_SETTING, IndexRows, LessonIndexRows, filter_columns, key
from extractor.storage.index_scope import ScopeRows
from extractor.storage.index_search import ScopeState, SearchRows
from extractor.text.strings import strings_in

SITUATION_WORDS = 40
EMBEDDED_WORDS = 32
OWN_WORDS = 16
LONGEST_TEXT_WORDS = 200
MAX_TERMS = 256

BOILERPLATE_SAMPLE = 16
BOILERPLATE_SECONDS = 600
"""How long a scope's boilerplate is taken as known, once the scope has enough episodes to fill the sample."""
FIRST_EPISODES = 32
"""So many may have been embedded, side by side, before the scope's boilerplate was known."""

CACHED_SCOPES = 256
REINDEX_BATCH = 64
SWEEP = 5000

Progress = Callable[[int, int], None]

_CONDITION = re.compile(r"(.{8,}?)(?:,\s|[，、،])")


def embedded_texts(episode: StoredEpisode, boilerplate: Boilerplate) -> list[str]:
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


def _plain_columns(episode: StoredEpisode, boilerplate: Boilerplate) -> dict[str, Any]:
    """All of an episode's row that can be computed without the embedding model."""
    others = [
        episode.takeaway or "",
        *(f"{step.tool or ''} {step.error or ''}" for step in episode.steps if step.tool or step.error),
        *episode.user_turns,
        *strings_in(episode.content),
        episode.avoid or "",
        *(step.text for step in episode.steps),
    ]
    subject = " ".join(embedded_texts(episode, boilerplate))
    # An error's key is a term that no query has, so it can be looked up like a word.
    columns = _term_columns(subject, others, error_keys(episode))
    columns |= {"trail": stored_trail(episode), "advice": advice_words(episode.takeaway or "")}
    return columns | filter_columns(episode)


def _term_columns(subject: str, others: Sequence[str], errors: Sequence[int] = ()) -> dict[str, Any]:
    """The terms of the subject lead, with any codes among the others."""
    rest = [term for other in dict.fromkeys(others) for term in terms(other)]
    codes = [term for term in rest if term.is_code][: MAX_TERMS // 4]
    leading = dict.fromkeys(term.key for term in (*terms(subject), *codes))
    keys = [*list(leading | dict.fromkeys(term.key for term in rest))[:MAX_TERMS], *errors]
    return {"terms": np.array(keys, TERM).tobytes(), "leading": min(len(leading), MAX_TERMS)}


def _vector_columns(vector: Vectors, space: EmbeddingSpace) -> dict[str, Any]:
    packed = np.rint(vector * (127 / max(np.abs(vector).max(), 1e-12))).astype(np.int8).tobytes()
    return {"space": space.number, "vector": packed, "code": space.code(vector)}


class Entry(NamedTuple):
    """An episode with its row, made before the transaction that writes it."""

    episode: StoredEpisode
    row: dict[str, Any]


class Search(NamedTuple):
    """One query's read transaction. An empty db has no `view`, and a query without turns has no `ranker`."""

    transaction: Transaction
    state: ScopeState
    view: ScopeView | None
    ranker: Ranker | None


class RecallIndex:
    """A db's index of episodes and lessons. Threads may share it, and it sees what other processes write."""

    def __init__(self, catalog: Catalog, embeddings: "Choice | None") -> None:
        """None takes the model that the db remembers. Does no I/O."""
        self._catalog = catalog
        self._chosen = None if embeddings is None else embedder_for(embeddings)
        # The db's model when it was last seen, if this process can use it.
        self._last_space: EmbeddingSpace | None = None
        self._scopes: Recent[CachedScope] = Recent(CACHED_SCOPES)
        self._boilerplates: Recent[tuple[float, Boilerplate]] = Recent(1024)
        self._is_rid_of_boilerplate: Recent[bool] = Recent(1024)
        catalog.on_first_use.append(self.finish_upgrade)

    # Writing

    @staticmethod
    def needs_embedding(before: StoredEpisode | None, after: StoredEpisode) -> bool:
        return before is None or embedded_texts(before, Boilerplate()) != embedded_texts(after, Boilerplate())

    def prepare(self, episodes: Sequence[StoredEpisode]) -> list[Entry]:
        """Embed: one entry for each episode. It is slow, so it runs before the transaction."""
        if not episodes:
            return []
        # The model that was last seen will do: `add` notices if the db has moved to another since.
        space = self._last_space or self._settled_space()
        for scope in {episode.scope for episode in episodes}:
            self._rid_of_boilerplate(scope, space)
        return self._entries(episodes, space, self._embedder(space))

    def add(self, transaction: Transaction, entries: Sequence[Entry]) -> None:
        """Write prepared entries. An episode that is in the index already must be removed first."""
        if not entries:
            return
        rows = transaction.rows(IndexRows).guard()
        space = self._space(transaction, rows.space_number())
        if space and any(entry.row["space"] != space.number for entry in entries):
            # A reindex finished since `prepare`. That is rare enough to embed inside the transaction.
            entries = self._entries([e.episode for e in entries], space, self._embedder(space), transaction)
        rows.insert([entry.row for entry in entries])

    def update(self, transaction: Transaction, episodes: Sequence[StoredEpisode]) -> None:
        """Bring these episodes' rows up to date, except for their vectors. Loads no model."""
        if episodes:
            known = {scope: self.boilerplate(scope, transaction) for scope in {e.scope for e in episodes}}
            transaction.rows(IndexRows).guard().update(
                {e.id: _plain_columns(e, known[e.scope]) for e in episodes}
            )

    def remove(self, transaction: Transaction, episode_ids: Sequence[str]) -> None:
        """Leave no vector, term or trail of these episodes. Loads no model."""
        if episode_ids:
            transaction.rows(IndexRows).guard().remove(*episode_ids)

    def finish_upgrade(self) -> None:
        """Work out an upgraded db's rows again, except for their vectors. It goes on after a crash."""
        with self._catalog.read() as transaction:
            after = transaction.settings.get(OUTDATED)
        while after is not None:
            with self._catalog.write() as transaction:
                rows = transaction.rows(IndexRows).guard(alone=True)
                if (after := transaction.settings.get(OUTDATED)) is None:
                    return  # Another process has finished it.
                ids = rows.episodes_after(after, REINDEX_BATCH)
                self.update(transaction, transaction.episodes.by_ids(ids))
                for lesson in () if ids else transaction.lessons.in_scope(None, include_past=False):
                    transaction.rows(LessonIndexRows).put(lesson)
                transaction.settings.put(OUTDATED, after := ids[-1] if ids else None)

    def _entries(
        self,
        episodes: Sequence[StoredEpisode],
        space: EmbeddingSpace,
        embedder: Embedder,
        transaction: Transaction | None = None,
    ) -> list[Entry]:
        known = {scope: self.boilerplate(scope, transaction) for scope in {e.scope for e in episodes}}
        texts = [embedded_texts(episode, known[episode.scope]) for episode in episodes]
        vectors = iter(space.checked(embedder.embed([text for some in texts for text in some])))
        entries = []
        for episode, some in zip(episodes, texts, strict=True):
            row = _plain_columns(episode, known[episode.scope])
            row |= _vector_columns(unit(np.sum([next(vectors) for _ in some], axis=0)), space)
            entries.append(Entry(episode, row | {"episode_id": episode.id, "draw": key(episode.id)}))
        return entries

    def _rewrite(self, episodes: Sequence[StoredEpisode], space: EmbeddingSpace, embedder: Embedder) -> None:
        """Give the episodes new rows in a space, unless they change while they are being embedded."""
        entries = self._entries(episodes, space, embedder)
        with self._catalog.write() as transaction:
            rows = transaction.rows(IndexRows).guard(alone=True)
            now = transaction.episodes.by_ids([episode.id for episode in episodes])
            rows.replace(space.number, [entry.row for entry in entries if entry.episode in now])

    def _rid_of_boilerplate(self, scope: str, space: EmbeddingSpace) -> None:
        """Embed a scope's first episodes again, once their header can be told from their requests."""
        if self._is_rid_of_boilerplate.get(scope) or not (boilerplate := self.boilerplate(scope)).triples:
            return
        with self._catalog.read() as transaction:
            rows = as_rows(transaction.rows(partial(ScopeRows, scope=scope)).rows_after(0, FIRST_EPISODES))
            stored = dict(zip(rows["episode_id"], rows["terms"], strict=True))
            first = transaction.episodes.by_ids(list(stored))
        if stale := [one for one in first if _plain_columns(one, boilerplate)["terms"] != stored[one.id]]:
            self._rewrite(stale, space, self._embedder(space))
        self._is_rid_of_boilerplate.put(scope, len(stored) == FIRST_EPISODES and not stale)

    def _embed_lessons(self, scope: str, user: str | None) -> None:
        """The vectors are stored, so that no other process has to make them."""
        with self._catalog.read() as transaction:
            lessons = transaction.rows(SearchRows).unembedded_lessons(scope, user)
        space = self._settled_space()
        vectors = self.embed([lesson.applies_when for lesson in lessons], space)
        with self._catalog.write() as transaction:
            rows = transaction.rows(LessonIndexRows).guard()
            if rows.space_number() != space.number:
                return
            for lesson, vector in zip(lessons, vectors, strict=True):
                columns = _term_columns(lesson.applies_when, [lesson.do, lesson.avoid])
                rows.fill_in(lesson, columns | _vector_columns(vector, space))

    # Reading

    def boilerplate(self, scope: str, transaction: Transaction | None = None) -> Boilerplate:
        """What nearly all of the scope's conversations open with."""
        if (known := self._boilerplates.get(scope)) and time.monotonic() < known[0]:
            return known[1]
        if transaction is None:
            with self._catalog.read() as own:
                return self.boilerplate(scope, own)
        ids = [row[0] for row in transaction.rows(partial(ScopeRows, scope=scope)).sample(BOILERPLATE_SAMPLE)]
        # Of a conversation's episodes, the first.
        sample = sorted(transaction.episodes.by_ids(ids), key=lambda one: -one.first_message)
        openings = {one.conversation_id: one.user_turns[0] for one in sample if one.user_turns}
        found = Boilerplate.of(list(openings.values()))
        if len(sample) == BOILERPLATE_SAMPLE:
            self._boilerplates.put(scope, (time.monotonic() + BOILERPLATE_SECONDS, found))
        return found

    @contextmanager
    def searching(self, query: Query, scope: str, user: str | None) -> Iterator[Search]:
        """Embed the query, and then open the one read transaction in which it is searched.

        It starts over if the db's model turns out to be another, or if new lessons need their vectors.
        """
        space = self._last_space
        texts = [turn.text for turn in query.turns]
        may_embed_lessons = bool(texts)
        while True:
            turns = self.embed(texts, space) if space and texts else None
            with self._catalog.read() as transaction:
                transaction.begin_snapshot()
                state = transaction.rows(SearchRows).state(scope, user)
                lessons_wait = may_embed_lessons and state.has_unembedded_lessons
                if state.space_number != (space and space.number):
                    space = self._space(transaction, state.space_number)
                elif not lessons_wait:
                    view = ranker = None
                    if space:
                        name = (scope, space.number)
                        cached = self._scopes.get(name) or self._scopes.put(name, CachedScope(scope, space))
                        view = cached.view(transaction, state, self._catalog.database.is_postgres)
                        ranker = None if turns is None else Ranker(query, turns, view.statistics, space)
                    yield Search(transaction, state, view, ranker)
                    return
            if lessons_wait:
                self._embed_lessons(scope, user)
                may_embed_lessons = False

    def are_similar(self, query: Query, text: str) -> bool:
        """Whether a short text says the same as one of the query's turns."""
        vectors = self.embed([text, *(turn.text for turn in query.turns)], self._last_space)
        return bool((vectors[1:] @ vectors[0] >= self.similar_above).any())

    def embed(self, texts: Sequence[str], space: EmbeddingSpace | None = None) -> Vectors:
        """Unit vectors, comparable with `vectors`."""
        space = space or self._settled_space()
        if not texts:
            return np.empty((0, space.dimensions), np.float32)
        texts = [excerpt(text, LONGEST_TEXT_WORDS) for text in texts]
        return space.checked(self._embedder(space).embed_cached(texts))

    def vectors(self, episode_ids: Sequence[str]) -> dict[str, Vectors]:
        """The stored unit vectors of those episodes that exist. Loads no model."""
        with self._catalog.read() as transaction:
            stored = transaction.rows(IndexRows).vectors(episode_ids)
        return {episode_id: unit(np.frombuffer(vector, np.int8)) for episode_id, vector in stored.items()}

    @property
    def similar_above(self) -> float:
        """The cosine above which two situations are the same kind of case, for this db's model."""
        space = self._settled_space()
        return min(space.unrelated + space.gap, space.cosine_at(NEAR_COPY))

    # The embedding model

    def describe_model(self) -> str:
        """Try the model on one text, without making it the db's."""
        space = self._stored_space()
        embedder = self._embedder(space) if space else self._chosen or embedder_for()
        vectors = embedder.embed(["My parcel is late."])
        return f"{embedder.name} gives {(space.checked(vectors) if space else vectors).shape[1]} dimensions."

    def _space(self, transaction: Transaction, number: int | None) -> EmbeddingSpace | None:
        space = self._last_space
        if number is None:
            return None
        if space is None or space.number != number:
            space = EmbeddingSpace.model_validate(transaction.settings.get(SPACE_SETTING))
            self._last_space = space if self._fits(space) else None
        return space

    def _stored_space(self) -> EmbeddingSpace | None:
        with self._catalog.read() as transaction:
            return self._space(transaction, transaction.rows(IndexRows).space_number())

    def _settled_space(self) -> EmbeddingSpace:
        """The db's model. A db that has none yet gets this process's."""
        if space := self._stored_space():
            return space
        first = EmbeddingSpace.measure(self._chosen or embedder_for())
        return EmbeddingSpace.model_validate(self._catalog.settle(SPACE_SETTING, first.model_dump()))

    def _fits(self, space: EmbeddingSpace) -> bool:
        return self._chosen.name == space.model if self._chosen else not space.is_object

    def _embedder(self, space: EmbeddingSpace) -> Embedder:
        if self._fits(space):
            return self._chosen or embedder_for(space.model)
        has = f", and this process is set up with {self._chosen.name}" if self._chosen else ""
        keep = (
            "pass the same object as embeddings=, or on the command line --app package.module:memory"
            if space.is_object
            else "leave the embeddings setting out"
        )
        raise SetupError(
            f"The db at {self._catalog} is indexed with the embedding model {space.model}{has}. "
            f"To keep it, {keep}. To change it, run `episodes reindex`."
        )

    # Moving to another model. The new rows are written beside the old ones, and one setting makes the switch.
    # Other writers remove an episode's rows from every space, so a new row that exists is up to date.

    def reindex(self, embeddings: "Choice | None", on_progress: Progress | None = None) -> int:
        """Embed every episode again, then switch. None keeps the model. Returns the number of episodes."""
        embedder = embedder_for(embeddings) if embeddings is not None else self._chosen
        embedder = embedder or self._embedder(self._settled_space())
        report = on_progress or (lambda done, total: None)
        with self._catalog.database.lock("reindex", 0) as lease:
            if lease is None:
                raise SetupError(f"The db at {self._catalog} is being reindexed already. Wait for that run.")
            # Measured first: a model that cannot be loaded then changes nothing.
            space = EmbeddingSpace.measure(embedder)
            self._sweep(keep=self._catalog.settle(SPACE_SETTING, space.model_dump())["number"])
            # The second pass takes what arrived during the first, which leaves few for the switch.
            self._add_missing(space, embedder, report)
            self._add_missing(space, embedder, lambda done, total: None)
            count = self._switch(space, embedder)
            self._last_space = None
            self._chosen = embedder if self._chosen or embedder.is_object else None
            self._sweep(keep=space.number)
            report(count, count)
            return count

    def _add_missing(self, space: EmbeddingSpace, embedder: Embedder, report: Progress) -> None:
        with self._catalog.read() as transaction:
            total = transaction.episodes.count(Filters(scope=None))
        ids, done = [""], 0
        while True:
            with self._catalog.read() as transaction:
                ids = transaction.rows(IndexRows).episodes_after(ids[-1], REINDEX_BATCH, lacking=space.number)
                if not (episodes := transaction.episodes.by_ids(ids)):
                    return
            self._rewrite(episodes, space, embedder)
            report(min(done := done + len(ids), total), total)

    def _switch(self, space: EmbeddingSpace, embedder: Embedder) -> int:
        with self._catalog.write() as transaction:
            rows = transaction.rows(IndexRows).guard(alone=True)
            # Writers that never pause would put the switch off for ever, so they wait for these last few.
            while last := transaction.episodes.by_ids(rows.episodes_after("", SWEEP, lacking=space.number)):
                rows.insert([entry.row for entry in self._entries(last, space, embedder, transaction)])
            transaction.rows(LessonIndexRows).unembed()
            transaction.settings.put(SPACE_SETTING, space.model_dump())
            return transaction.episodes.count(Filters(scope=None))

    def _sweep(self, keep: int) -> None:
        """Delete the rows of other spaces, in transactions short enough for writers to get between."""
        while True:
            with self._catalog.write() as transaction:
                if not transaction.rows(IndexRows).guard(alone=True).remove_other_spaces(keep, SWEEP):
                    return
