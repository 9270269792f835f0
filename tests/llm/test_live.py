"""The one test that reaches a real provider. It costs about a tenth of a cent."""

import os

import pytest

from tests.provider import MODEL
from tests.samples import PARCEL

KEY = os.environ.get("TEST_LIVE_GROQ_KEY")


@pytest.mark.skipif(not KEY, reason="it calls Groq itself: set TEST_LIVE_GROQ_KEY to run it")
def test_groq_writes_an_episode_that_is_recalled(make, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    memory = make(MODEL)
    report = memory.extract(PARCEL)

    assert report.status == "stored", report.reason
    assert report.episodes[0].outcome == "success"
    assert 0 < report.usage.cost < 0.01
    assert memory.recall("my parcel is late and has not arrived").episodes
