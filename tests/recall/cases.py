"""Episodes, conversations and small embedding models for the search tests."""

import re
import zlib
from datetime import UTC, datetime

import numpy as np
from langchain_core.embeddings import Embeddings

from extractor.pipeline.commit.committer import Change, Committer
from extractor.recall.index import RecallIndex
from extractor.records import Filters, Message, Step, StoredEpisode
from extractor.storage.catalog import Catalog, database_at

NOON = datetime(2026, 3, 10, 12, tzinfo=UTC)

DESK = {
    "parcel": ("My parcel was due on Monday and it still has not turned up.", "What is the tracking number?"),
    "invoice": ("Could you resend the March invoice with our VAT number on it?", "Which billing address?"),
    "printer": ("The office printer jams on every second page.", "Have you cleaned the paper rollers?"),
    "locked": ("I am locked out after typing the wrong passcode.", "Shall I send a recovery link?"),
    "allergy": ("Does the almond cake contain gluten? My son is coeliac.", "It is baked without flour."),
}
REWORDED = {
    "parcel": "I'm still waiting for a delivery that should have come days ago",
    "invoice": "Our accountant needs last month's bill again, showing the tax id",
    "printer": "paper keeps getting stuck when I print",
    "locked": "too many bad password attempts and now I can't get in",
    "allergy": "is there any wheat in your desserts?",
}
UNRELATED = [
    "What is the capital of Peru?",
    "Write me a poem about the sea",
    "I would like to book a table for four tonight",
    "How do I reverse a linked list in Rust?",
    "I want to cancel my gym membership",
]


class WordCounts(Embeddings):
    """A quick model in which texts are as similar as their words. `embedded` lists the texts it got."""

    def __init__(self, size=256):
        self.size = size
        self.embedded = []

    def embed_documents(self, texts):
        self.embedded += texts
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        vector = np.zeros(self.size)
        for word in re.findall(r"\w+", text.lower()):
            vector += np.random.default_rng(zlib.crc32(word.encode())).standard_normal(self.size)
        return vector / max(np.linalg.norm(vector), 1)


def episode(name, said, reply="I have looked into it.", **fields):
    defaults = {
        "id": name,
        "conversation_id": f"chat-{name}",
        "scope": "default",
        "content": {"observation": said, "action": reply, "result": "Settled."},
        "user_turns": [said],
        "steps": [Step(message=2, kind="reply", text=reply)],
        "occurred_at": NOON,
        "recorded_at": NOON,
        "model": "verbatim",
        "recipe": "test",
    }
    return StoredEpisode(**defaults | fields)


def desk():
    """The five episodes of a help desk, each with its key in `DESK` as its id."""
    return [episode(name, *turns) for name, turns in DESK.items()]


def chat(*turns):
    """Messages that alternate between the user, who speaks first, and the assistant."""
    return [Message(role=("user", "assistant")[at % 2], content=turn) for at, turn in enumerate(turns)]


class IndexedCatalog:
    """A catalog with its index, as one process has them."""

    def __init__(self, location, embeddings=None):
        self.database = database_at(location)
        self.catalog = Catalog(self.database)
        self.index = RecallIndex(self.catalog, embeddings)

    def add(self, *episodes, entries=None):
        self._apply(Change(added=episodes), entries or self.index.prepare(episodes))

    def change(self, *episodes, reworded=False):
        self._apply(Change(changed=episodes), self.index.prepare(episodes) if reworded else ())

    def remove(self, *episodes):
        self._apply(Change(removed=episodes), ())

    def _apply(self, change, entries):
        with self.catalog.write(publish=False) as transaction:
            Committer(self.catalog, self.index).apply(transaction, change, entries)

    def search(self, asked, limit=10, **filters):
        return self.index.search(chat(asked) if isinstance(asked, str) else asked, Filters(**filters), limit)

    def find(self, asked, limit=10, **filters):
        return [match.episode_id for match in self.search(asked, limit, **filters)]
