"""Which words belong to many users of a scope, and so to none of them."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from extractor.privacy.vocabulary import stem

EVERYONE = ""
"""The term that every owned episode has, so that its count is the number of users."""

MIN_USERS = 3
# A private word such as "dialysis" is shown only where most cases are about it, as at a kidney clinic.
MIN_USERS_OF_A_TRADE = 10
SHARE_OF_A_TRADE = 0.25


@functools.lru_cache(maxsize=20_000)
def term(word: str) -> str:
    """What is counted for a word that is given in lower case."""
    return stem(word) if word.isascii() and word.isalpha() else word


@dataclass(frozen=True)
class Crowd:
    """The terms that enough users have. Without any, only everyday words cross between users."""

    common: frozenset[str] = field(default_factory=frozenset)
    of_the_trade: frozenset[str] = field(default_factory=frozenset)

    @classmethod
    def from_counts(cls, users: Mapping[str, int]) -> "Crowd":
        """`users` says how many users have each term."""
        everyone = users.get(EVERYONE, 0)
        # Any three of a million users share many words. This asks for 8 of 1,000 and 250 of 1,000,000.
        enough = max(MIN_USERS, math.sqrt(everyone) / 4)
        most = max(MIN_USERS_OF_A_TRADE, everyone * SHARE_OF_A_TRADE)
        return cls(
            common=frozenset(name for name, count in users.items() if count >= enough),
            of_the_trade=frozenset(name for name, count in users.items() if count >= most),
        )
