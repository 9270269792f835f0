"""Read-only questions about a scope's episodes as a whole, for the review page and the HTTP API."""

import itertools
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, get_args

import orjson
from sqlalchemy import ColumnElement, Text, and_, bindparam, false, func, or_, select, tuple_, union

from extractor.errors import InputError
from extractor.records import Episode, EpisodeState, Filters, Outcome, Quote, Step, StoredEpisode, utc_now
from extractor.records.conversation import Conversation, conversation_key
from extractor.records.filters import Awaiting, Cursor, Page, phrase_pattern
from extractor.records.knowledge import Lesson
from extractor.storage.conversations import to_conversation
from extractor.storage.database import PAGE, Rows
from extractor.storage.episodes import conditions
from extractor.storage.learning import lessons
from extractor.storage.tables import conversations, episodes, uses
from extractor.text.strings import strings_in

MAX_SEARCH_WORDS = 12
_TERM = re.compile(r'["“„]([^"“”]+)["“”]|(\S+)')
_LARGEST_BATCH = 5_000
_TEXTS = ("content", "takeaway", "avoid", "user_turns")
_LABELS = ("id", "conversation_id", "user", "tags", "metadata")
_SEARCHED_IN_STEPS = ("text", "tool", "arguments", "result", "error")
_KEYS = sorted({name for model in (StoredEpisode, Episode, Step, Quote) for name in model.model_fields})
_MOST_KEYS_REMOVED = 4

# Each count is a range of the outcome index, which is faster than grouping by day.
_WITHIN = select(func.count()).where(
    episodes.c.scope == bindparam("scope"),
    or_(*(episodes.c.state == state for state in get_args(EpisodeState))),
    episodes.c.occurred_at.between(bindparam("since"), bindparam("until")),
)
_OUTCOMES_WITHIN = select(
    *(_WITHIN.where(episodes.c.outcome == name).scalar_subquery() for name in get_args(Outcome))
)


