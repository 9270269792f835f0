"""The catalog's tables, as one transaction sees them."""

from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from extractor.storage.browsing import BrowsingRows
from extractor.storage.conversations import ConversationRows, QueueRows
from extractor.storage.database import Database
from extractor.storage.episodes import EPISODES, EpisodeRows
from extractor.storage.erasures import ErasureRows
from extractor.storage.lessons import LESSONS, LessonRows
from extractor.storage.outbox import OutboxRows, PublishedRows
from extractor.storage.preferences import PREFERENCES, PreferenceRows
from extractor.storage.settings import SettingRows
from extractor.storage.tombstones import TombstoneRows
from extractor.storage.transcripts import TaskRows, TranscriptRows
from extractor.storage.usage import UsageRows
from extractor.storage.uses import UseRows

Table = TypeVar("Table")


class Transaction:
    """The way to each table. It is valid only inside the `with` block that gave it."""

    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self._connection = connection
        self.outbox = OutboxRows(database, connection)
        self.conversations = ConversationRows(database, connection)
        self.episodes = EpisodeRows(database, connection, self.outbox)
        self.lessons = LessonRows(database, connection, self.outbox)
        self.preferences = PreferenceRows(database, connection, self.outbox)
        self.transcripts = TranscriptRows(database, connection)
        self.tasks = TaskRows(database, connection)
        self.queue = QueueRows(database, connection)
        self.uses = UseRows(database, connection)
        self.usage = UsageRows(database, connection)
        self.tombstones = TombstoneRows(database, connection)
        self.erasures = ErasureRows(database, connection)
        self.settings = SettingRows(database, connection)
        self.browsing = BrowsingRows(database, connection)

    def rows(self, kind: Callable[[Database, Connection], Table]) -> Table:
        """A table that only one feature uses, such as `rows(IndexRows)`."""
        return kind(self._database, self._connection)

    def collection(self, name: str) -> PublishedRows:
        return {EPISODES: self.episodes, LESSONS: self.lessons, PREFERENCES: self.preferences}[name]

    def begin_snapshot(self) -> None:
        """Make the following reads see one moment. It must be a read's first call."""
        self._database.begin_snapshot(self._connection)
