"""What listings and the review page ask of the catalog."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime

from extractor.privacy.redact import PLACEHOLDER
from extractor.records import Filters, Outcome, StoredEpisode, Transcript
from extractor.records.conversation import Conversation, Use
from extractor.records.filters import Awaiting, Cursor, Page
from extractor.records.knowledge import Lesson, TaskLog
from extractor.storage.catalog import Catalog
from extractor.storage.index_search import APPROVED_ONLY
from extractor.storage.sessions import SessionRows


class Browse:
    """The queries behind listings and the review page. Each call is one short transaction."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def scopes(self, limit: int) -> list[str]:
        with self._catalog.read() as transaction:
            return transaction.browsing.scopes(limit)

    def scopes_with(self, conversation_id: str) -> list[str]:
        with self._catalog.read() as transaction:
            return transaction.conversations.scopes_with(conversation_id)

    def stream(self, filters: Filters) -> Iterator[StoredEpisode]:
        """The matching episodes, newest first, read a page at a time."""
        return self._catalog.stream(lambda transaction, after: transaction.episodes.page(filters, after))

    def count(self, filters: Filters) -> int:
        with self._catalog.read() as transaction:
            return transaction.episodes.count(filters)

    def count_matches(self, filters: Filters, search: str, most: int) -> int:
        with self._catalog.read() as transaction:
            return transaction.browsing.count_matches(filters, search, most)

    def page(self, filters: Filters, search: str, cursor: Cursor | None, limit: int) -> Page:
        with self._catalog.read() as transaction:
            return transaction.browsing.page(filters, search, cursor, limit)

    def episodes(self, ids: Sequence[str]) -> list[StoredEpisode]:
        with self._catalog.read() as transaction:
            return transaction.episodes.by_ids(ids)

    def episodes_of(self, conversation: Conversation) -> list[StoredEpisode]:
        with self._catalog.read() as transaction:
            return transaction.episodes.of_conversation(conversation.key)

    def source_of(self, conversation: Conversation) -> Transcript | TaskLog | None:
        with self._catalog.read() as transaction:
            if transcript := transaction.transcripts.get(conversation.key):
                return transcript
            entries = transaction.tasks.entries(conversation.key)
        return TaskLog(id=conversation.id, scope=conversation.scope, entries=entries) if entries else None

    def lessons_citing(self, episode_id: str) -> list[Lesson]:
        with self._catalog.read() as transaction:
            return transaction.lessons.citing([episode_id])

    def uses_of(self, episode_id: str, limit: int) -> list[Use]:
        with self._catalog.read() as transaction:
            return transaction.uses.latest(episode_id, limit)

    def outcomes_by_day(self, scope: str) -> dict[tuple[date, Outcome], int]:
        with self._catalog.read() as transaction:
            return transaction.browsing.outcomes_by_day(scope)

    def by_usefulness(self, scope: str, *, best: bool, limit: int) -> list[StoredEpisode]:
        with self._catalog.read() as transaction:
            return transaction.browsing.by_usefulness(scope, best=best, limit=limit)

    def conversations_with(self, status: str, scope: str, offset: int, limit: int) -> list[Conversation]:
        with self._catalog.read() as transaction:
            return transaction.browsing.conversations_with(status, scope, offset, limit)

    def awaiting_review(self, scope: str) -> Awaiting:
        with self._catalog.read() as transaction:
            approved_only = bool(transaction.settings.get(APPROVED_ONLY))
            return transaction.browsing.awaiting_review(scope, approved_only=approved_only)

    def lessons_to_review(self, scope: str) -> list[Lesson]:
        """The lessons that no person has verified yet, newest first."""
        with self._catalog.read() as transaction:
            found = transaction.lessons.with_states(scope, ("hypothesis", "proposed"))
        return sorted(found, key=lambda lesson: lesson.recorded_at, reverse=True)

    def replaced_by(self, lesson: Lesson) -> list[Lesson]:
        """The earlier lessons that `lesson` takes the place of."""
        with self._catalog.read() as transaction:
            return list(filter(None, map(transaction.lessons.find, lesson.replaces)))

    def has_session_ended(self, digest: str) -> bool:
        with self._catalog.read() as transaction:
            return transaction.rows(SessionRows).has_ended(digest)

    def end_session(self, digest: str, expires_at: datetime) -> None:
        with self._catalog.write() as transaction:
            transaction.rows(SessionRows).end(digest, expires_at)


def new_placeholders(before: StoredEpisode, after: StoredEpisode) -> list[str]:
    """What redaction put into an edit, such as `[EMAIL_2]`, so that the editor can be told."""
    return sorted(_placeholders(after) - _placeholders(before))


def _placeholders(episode: StoredEpisode) -> set[str]:
    return {found[0] for found in PLACEHOLDER.finditer(episode.model_dump_json())}
