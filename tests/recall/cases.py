"""A help desk's chats, a quick embedding model, and helpers for the tests of recall."""

import re
import zlib
from datetime import UTC, datetime, timedelta

import numpy as np
from langchain_core.embeddings import Embeddings

from tests.samples import chat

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


def remember(memory, name, said, reply="I have looked into it.", days_ago=0, tags=(), **about):
    """Extract a short chat that went well, with `name` as its conversation's id. Returns its episode."""
    about = {"outcome": "success", "ended_at": NOON - timedelta(days=days_ago)} | about
    (episode,) = memory.extract(chat(said, reply), conversation_id=name, **about).episodes
    return memory.update(episode.id, tags=tags) if tags else episode


def remember_the_desk(memory, names=DESK):
    return {name: remember(memory, name, *DESK[name]) for name in names}


def names(records):
    return [record.conversation_id for record in records]


def find(memory, asked, k=10, **options):
    """The conversations of the relevant episodes, best first, whatever their outcome."""
    return names(memory.recall(asked, k=k, any_outcome=True, **options).episodes)
