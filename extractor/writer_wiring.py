"""The components that write episodes, wired together. A recall needs none of them."""

from typing import TYPE_CHECKING

from extractor.jobs.attempts import Attempts
from extractor.jobs.background import BackgroundExtraction
from extractor.jobs.checker import Checker
from extractor.jobs.foreground import ForegroundExtraction
from extractor.jobs.queues import queue_for
from extractor.jobs.worker import WorkerResources
from extractor.learning.corrections import Corrections
from extractor.learning.tasks import TaskRecorder
from extractor.pipeline.accept.acceptor import Acceptor
from extractor.pipeline.commit.committer import Committer
from extractor.pipeline.commit.eraser import Eraser
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.run import Pipeline
from extractor.privacy.redact import Redaction
from extractor.search import RecallIndex
from extractor.transfer.adopting import Adopter
from extractor.transfer.importing import Importer

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings


class Writers:
    """Extraction, tasks, corrections and imports, for one `EpisodeManager`."""

    def __init__(
        self,
        configuration: Configuration,
        index: RecallIndex,
        committer: Committer,
        eraser: Eraser,
        embeddings: "Embeddings | str | None",
        redaction: Redaction,
        concurrency: int,
    ) -> None:
        catalog = configuration.catalog
        acceptor = Acceptor(catalog, committer, redaction)
        pipeline = Pipeline(catalog, configuration, committer, index.embed)
        attempts = Attempts(catalog, pipeline, configuration.model.name)
        self.queue = queue_for(catalog)
        self.foreground = ForegroundExtraction(
            catalog, configuration, acceptor, pipeline, attempts, concurrency
        )
        resources = WorkerResources(catalog, configuration, attempts, self.queue, eraser, concurrency)
        self.background = BackgroundExtraction(acceptor, resources)
        self.checker = Checker(pipeline, index, embeddings)

        self.tasks = TaskRecorder(catalog, committer, redaction)
        self.corrections = Corrections(catalog, committer, configuration, redaction)
        self.adopter = Adopter(catalog, committer, configuration, redaction)
        self.importer = Importer(catalog, committer)
