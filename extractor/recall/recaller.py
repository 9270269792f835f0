"""One recall: a trip to the index, and then one read of the few episodes that are shown."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from extractor.privacy.redact import Redaction, Redactor
from extractor.recall import fixes, next_steps, query
from extractor.recall.alignment import Alignment, Present
from extractor.recall.entries import row_filter
from extractor.recall.history import recent_history
from extractor.recall.index import RecallIndex
from extractor.recall.knowledge import Knowledge
from extractor.recall.matches import Ranking
from extractor.recall.places import Places
from extractor.recall.question import Question
from extractor.recall.result import Recall, Viewing
from extractor.recall.searching import Search
from extractor.recall.shelf import Shelf
from extractor.recall.trails import Trail
from extractor.records import Filters
from extractor.records.episode import Hit
from extractor.sharing import DEFAULT_SHARING, Sharer
from extractor.storage.catalog import Catalog
from extractor.storage.standing import APPROVED_ONLY, Standing
from extractor.text.strings import elide

TURN_CHARACTERS = 4000
UPDATE_SECONDS = 0.25
"""How long a recall spends on the index rows of an older version, while there are any."""

OnShown = Callable[[Sequence[str], str, str, str | None], None]
"""Takes the ids of episodes, and the scope, conversation and user in which they were shown."""


@dataclass(frozen=True)
class _Findings:
    """What a trip to the index brings back."""

    standing: Standing
    filters: Filters
    rankings: list[tuple[Places, Ranking]]
    """One for the result's `episodes`, and one for its `warnings`."""
    likely_ids: list[str]
    trails: dict[str, Trail]
    """The steps of the best matches, by their episodes' ids."""
    recoveries: list[fixes.Recovery]


