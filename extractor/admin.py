"""`memory.admin`: what the package's own command line and servers need beyond the public API."""

import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from extractor import arguments
from extractor.arguments import Listing
from extractor.browse import Browse
from extractor.llm.backends import profile_of
from extractor.llm.model import Model
from extractor.pipeline.accept.cleaning import as_said, redacted
from extractor.pipeline.commit.eraser import selection
from extractor.privacy.redact import Redactor
from extractor.records import Transcript
from extractor.records.conversation import LiveTurn
from extractor.records.knowledge import Consolidation
from extractor.records.report import Imported
from extractor.storage.backends import database_at
from extractor.wiring import Wiring

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

    from extractor.search.embedder import Vectors


class Admin:
    """Checks, upkeep and progress. It is not part of the public API, and may change in any release."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self.browse = Browse(wiring.catalog)
        self.sharer = wiring.sharer

    @property
    def location(self) -> str:
        """The db's folder, or its URL without the password."""
        return str(self._wiring.catalog)

    def is_at(self, location: str) -> bool:
        return str(database_at(location)) == self.location

    @property
    def model(self) -> Model:
        return self._wiring.model

    @property
    def concurrency(self) -> int:
        return self._wiring.writers.foreground.concurrency

    @concurrency.setter
    def concurrency(self, calls: int) -> None:
        self._wiring.writers.foreground.concurrency = calls
        self._wiring.writers.background.resources.concurrency = calls

    def check_database(self) -> None:
        with self._wiring.catalog.read() as transaction:
            transaction.outbox.has_untried()

    def check_store(self) -> None:
        self._wiring.catalog.store.open()

    def use_store(self, store: "BaseStore") -> None:
        """Publish to a deployment's store from now on. It does no I/O, and may be called at every turn."""
        self._wiring.catalog.store.hand_over(store)

    def submit_live(self, transcript: Transcript, wait: timedelta, turn: LiveTurn) -> None:
        """As `submit(append=True)`, for a running agent whose history may branch or have several users."""
        self._wiring.writers.background.submit(transcript, wait, append=True, live=turn)

    def record_shown(
        self, episode_ids: Sequence[str], scope: str, conversation_id: str, user: str | None
    ) -> None:
        """Note what was shown, for a caller that recalls with `record=False` and shows only some hits."""
        self._wiring.feedback.record_shown(episode_ids, scope, conversation_id, user)

    def check_recipe(self) -> None:
        """Raise if the db was set up with another store or schema."""
        self._wiring.configuration.checked_recipe()

    def workers(self) -> int:
        return self._wiring.writers.queue.workers()

    def keep_better_episodes(self) -> str | None:
        """If a larger model has written here, name it, and count what it wrote as unchanged from now on."""
        with self._wiring.catalog.read() as transaction:
            models = transaction.usage.models()
        better = next((name for name in models if not profile_of(name).is_small), None)
        self._wiring.writers.foreground.keeps_stale = better is not None
        return better

    def count_to_reprocess(self, where: Listing, force: bool) -> int:
        return self._wiring.writers.foreground.count_stale(arguments.to_filters(where, Listing), force)

    def count_to_forget(self, conversation_id: str | None, user: str | None, scope: str | None) -> int:
        chosen = selection(conversation_id, user, scope)
        with self._wiring.catalog.read() as transaction:
            return transaction.erasures.count(chosen)

    def chores(
        self, consolidate: bool, keep_transcripts: timedelta | None, keep_episodes: timedelta | None
    ) -> list[Callable[[], object]]:
        """The upkeep that a worker does from time to time: pruning, and writing lessons."""
        chores: list[Callable[[], object]] = []
        if keep_transcripts is not None or keep_episodes is not None:
            chores.append(
                lambda: self._wiring.eraser.prune(*arguments.to_cutoffs(keep_transcripts, keep_episodes))
            )
        if consolidate:
            chores.append(functools.partial(self._wiring.lessons.consolidate, scope=None))
        return chores

    def consolidate(self, scope: str | None, min_support: int, on_group: Callable[[], None]) -> Consolidation:
        return self._wiring.consolidator.run(scope, min_support, on_group)

    def import_from(self, path: str | os.PathLike[str], on_line: Callable[[], None]) -> Imported:
        return self._wiring.writers.importer.import_file(path, on_line)

    def reindex(self, embeddings: str, on_progress: Callable[[int, int], None]) -> int:
        return self._wiring.index.reindex(embeddings, on_progress)

    def redacted(self, transcript: Transcript) -> Transcript:
        """The transcript as it would be stored."""
        return redacted(as_said(transcript), Redactor(self._wiring.redaction))

    def embed(self, texts: Sequence[str]) -> "Vectors":
        return self._wiring.index.embed(texts)
