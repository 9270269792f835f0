from contextlib import ExitStack, closing

import pytest

from extractor import ConversationTracker, EpisodeMiddleware


def opener(kind, cleanup):
    defaults = {"timeout": 60, "worker": False}
    return lambda memory, **options: cleanup.enter_context(closing(kind(memory, **defaults | options)))


@pytest.fixture
def attach(make):
    """Makes middleware, by default patient and without a worker, and closes it before its memory."""
    with ExitStack() as cleanup:
        yield opener(EpisodeMiddleware, cleanup)


@pytest.fixture
def track(make):
    """Makes trackers, by default patient and without a worker, and closes them before their memory."""
    with ExitStack() as cleanup:
        yield opener(ConversationTracker, cleanup)
