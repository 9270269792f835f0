"""Which users' episodes have which terms, so that sharing can tell a common word from one person's."""

import functools
from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import BigInteger, Column, Index, Table, Text, select

from extractor.records import StoredEpisode
from extractor.records.base import digest
from extractor.storage.database import Rows
from extractor.storage.tables import episodes, metadata

SHARING = "sharing"
COPIES_DUE = "copies_due"
"""A setting: the db was upgraded, and some of its episodes have no masks for sharing yet."""

EXACT_UP_TO = 16
_HASHES = 2**60

term_owners = Table(
    "episode_term_owners",
    metadata,
    # Both are hashes, which include the scope.
    Column("term", BigInteger, primary_key=True),
    Column("owner", BigInteger, primary_key=True),
    Column("episode_id", Text, primary_key=True),
    Index("episode_term_owners_episode", "episode_id"),
    sqlite_with_rowid=False,
)

# Steps from each owner of a term to the next through the index, so that neither a million users nor one user
# with a million episodes takes more than EXACT_UP_TO steps.
_FIRST_OWNERS = """
WITH RECURSIVE asked(term) AS (VALUES {terms}),
walk(term, owner, position) AS (
    SELECT CAST(term AS BIGINT), CAST(-1 AS BIGINT), 0 FROM asked
    UNION ALL
    SELECT term, (
        SELECT following.owner FROM episode_term_owners AS following
        WHERE following.term = walk.term AND following.owner > walk.owner ORDER BY following.owner LIMIT 1
    ), position + 1
    FROM walk WHERE owner IS NOT NULL AND position < {limit}
)
SELECT term, max(position), max(owner) FROM walk WHERE owner >= 0 GROUP BY term
"""


class TermOwnerRows(Rows):
    """Which user has which term. A row belongs to one episode, and is removed with it."""

    def add(self, counted: Iterable[tuple[StoredEpisode, Collection[str]]]) -> None:
        rows = [
            {"term": term, "owner": _hash(episode.scope, episode.user), "episode_id": episode.id}
            for episode, terms in counted
            for term in {_hash(episode.scope, term) for term in terms}
        ]
        if rows:
            self._connection.execute(term_owners.insert(), rows)

    def remove(self, episode_ids: Sequence[str]) -> None:
        if episode_ids:
            self._remove(term_owners, term_owners.c.episode_id.in_(episode_ids))

    def users(self, scope: str, terms: Collection[str]) -> dict[str, int]:
        """How many users have each term that any has. Above EXACT_UP_TO it is off by about a quarter."""
        by_hash = {_hash(scope, term): term for term in terms}
        values = ", ".join(f"({number})" for number in by_hash)
        found = self._connection.exec_driver_sql(_FIRST_OWNERS.format(terms=values, limit=EXACT_UP_TO + 1))
        return {by_hash[term]: _estimate(count, last_owner) for term, count, last_owner in found}

    def owners_of(self, episode_ids: Collection[str]) -> dict[str, str | None]:
        query = select(episodes.c.id, episodes.c.user).where(episodes.c.id.in_(episode_ids))
        return dict(self._connection.execute(query).all())


@functools.lru_cache(maxsize=20_000)
def _hash(scope: str, text: str | None) -> int:
    return int(digest(scope, text)[:15], 16)


def _estimate(count: int, last_owner: int) -> int:
    """Hashes are spread evenly, so how far the first few reach says how many there are."""
    return count if count <= EXACT_UP_TO else max(count, (count - 1) * _HASHES // (last_owner + 1))