class BrowsingRows(Rows):
    """Searches and summaries over the episodes' table."""

    def scopes(self, limit: int) -> list[str]:
        named = union(select(conversations.c.scope).distinct(), select(lessons.c.scope))
        return list(self._connection.scalars(named.order_by("scope").limit(limit)))

    def latest_span(self, scope: str, days: int) -> tuple[date, date] | None:
        """The first and last day with an episode, within so many days of the latest that is not to come."""
        moment, within = episodes.c.occurred_at, episodes.c.scope == scope
        tomorrow = utc_now() + timedelta(days=1)
        if not (last := self._connection.scalar(select(func.max(moment)).where(within, moment < tomorrow))):
            return None
        since = datetime.fromordinal(max(1, last.toordinal() - days)).replace(tzinfo=UTC)
        first = self._connection.execute(select(func.min(moment)).where(within, moment >= since)).scalar_one()
        return first.date(), last.date()

    def outcomes_within(self, scope: str, first: date, last: date) -> dict[Outcome, int]:
        days = {
            "since": datetime.combine(first, time.min, UTC),
            "until": datetime.combine(last, time.max, UTC),
        }
        counts = self._connection.execute(_OUTCOMES_WITHIN, {"scope": scope, **days}).one()
        return {name: count for name, count in zip(get_args(Outcome), counts, strict=True) if count}

    def by_usefulness(self, scope: str, *, best: bool, limit: int) -> list[StoredEpisode]:
        score = episodes.c.usefulness
        query = select(episodes.c.record).where(episodes.c.scope == scope, score > 0 if best else score < 0)
        return self._records(StoredEpisode, query.order_by(score.desc() if best else score).limit(limit))

    def awaiting_review(self, scope: str, *, approved_only: bool) -> Awaiting:
        blocked = Filters(scope=scope, states=("active",), approved=False)
        return Awaiting(
            flagged=self._count(episodes, *conditions(Filters(scope=scope, states=("flagged",)))),
            lessons=self._count(lessons, *_unverified(scope)),
            unapproved=self._count(episodes, *conditions(blocked)) if approved_only else 0,
        )

    def lessons_to_review(self, scope: str) -> list[Lesson]:
        """Those that no person has verified yet, newest first."""
        found = self._records(Lesson, select(lessons.c.record).where(*_unverified(scope)))
        return sorted(found, key=lambda one: one.recorded_at, reverse=True)

    def conversations_with(self, status: str, scope: str, offset: int, limit: int) -> list[Conversation]:
        """Those with a reason come first, so that a setback is not lost among thousands that just wait."""
        column = conversations.c
        query = select(conversations).where(column.scope == scope, column.status == status)
        query = query.order_by(column.reason.is_(None), column.submitted_at.desc(), column.key)
        return [to_conversation(row) for row in self._connection.execute(query.offset(offset).limit(limit))]

    def count_matches(self, filters: Filters, search: str, most: int) -> int:
        """A search has to read the records, so the count stops at `most`."""
        if not search:
            some = select(episodes.c.scope).where(*self._narrowed(filters)).limit(most).subquery()
            return self._connection.execute(select(func.count()).select_from(some)).scalar_one()
        return sum(1 for _ in itertools.islice(self._matches(filters, search, None, most), most))

    def page(self, filters: Filters, search: str, cursor: Cursor | None, limit: int) -> Page:
        """Newest first. It reads the records and not the recall index, so it finds every state."""
        records = itertools.islice(self._matches(filters, search, cursor, limit + 1), limit + 1)
        found = [StoredEpisode.model_validate_json(record) for record in records]
        has_more = len(found) > limit
        is_rising = bool(cursor and cursor.towards_newer)
        shown = found[:limit][::-1] if is_rising else found[:limit]
        has_newer = has_more if is_rising else cursor is not None
        has_older = is_rising or has_more
        return Page(
            shown,
            Cursor(shown[0].occurred_at, shown[0].id, towards_newer=True) if shown and has_newer else None,
            Cursor(shown[-1].occurred_at, shown[-1].id) if shown and has_older else None,
        )

    def shown_in(self, conversation_key: str) -> list[StoredEpisode]:
        """The episodes that reached a conversation's prompts, in the order in which they did."""
        query = select(episodes.c.record).join(uses, uses.c.episode_id == episodes.c.id)
        query = query.where(uses.c.conversation_key == conversation_key)
        return self._records(StoredEpisode, query.order_by(uses.c.shown_at, episodes.c.id))

    def lessons_shown_in(self, conversation_key: str) -> list[Lesson]:
        query = select(lessons.c.record).join(uses, uses.c.episode_id == lessons.c.id).order_by(lessons.c.id)
        return self._records(Lesson, query.where(uses.c.conversation_key == conversation_key))

    def batch(self, filters: Filters, phrase: str | None, last: StoredEpisode | None) -> list[StoredEpisode]:
        """The next of a listing, for `Catalog.stream`."""
        cursor = Cursor(last.occurred_at, last.id) if last else None
        if phrase is None:
            return self.page(filters, "", cursor, PAGE).episodes
        return list(itertools.islice(self.matching(filters, phrase, cursor), PAGE))

    def matching(
        self, filters: Filters, phrase: str, cursor: Cursor | None = None
    ) -> Iterator[StoredEpisode]:
        """Those that have the phrase, or call a tool of that name, newest first."""
        pattern = phrase_pattern(phrase)
        for record in self._scan(self._candidates(filters, [phrase]), cursor, PAGE):
            if pattern.search(_text(record, _TEXTS)):
                yield StoredEpisode.model_validate_json(record)

    def _matches(self, filters: Filters, search: str, cursor: Cursor | None, size: int) -> Iterator[str]:
        terms = [term.lower() for term in _search_terms(search)]
        for record in self._scan(self._candidates(filters, _search_terms(search)), cursor, size):
            text = _text(record, _TEXTS + _LABELS).lower() if terms else ""
            if all(term in text for term in terms):
                yield record

    def _candidates(self, filters: Filters, terms: Sequence[str]) -> list[ColumnElement[bool]]:
        where = self._narrowed(filters)
        if terms:
            longest_words = [max(term.split(), key=len) for term in terms]
            # Postgres takes a bare LIKE for rare, and would read every record and not stop at a full page.
            where.append(func.coalesce(and_(*map(self._may_contain, longest_words)), false()))
        return where

    def _narrowed(self, filters: Filters) -> list[ColumnElement[bool]]:
        if filters.scope and filters.conversation_id:
            # The key implies the scope, and without the scope SQLite takes the key's index.
            key = conversation_key(filters.scope, filters.conversation_id)
            others = conditions(filters.model_copy(update={"scope": None}))
            return [episodes.c.conversation_key == key, *others]
        return conditions(filters)

    def _may_contain(self, word: str) -> ColumnElement[bool]:
        """A quick test on the JSON text, which passes too much."""
        # Both databases are made to ignore the case of ASCII only, which is several times faster.
        forms = {word} if word.isascii() else {word, word.lower(), word.capitalize(), word.upper()}
        record: ColumnElement[str] = episodes.c.record
        # Every record has the key "error". A word that is part of many keys is so short that it soon matches.
        keys = [key for key in _KEYS if word.lower() in key]
        for key in keys if len(keys) <= _MOST_KEYS_REMOVED else ():
            record = func.replace(record, f'"{key}":', "", type_=Text)
        test = record.collate("C").icontains if self._database.is_postgres else record.contains
        return or_(*(test(orjson.dumps(form).decode()[1:-1], autoescape=True) for form in sorted(forms)))

    def _scan(self, where: Sequence[ColumnElement[bool]], cursor: Cursor | None, size: int) -> Iterator[str]:
        place = (episodes.c.occurred_at, episodes.c.id)
        is_rising = bool(cursor and cursor.towards_newer)
        query = select(*place, episodes.c.record).where(*where)
        query = query.order_by(*(column if is_rising else column.desc() for column in place))
        last = (cursor.occurred_at, cursor.episode_id) if cursor else None
        while True:
            beyond = [] if last is None else [tuple_(*place) > last if is_rising else tuple_(*place) < last]
            rows = self._connection.execute(query.where(*beyond).limit(size)).all()
            yield from (row.record for row in rows)
            if len(rows) < size:
                return
            last = (rows[-1].occurred_at, rows[-1].id)
            size = min(size * 4, _LARGEST_BATCH)


def _unverified(scope: str) -> list[ColumnElement[bool]]:
    return [lessons.c.scope == scope, lessons.c.state.in_(("hypothesis", "proposed"))]


def _search_terms(search: str) -> list[str]:
    """Words, and phrases in straight or curly quotes."""
    terms = [" ".join((phrase or word).split()) for phrase, word in _TERM.findall(search)]
    if len(terms) > MAX_SEARCH_WORDS:
        raise InputError(f'search: use at most {MAX_SEARCH_WORDS} words. A "quoted phrase" counts as one.')
    return list(filter(None, terms))


def _text(record: str, names: Sequence[str]) -> str:
    """What these fields and the steps say. NUL, which no stored text has, keeps a phrase within one field."""
    fields: dict[str, Any] = orjson.loads(record)
    values = [fields.get(name) for name in names]
    values += [value for step in fields["steps"] for name in _SEARCHED_IN_STEPS if (value := step.get(name))]
    return "\0".join(" ".join(value.split()) for value in strings_in(values))
