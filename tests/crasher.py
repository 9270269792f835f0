"""Extracts one conversation, and kills itself at a chosen step: `python -m tests.crasher DB STEP`."""

import os
import signal
import sys

from extractor import EpisodeManager
from extractor.pipeline import run
from extractor.pipeline.accept.acceptor import Acceptor
from extractor.storage.episodes import EpisodeRows
from extractor.storage.store import LangGraphStore
from extractor.storage.transcripts import TranscriptRows
from tests.recall.cases import WordCounts
from tests.samples import PARCEL

STEPS = {
    "while accepting": (TranscriptRows, "add", "after"),
    "after accepting": (Acceptor, "accept", "after"),
    "during the model call": (run, "draft_episodes", "before"),
    "after the model call": (run, "draft_episodes", "after"),
    "inside the commit": (EpisodeRows, "add", "after"),
    "before publishing": (LangGraphStore, "apply", "before"),
    "before the outbox is cleared": (LangGraphStore, "apply", "after"),
}

if __name__ == "__main__":
    owner, name, when = STEPS[sys.argv[2]]
    original = getattr(owner, name)

    def die(*arguments, **keywords):
        if when == "after":
            original(*arguments, **keywords)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, die)
    memory = EpisodeManager("verbatim", db=sys.argv[1], embeddings=WordCounts(32))
    if not memory.status().pending:
        memory.submit(PARCEL, conversation_id="c1")
    memory.drain()
