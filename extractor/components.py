"""The components behind one `EpisodeManager`, wired together. Nothing is opened or loaded here."""

from typing import TYPE_CHECKING

from extractor.jobs.service import Jobs
from extractor.learning.consolidate import Consolidator
from extractor.learning.corrections import Corrections
from extractor.learning.lessons import Lessons
from extractor.learning.lifecycle import lost_without, revise_lessons_citing
from extractor.learning.preferences import Preferences
from extractor.learning.tasks import TaskRecorder
from extractor.pipeline.accept.acceptor import Acceptor
from extractor.pipeline.accept.revisions import as_said, redacted
from extractor.pipeline.commit.committer import Committer
from extractor.pipeline.commit.eraser import Eraser
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.run import Pipeline
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.index import RecallIndex
from extractor.recall.recaller import Recaller
from extractor.records import Transcript
from extractor.sharing import Sharer
from extractor.transfer.adopting import Adopter
from extractor.transfer.exports import Importer

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings


class Components:
    """One of each. The package's own commands and servers may use them; they are not public API."""

    def __init__(
        self,
        configuration: Configuration,
        embeddings: "Embeddings | str | None",
        redaction: Redaction,
        concurrency: int,
    ) -> None:
        self.configuration = configuration
        self.catalog = catalog = configuration.catalog
        self.model = configuration.model
        self.redaction = redaction
        self.index = index = RecallIndex(catalog, embeddings)
        self.sharer = Sharer(catalog)

        self.committer = committer = Committer(catalog, index, revise_lessons_citing)
        self.eraser = Eraser(catalog, committer, lost_without)
        catalog.on_first_use.append(self.eraser.finish_interrupted)
        catalog.on_first_use.append(self.sharer.finish_upgrade)
        self.acceptor = acceptor = Acceptor(catalog, committer, redaction)
        self.pipeline = pipeline = Pipeline(catalog, configuration, committer, index.embed)

        self.consolidator = Consolidator(catalog, index, self.sharer, self.model, redaction)
        self.lessons = Lessons(catalog, index, self.consolidator, redaction)
        self.jobs = Jobs(pipeline, acceptor, self.eraser, self.lessons, concurrency=concurrency)
        self.preferences = Preferences(catalog, redaction)
        self.tasks = TaskRecorder(catalog, committer, index, redaction)
        self.corrections = Corrections(catalog, committer, configuration, redaction)

        self.recaller = Recaller(catalog, index, self.sharer, redaction, self.corrections.record_shown)
        self.adopter = Adopter(catalog, committer, configuration, redaction)
        self.importer = Importer(catalog, committer, acceptor)

    def redacted(self, transcript: Transcript) -> Transcript:
        """The transcript as it would be stored."""
        return redacted(as_said(transcript), Redactor(self.redaction))
