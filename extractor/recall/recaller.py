"""One recall: one search of the index, and then one read of the few episodes that are shown."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile

from extractor.errors import InputError
from extractor.llm.meter import estimate_tokens
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.candidates import find_candidates
from extractor.recall.index import RecallIndex, Search
from extractor.recall.next_steps import Precedents
from extractor.recall.query import Query, read_query, recent_messages
from extractor.recall.ranking import (
    EXAMPLES,
    NEIGHBOURS,
    UNCONFIRMED,
    WARNINGS,
    Match,
    Ranking,
    as_rows,
    newest_first,
)
from extractor.recall.result import Recall
from extractor.recall.selection import EpisodeCache, Reason, Selection, select
from extractor.recall.steps import missing_tools, without_tools
from extractor.recall.trails import Present
from extractor.records import Filters, Message, StoredEpisode
from extractor.records.episode import Hit
from extractor.records.knowledge import ALWAYS, Lesson, Preference
from extractor.records.moments import Miss
from extractor.sharing import DEFAULT_SHARING, Sharer, Sharing
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.index import LESSON, RowFilter, key
from extractor.storage.index_search import APPROVED_ONLY, SearchRows
from extractor.telemetry import memory_span, note_records
from extractor.text.strings import elide
from extractor.text.words import keywords

MAX_K = 200
TURN_CHARACTERS = 4000

# How many rows are ranked beyond those that get a place. Copies, withheld ones and near misses need the room.
CANDIDATES = 120
OWN_CASES = 10
CASES_WITH_AN_ERROR = 30

LESSONS = 2
LESSONS_READ = 6  # Some may not be shown to this user.
CASES_CHECKED = 5
PREFERENCES = 4
MISSES = 10

_FILTER_NAMES = {
    "user": "from_user",
    "outcomes": "outcome",
    "approved": "approved_only",
    "exclude_conversation": "conversation_id",
}
"""Fields of `Filters` that the caller of `recall` knows by another name."""
_NOT_CLOSE: Reason = ("cut_off", "It is not close enough to the request.")
_NO_PLACE: Reason = ("budget", "It is relevant, but better cases took every place that it could have had.")
_NO_TOKENS: Reason = ("budget", "It was found, but does not fit into the block's default number of tokens.")

OnShown = Callable[[Sequence[str], str, str, str | None], None]
"""Takes the ids of episodes and lessons, and the scope, conversation and user in which they were shown."""


def check_k(k: int) -> None:
    if k > MAX_K:
        raise InputError(f"k must be from 0 to {MAX_K}, not {k}.")


@dataclass(frozen=True)
class Question:
    """The arguments of `memory.recall`."""

    query: str | Iterable[object] | None
    """A text or messages. None asks for the most recent episodes."""
    filters: Filters
    k: int
    user: str | None
    proven_only: bool
    any_outcome: bool
    record: bool
    tools: Collection[str] | None = None
    explain: bool = False

    @property
    def scope(self) -> str:
        return self.filters.scope or ""


class _Findings:
    """All that a recall reads in its one search of the index."""

    def __init__(self, search: Search, question: Question, error: int) -> None:
        self.state = state = search.state
        self.sharing: Sharing = state.sharing or DEFAULT_SHARING
        approved = True if state.approved_only else question.filters.approved
        self.filters = question.filters.model_copy(update={"states": ("active",), "approved": approved})
        self.matches: list[Match] = []
        self.ranking: Ranking | None = None
        self.unfiltered: list[Match] = []
        self.lessons: dict[str, float] = {}

        view, ranker = search.view, search.ranker
        own = [key(None), key(question.user)]
        chosen = RowFilter.of(self.filters)
        if question.proven_only:
            chosen = chosen.narrowed("outcome", {*EXAMPLES, *WARNINGS} - {UNCONFIRMED})
        if self.sharing == "none":
            chosen = chosen.narrowed("user", own)
        count = CANDIDATES + 2 * question.k
        needed = zip((EXAMPLES, WARNINGS), NEIGHBOURS, strict=True)
        quotas = [(chosen.narrowed("outcome", outcomes), least + question.k) for outcomes, least in needed]
        if self.sharing == "strict" or question.query is None:
            # So many of the others may have nothing to show that the user's own would lie behind them.
            quotas.append((chosen.narrowed("user", own), OWN_CASES + question.k))
        if view and question.query is None:
            self.matches = newest_first(find_candidates(view.newest, chosen, count, quotas))
        elif view and ranker:
            latest = chosen.narrowed("occurred", view.statistics.latest_after, operator.gt)
            rows = find_candidates(partial(view.best, ranker), chosen, count, [*quotas, (latest, count // 4)])
            self.ranking = Ranking(ranker, rows, prefers_proven=not question.any_outcome)
            self.matches = self.ranking.matches
            if state.has_lessons:
                lessons = RowFilter().narrowed("outcome", [LESSON]).narrowed("user", own)
                lessons = lessons.narrowed("approved", [True]) if state.approved_only else lessons
                self.lessons = ranker.lessons(view.best(ranker, lessons, CANDIDATES))
            if question.explain:
                rows = view.best(ranker, RowFilter.of(Filters()), CANDIDATES)
                self.unfiltered = Ranking(ranker, rows, prefers_proven=False).matches
        near, scores = self.ranking.neighbours() if self.ranking else (as_rows([]), [])
        self.neighbours = dict(zip(near["episode_id"], scores, strict=True))
        with_error = view.newest(chosen, CASES_WITH_AN_ERROR, error) if view and error else near[:0]
        self.with_error = [match.id for match in newest_first(with_error)]
        self.trails = search.transaction.rows(SearchRows).trails(
            near["seq"].tolist() + with_error["seq"].tolist()
        )


class Recaller:
    """Implements the manager's `recall`."""

    def __init__(
        self, catalog: Catalog, index: RecallIndex, sharer: Sharer, redaction: Redaction, on_shown: OnShown
    ) -> None:
        self._catalog = catalog
        self._index = index
        self._sharer = sharer
        self._redaction = redaction
        self._on_shown = on_shown

    @property
    def approved_only(self) -> bool:
        with self._catalog.read() as transaction:
            return bool(transaction.settings.get(APPROVED_ONLY))

    def set_approved_only(self, is_on: bool) -> None:
        with self._catalog.write() as transaction:
            transaction.settings.put(APPROVED_ONLY, is_on)

    def recall(self, question: Question) -> Recall:
        conversation_id = question.filters.exclude_conversation
        with memory_span("search_memory", question.scope, conversation_id) as span:
            found = self._recall(question)
            scores = _scores(found)
            if question.record and conversation_id:
                shown = [*scores, *(lesson.id for lesson in found.lessons)]
                self._on_shown(shown, question.scope, conversation_id, question.user)
            if span.is_recording():
                others = [one.id for one in found.lessons] + [one.id for one in found.preferences]
                note_records(span, [*scores, *others], scores)
                span.set_attribute("episodes.prompt.tokens", estimate_tokens(found.as_prompt()))
            return found

    def _recall(self, question: Question) -> Recall:
        self._catalog.prepare_store()
        messages = recent_messages(() if question.query is None else question.query)
        redactor = Redactor(self._redaction)
        boilerplate = self._index.boilerplate(question.scope)

        def redact(text: str) -> str:
            return redactor.text(elide(text, TURN_CHARACTERS))

        # The turns are embedded, perhaps by a remote service, so they are redacted first.
        query = read_query(messages, lambda text: boilerplate.strip(redact(text)))
        present = Present.of(list(messages.values()), redact)
        with self._index.searching(query, question.scope, question.user) as search:
            findings = _Findings(search, question, present.error)
        if findings.state.has_unpublished:
            # Whoever committed may have died before publishing.
            self._catalog.publish(wait=False)

        said = _met_by_the_viewer(list(messages.values()))
        cache = EpisodeCache(
            self._catalog.store, findings.filters, self._sharer, findings.sharing, question.user, said
        )
        choose = partial(select, findings.matches, findings.ranking, cache, question.k, question.any_outcome)
        chosen = choose()
        precedents = Precedents(
            present,
            findings.trails,
            findings.neighbours,
            findings.with_error,
            tools=question.tools,
            at_hand=chosen.shown_whole,
        )
        # Until they are read, all are taken to be fit to show. Each one that is not makes room for another.
        while not cache.load([*chosen.shown_whole, *precedents.episode_ids], chosen.takeaways):
            chosen = choose()

        def hits(matches: Sequence[Match]) -> list[Hit]:
            why = findings.ranking.why if findings.ranking else lambda match: "It is recent."
            copies = [(match, cache.shown(match.id)) for match in matches]
            return [hit.model_copy(update={"score": m.score, "why": why(m)}) for m, hit in copies if hit]

        missing = cache.missing_tools(question.tools)
        found = Recall(
            episodes=hits(chosen.examples),
            warnings=hits(chosen.warnings),
            takeaways=[one for match in chosen.takeaways if (one := cache.takeaway(match, missing))],
            lessons=self._lessons(question, findings, chosen.shown_whole, said),
            preferences=self._preferences(question, query) if findings.state.has_preferences else [],
            user=question.user,
            next_steps=precedents.next_steps(cache.shown),
            fixes=precedents.fixes(cache.shown),
            cautions=precedents.cautions(cache.shown),
            sharing=findings.sharing,
            _reached={match.id: precedents.reached(match.id) for match in chosen.examples},
            _missing_tools=missing,
        )
        if question.explain:
            found.misses.extend(self._misses(question, findings, chosen, found))
        return found

    def _lessons(
        self, question: Question, findings: _Findings, recalled: Sequence[str], said: Sequence[str]
    ) -> list[Lesson]:
        """The pinned ones, and the best of those that cite a recalled episode or fit the request.

        A lesson from another user's task is found only through that task's episode.
        """
        if not findings.state.has_lessons:
            return []
        scores = findings.lessons
        fitting = sorted(scores, key=lambda name: -scores[name])[:LESSONS_READ]
        cited = [] if question.query is None else recalled
        with self._catalog.read() as transaction:
            found = transaction.rows(SearchRows).lessons(question.scope, fitting, cited)
            found = [pair for pair in found if _still_holds(pair[0], question, transaction)]
        merits = {one.id: (one.pinned, cites, scores.get(one.id, 0), one.recorded_at) for one, cites in found}
        states = ("verified",) if findings.state.approved_only else ("verified", "hypothesis")
        best = sorted((one for one, _ in found if one.state in states), key=lambda one: merits[one.id])[::-1]
        pinned = sum(lesson.pinned for lesson in best)
        # One at a time, since a copy of another user's lesson takes work.
        show = partial(self._sharer.show, question.user, sharing=findings.sharing, said=said)
        copies = (show(lessons=[lesson]).lessons[0] for lesson in best[: pinned + LESSONS_READ])
        return list(islice(filter(None, copies), pinned + LESSONS))

    def _preferences(self, question: Question, query: Query) -> list[Preference]:
        """Those that hold everywhere, and those whose context the user's request names or resembles."""
        if question.user is None or question.query is None:
            return []
        with self._catalog.read() as transaction:
            stored = transaction.preferences.of_owner(question.scope, question.user)
        said = keywords(" ".join(turn.text for turn in query.turns))

        def applies(context: str) -> bool:
            named = keywords(context)
            is_named = context.lower() == ALWAYS or len(named & said) > len(named) / 2
            return is_named or (bool(query.turns) and self._index.are_similar(query, context))

        current = [one for one in reversed(stored) if one.state == "current"]
        return [one for one in current if applies(one.context)][:PREFERENCES]

    def _misses(
        self, question: Question, findings: _Findings, chosen: Selection, found: Recall
    ) -> list[Miss]:
        """The episodes that came nearest to the prompt, best first."""
        ranked = findings.ranking.candidates if findings.ranking else []
        scores = {match.id: match.score or 0 for match in (*findings.unfiltered, *ranked)}
        reasons = {match.id: _NO_PLACE if match.is_relevant else _NOT_CLOSE for match in ranked}
        outside = [match.id for match in findings.unfiltered if match.is_relevant and match.id not in reasons]
        with self._catalog.read() as transaction:
            for episode in transaction.episodes.by_ids(outside[:MISSES]):
                reasons[episode.id] = _why_not_admitted(episode, question, findings)
        reasons |= chosen.passed_over
        reasons |= {match.id: _NO_TOKENS for match in (*chosen.examples, *chosen.warnings, *chosen.takeaways)}
        for name in _scores(found.shown()):
            del reasons[name]
        nearest = sorted(filter(scores.__contains__, reasons), key=lambda name: -scores[name])
        # A crowd of copies would otherwise hide every other reason.
        copies = [name for name in nearest if reasons[name][0] == "duplicate"][MISSES // 3 :]
        return [
            Miss(episode_id=name, score=scores[name], reason=reasons[name][0], detail=reasons[name][1])
            for name in [name for name in nearest if name not in copies][:MISSES]
        ]


def _scores(found: Recall) -> dict[str, float]:
    """Of the episodes that it tells of, by their ids."""
    scores = {hit.id: hit.score or 0.0 for hit in (*found.episodes, *found.warnings)}
    return scores | {takeaway.episode_id: takeaway.score or 0.0 for takeaway in found.takeaways}


def _still_holds(lesson: Lesson, question: Question, transaction: Transaction) -> bool:
    """Not one from cases of another policy version, nor a hypothesis that names a tool which has gone."""
    tools = question.tools if lesson.state == "hypothesis" else None
    version = Filters(scope=None, metadata=question.filters.metadata)
    is_checked = not lesson.pinned and (tools is not None or version.metadata)
    cases = transaction.episodes.by_ids(lesson.supporting[:CASES_CHECKED]) if is_checked else []
    is_of_version = not cases or lesson.origin == "task" or any(map(version.admit, cases))
    return is_of_version and without_tools(lesson.do, missing_tools(cases, tools)) == lesson.do


def _met_by_the_viewer(messages: Sequence[Message]) -> list[str]:
    """The user's turns and the results that the conversation ends on. Their words are no news to the user."""
    results = takewhile(lambda message: message.role == "tool", reversed(messages))
    met = [*(message for message in messages if message.role == "user"), *results]
    return [elide(message.content, TURN_CHARACTERS) for message in met]


def _why_not_admitted(episode: StoredEpisode, question: Question, findings: _Findings) -> Reason:
    if episode.state != "active":
        return "filter", f"It is {episode.state}."
    for name, value in findings.filters:
        if not Filters(scope=None).model_copy(update={name: value}).admit(episode):
            return "filter", f"The filter {_FILTER_NAMES.get(name, name)} leaves it out."
    if findings.sharing == "none" and episode.user not in (None, question.user):
        return "sharing", "It is another user's, and sharing is none."
    if question.proven_only and episode.outcome == "unknown":
        return "filter", "The filter proven_only leaves it out."
    return _NO_PLACE