class Recaller:
    """Implements the manager's `recall`."""

    def __init__(
        self, catalog: Catalog, index: RecallIndex, sharer: Sharer, redaction: Redaction, on_shown: OnShown
    ) -> None:
        self._catalog = catalog
        self._index = index
        self._sharer = sharer
        self._knowledge = Knowledge(catalog, index, sharer)
        self._redaction = redaction
        self._on_shown = on_shown

    def recall(self, question: Question) -> Recall:
        self._catalog.store.prepare()
        asked, present = self._read(() if question.query is None else question.query)
        findings = self._search(question, asked, present.error)
        standing = findings.standing
        if standing.has_unpublished:
            # Whoever committed may have died before publishing.
            self._catalog.publish(wait=False)
        if standing.outdated_after is not None:
            self._index.update_outdated(UPDATE_SECONDS)
            findings = self._search(question, asked, present.error)

        _, examples = findings.rankings[0]
        alignment = Alignment(present, findings.trails, examples.neighbours)
        likely_steps = next_steps.likely_steps(alignment, examples.proven, findings.likely_ids)
        likely_failures = [] if findings.recoveries else next_steps.likely_failures(alignment)
        sharing = standing.sharing or DEFAULT_SHARING
        shelf = Shelf(self._catalog.store, self._sharer, sharing, findings.filters, question.user)
        tallies = [*findings.recoveries, *likely_failures, *likely_steps]
        shelf.load([*findings.likely_ids, *(tally.sources[0].episode_id for tally in tallies)])

        episodes, warnings = self._hits(question, asked, findings, shelf)
        hits = [*episodes, *warnings]
        ids = [hit.id for hit in hits]
        if question.record and question.filters.exclude_conversation:
            shown = [name for name in ids if shelf.shown(name)]
            self._on_shown(shown, question.scope, question.filters.exclude_conversation, question.user)
        preferences = self._knowledge.preferences(asked, question.scope, question.user, standing)
        return Recall(
            episodes=episodes,
            warnings=warnings,
            lessons=self._knowledge.lessons(asked, ids, question.scope, question.user, standing),
            preferences=[] if question.query is None else preferences,
            user=question.user,
            next_steps=next_steps.next_steps(likely_steps, shelf),
            fixes=fixes.fixes(findings.recoveries, shelf),
            cautions=next_steps.cautions(likely_failures, shelf),
            _viewing=Viewing(
                copies={hit.id: shelf.shown(hit.id) for hit in hits if hit.user not in (None, question.user)},
                reached={hit.id: alignment.reached(hit) for hit in episodes},
            ),
        )

    @property
    def approved_only(self) -> bool:
        with self._catalog.read() as transaction:
            return bool(transaction.settings.get(APPROVED_ONLY))

    def set_approved_only(self, is_on: bool) -> None:
        with self._catalog.write() as transaction:
            transaction.settings.put(APPROVED_ONLY, is_on)

    def _read(self, given: str | Iterable[object]) -> tuple[query.Query, Present]:
        """The user's turns are embedded, perhaps by a remote service, so they are redacted first."""
        history = recent_history(given)
        redactor = Redactor(self._redaction)

        def redact(text: str) -> str:
            return redactor.text(elide(text, TURN_CHARACTERS))

        return query.read(history.messages, history.numbers, redact), Present.of(history.messages, redact)

    def _search(
        self,
        question: Question,
        asked: query.Query,
        error: int,
        *,
        is_wide: bool = False,
        own_only: bool = False,
    ) -> _Findings:
        with self._index.searching(asked, question.scope, question.user, has_error=bool(error)) as search:
            standing = search.standing
            approved = True if standing.approved_only else question.filters.approved
            filters = question.filters.model_copy(update={"states": ("active",), "approved": approved})
            own_only = own_only or (standing.sharing == "none" and not question.is_an_inspection)
            owners = {None, question.user} if own_only else set()
            rank = Places.most_recent if question.query is None else Places.most_similar
            rankings = [
                (places, rank(places, search, owners, is_wide)) for places in question.places(filters)
            ]
            likely_ids = [name for places, ranking in rankings for name in places.likely_ids(ranking)]
            if is_wide or question.query is None:
                return _Findings(standing, filters, rankings, likely_ids, {}, [])
            judged = [
                name for places, ranking in rankings for name in list(ranking.neighbours)[: places.judged]
            ]
            trails = search.trails(list(dict.fromkeys([*judged, *likely_ids])))
            failing = search.having_error(error, row_filter(filters, owners=owners), fixes.CASES)
            recoveries = _recoveries(search, error, trails, failing) if failing else []
            return _Findings(standing, filters, rankings, likely_ids, trails, recoveries)

    def _hits(
        self, question: Question, asked: query.Query, findings: _Findings, shelf: Shelf
    ) -> list[list[Hit]]:
        """The result's `episodes` and `warnings`. It searches again if too many were missing or withheld."""
        accept = shelf.has if question.is_an_inspection else shelf.can_show
        found = [places.filled([], ranking, shelf, accept) for places, ranking in findings.rankings]
        is_short = any(
            len(hits) < places.count and ranking.may_go_on
            for hits, (places, ranking) in zip(found, findings.rankings, strict=True)
        )
        has_lost_some = shelf.has_gaps or shelf.refusals or question.query is None
        if is_short and has_lost_some and not shelf.has_given_up:
            found = _topped_up(found, self._search(question, asked, 0, is_wide=True), shelf, accept)
        if shelf.has_given_up and not question.is_an_inspection:
            # So many were withheld that the user's own episodes may lie behind them.
            own = self._search(question, asked, 0, is_wide=True, own_only=True)
            found = _topped_up(found, own, shelf, shelf.has)
        if question.user is None:
            # With no user named, records that no prompt will show still fill the places that are left.
            found = _topped_up(found, findings, shelf, shelf.has)
        if question.query is not None and not question.any_outcome:
            found[0].sort(key=lambda hit: hit.outcome != "success")
        return found


def _topped_up(
    found: list[list[Hit]], findings: _Findings, shelf: Shelf, accept: Callable[[str], bool]
) -> list[list[Hit]]:
    pairs = zip(found, findings.rankings, strict=True)
    return [places.filled(hits, ranking, shelf, accept) for hits, (places, ranking) in pairs]


def _recoveries(
    search: Search, error: int, similar: dict[str, Trail], failing: dict[str, bool]
) -> list[fixes.Recovery]:
    """Cases like this one come first, since their way past the error is the likeliest to fit."""
    ids = [name for name in similar if name in failing]
    return fixes.recoveries(error, search.trails(list(dict.fromkeys([*ids, *failing]))), failing)
