from contextlib import ExitStack, closing

import pytest
from huggingface_hub.constants import HF_HOME

from extractor import ConversationTracker, EpisodeMiddleware


def opener(kind, cleanup):
    defaults = {"timeout": 60, "worker": False}
    return lambda memory, **options: cleanup.enter_context(closing(kind(memory, **defaults | options)))


@pytest.fixture
def repo(monkeypatch, tmp_path):
    """A repository beside another, for hooks that keep their own files under `tmp_path` too."""
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    for name in ("shop/.git", "shop/src", "blog/.git"):
        (tmp_path / name).mkdir(parents=True)
    return tmp_path / "shop"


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
