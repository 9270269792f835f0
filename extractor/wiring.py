"""Everything behind one `EpisodeManager`, wired together. Nothing is opened, loaded or decided here."""

import functools
from typing import TYPE_CHECKING

from extractor.jobs.attempts import Attempts
from extractor.jobs.background import BackgroundExtraction
from extractor.jobs.checker import Checker
from extractor.jobs.foreground import ForegroundExtraction
from extractor.jobs.queues import queue_for
from extractor.jobs.worker import WorkerResources
from extractor.learning.consolidate import Consolidator
from extractor.learning.corrections import Corrections
from extractor.learning.feedback import Feedback
from extractor.learning.lesson_evidence import follow_episodes
from extractor.learning.lessons import Lessons
from extractor.learning.preferences import Preferences
from extractor.learning.tasks import TaskRecorder
from extractor.pipeline.accept.acceptor import Acceptor
from extractor.pipeline.commit.committer import Committer
from extractor.pipeline.commit.eraser import Eraser
from extractor.pipeline.commit.term_counts import follow_terms
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.run import Pipeline
from extractor.privacy.redact import Redaction
from extractor.recall.recaller import Recaller
from extractor.search import RecallIndex
from extractor.search.relevance import Relevance
from extractor.sharing import Sharer
from extractor.storage.republishing import mend_emptied_store
from extractor.transfer.adopting import Adopter
from extractor.transfer.importing import Importer

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings


class Wiring:
    """One of each component."""

    def __init__(
        self,
        configuration: Configuration,
        embeddings: "Embeddings | str | None",
        redaction: Redaction,
        concurrency: int,
    ) -> None:
        self.configuration = configuration
        self.redaction = redaction
        self.model = model = configuration.model
        self.catalog = catalog = configuration.catalog
        self.index = index = RecallIndex(catalog, embeddings)

        committer = Committer(catalog, index, followers=[follow_episodes, follow_terms])
        acceptor = Acceptor(catalog, committer, redaction)
        pipeline = Pipeline(catalog, configuration, committer, index.embed)
        self.eraser = Eraser(catalog, committer)
        catalog.on_first_use.append(self.eraser.finish_interrupted)
        catalog.store.inspect = functools.partial(mend_emptied_store, catalog)

        attempts = Attempts(catalog, pipeline, model.name)
        self.queue = queue_for(catalog)
        self.foreground = ForegroundExtraction(
            catalog, configuration, acceptor, pipeline, attempts, concurrency
        )
        resources = WorkerResources(catalog, configuration, attempts, self.queue, self.eraser, concurrency)
        self.background = BackgroundExtraction(acceptor, resources)
        self.checker = Checker(pipeline, index, embeddings)

        self.sharer = Sharer(catalog)
        relevance = Relevance(index)
        self.consolidator = Consolidator(catalog, index, model, redaction)
        self.lessons = Lessons(catalog, self.consolidator, relevance, redaction)
        self.preferences = Preferences(catalog, redaction)
        self.tasks = TaskRecorder(catalog, committer, redaction)
        self.corrections = Corrections(catalog, committer, configuration, redaction)
        self.feedback = Feedback(catalog, committer)
        self.adopter = Adopter(catalog, committer, configuration, redaction)
        self.importer = Importer(catalog, committer)
        self.recaller = Recaller(catalog, index, self.sharer, redaction, self.feedback.record_shown)
