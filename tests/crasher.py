"""Extracts one conversation, and kills itself at a chosen step: `python -m tests.crasher DB STEP`."""

import os
import signal
import sys

from extractor import EpisodeManager
from extractor.jobs import process
from extractor.jobs.intake import Intake
from extractor.storage.conversations import Conversations
from extractor.storage.episodes import Episodes
from extractor.storage.store import Store
from tests.samples import PARCEL

STEPS = {
    "while accepting": (Conversations, "put_transcript", "after"),
    "after accepting": (Intake, "submit", "after"),
    "during the model call": (process, "draft_episodes", "before"),
    "after the model call": (process, "draft_episodes", "after"),
    "inside the commit": (Episodes, "add", "after"),
    "before publishing": (Store, "apply", "before"),
    "before the outbox is cleared": (Store, "apply", "after"),
}

if __name__ == "__main__":
    owner, name, when = STEPS[sys.argv[2]]
    original = getattr(owner, name)

    def die(*arguments, **keywords):
        if when == "after":
            original(*arguments, **keywords)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, die)
    memory = EpisodeManager("verbatim", db=sys.argv[1])
    if not memory.status().pending:
        memory.submit(PARCEL, conversation_id="c1")
    memory.drain()
