"""Everything behind one `EpisodeManager`, wired together. Nothing is opened or decided here."""

import functools
from typing import TYPE_CHECKING

from extractor.forking import ForkSafeLock
from extractor.learning.consolidate import Consolidator
from extractor.learning.feedback import Feedback
from extractor.learning.lesson_evidence import follow_episodes
from extractor.learning.lessons import Lessons
from extractor.learning.preferences import Preferences
from extractor.pipeline.commit.committer import Committer
from extractor.pipeline.commit.eraser import Eraser
from extractor.pipeline.commit.term_counts import follow_terms
from extractor.pipeline.configuration import Configuration
from extractor.privacy.redact import Redaction
from extractor.recall.recaller import Recaller
from extractor.search import RecallIndex
from extractor.search.relevance import Relevance
from extractor.sharing import Sharer
from extractor.storage.republishing import mend_emptied_store

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

    from extractor.writer_wiring import Writers


class Wiring:
    """One of each component."""

    def __init__(
        self,
        configuration: Configuration,
        embeddings: "Embeddings | str | None",
        redaction: Redaction,
        concurrency: int,
    ) -> None:
        catalog = configuration.catalog
        self.configuration = configuration
        self.catalog = catalog
        self.model = configuration.model
        self.redaction = redaction
        self.index = RecallIndex(catalog, embeddings)

        committer = Committer(catalog, self.index, followers=[follow_episodes, follow_terms])
        self.eraser = Eraser(catalog, committer)
        catalog.on_first_use.append(self.eraser.finish_interrupted)
        catalog.store.inspect = functools.partial(mend_emptied_store, catalog)

        self.sharer = Sharer(catalog)
        self.consolidator = Consolidator(catalog, self.index, self.model, redaction)
        self.lessons = Lessons(catalog, self.consolidator, Relevance(self.index), redaction)
        self.preferences = Preferences(catalog, redaction)
        self.feedback = Feedback(catalog, committer)
        self.recaller = Recaller(catalog, self.index, self.sharer, redaction, self.feedback.record_shown)

        self._committer = committer
        self._embeddings = embeddings
        self._concurrency = concurrency
        self._writers: Writers | None = None
        self._wiring_writers = ForkSafeLock()

    @property
    def writers(self) -> "Writers":
        """Imported on first use, which a hook that only recalls would otherwise pay for at every prompt."""
        from extractor.writer_wiring import Writers

        with self._wiring_writers:
            self._writers = self._writers or Writers(
                self.configuration,
                self.index,
                self._committer,
                self.eraser,
                self._embeddings,
                self.redaction,
                self._concurrency,
            )
            return self._writers
