"""What a db remembers of its embedding model, including what that model's cosines mean."""

import secrets
from functools import cache

import numpy as np
from numpy.typing import NDArray

from extractor.errors import SetupError
from extractor.recall.embedder import Embedder, Vectors
from extractor.records import Record
from extractor.storage.index_tables import CODE_BITS

# Each pair is one case in other words, and no two pairs are the same case.
PAIRS = (
    ("I can't sign in to my account", "The login page keeps rejecting my password"),
    ("You charged me twice this month", "There is a duplicate payment on my bill"),
    ("The shoes are too small, can I swap them?", "I'd like to exchange these trainers for a bigger size"),
    ("How do I stop my subscription?", "Please end my membership before it renews"),
    ("The wifi drops every few minutes", "My internet connection keeps cutting out"),
    ("The build fails after upgrading the compiler", "Our project no longer compiles on the new toolchain"),
    ("This database query is far too slow", "Help me speed up a SQL statement"),
    ("I don't understand how to add fractions", "Can you explain one half plus one third?"),
    ("Check my essay for grammar mistakes", "Could you proofread what I wrote?"),
    ("What can I cook tonight without meat?", "Suggest a vegetarian recipe for dinner"),
    ("My radiators stay cold", "The heating in the house has stopped working"),
    ("Someone hit my car and I want to claim", "How do I report a road accident to my insurer?"),
    ("How many vacation days do I have left?", "I want to know my remaining annual leave"),
    ("My dog has not eaten since Monday", "Our puppy refuses his food"),
    ("The phone battery drains in two hours", "My mobile will not hold its charge"),
    ("I deleted a folder by mistake", "Is there a way to restore lost files?"),
)

SAME_KIND = 1.0
NEAR_COPY = 0.9


class Space(Record):
    """An embedding model as the db knows it."""

    number: int
    """Marks the index rows that belong to this model. Random, so no cache outlives a db that is replaced."""
    model: str
    is_object: bool
    dimensions: int
    unrelated: float
    """The usual cosine of two unrelated requests."""
    gap: float
    """How much higher it is for the same request in other words."""
    centre: list[float]

    def checked(self, vectors: Vectors) -> Vectors:
        if vectors.shape[1] != self.dimensions:
            raise SetupError(
                f"The embedding model {self.model} gives {vectors.shape[1]} dimensions, and the db was "
                f"indexed with {self.dimensions}. Set the model up as before, or run `episodes reindex`."
            )
        return vectors

    def closeness(self, cosines: NDArray[np.float32]) -> NDArray[np.float32]:
        """Cosines on a scale that every model shares: 0 is unrelated, 1 a paraphrase."""
        return (cosines - np.float32(self.unrelated)) / np.float32(self.gap)

    @property
    def similar_above(self) -> float:
        return min(self.unrelated + SAME_KIND * self.gap, self.copy_above)

    @property
    def copy_above(self) -> float:
        return self.unrelated + NEAR_COPY * (1 - self.unrelated)

    def code(self, vector: Vectors) -> str:
        """A bit for each dimension. Some models keep all vectors on one side, so the centre is the zero."""
        bits = vector[:CODE_BITS] > np.array(self.centre, np.float32)
        return (bits.astype(np.uint8) + ord("0")).tobytes().decode().ljust(CODE_BITS, "0")


def measure(embedder: Embedder) -> Space:
    vectors = _embed_pairs(embedder) if embedder.is_object else _embed_pairs_by_name(embedder.name)
    cosines = vectors[0::2] @ vectors[1::2].T
    unrelated = cosines[~np.eye(len(PAIRS), dtype=bool)]
    gap = cosines.diagonal().mean() - unrelated.mean()
    chance = max(unrelated.std(), 0.002)
    if gap < 2 * chance:
        # The model cannot tell a paraphrase from chance, so only a cosine far above chance counts.
        gap = 5 * chance
    return Space(
        number=secrets.randbits(31),
        model=embedder.name,
        is_object=embedder.is_object,
        dimensions=vectors.shape[1],
        unrelated=float(unrelated.mean()),
        gap=float(gap),
        centre=[round(value, 4) for value in vectors.mean(axis=0)[:CODE_BITS].tolist()],
    )


def _embed_pairs(embedder: Embedder) -> Vectors:
    return embedder.embed([text for pair in PAIRS for text in pair])


@cache
def _embed_pairs_by_name(name: str) -> Vectors:
    return _embed_pairs(Embedder(name))
