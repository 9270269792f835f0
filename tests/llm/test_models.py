"""The real Groq SDK against a loopback server."""

import logging
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest

from extractor import SetupError
from extractor.llm import pacing
from extractor.llm.diagnosis import seconds
from extractor.llm.meter import Meter
from extractor.records import utc_now
from tests.llm.servers import OpenAI
from tests.provider import MODEL, refusal, tokens_in
from tests.samples import PARCEL, chat, on_disk, records

LONG = chat(
    *(text for n in range(60) for text in (f"Problem {n}: " + "more detail " * 40, "I have fixed it."))
)


def test_groq_is_called_deterministically_and_its_usage_is_counted_once(make, groq):
    memory = make(MODEL)
    usage = memory.extract(PARCEL).usage
    (request,) = groq.requests

    assert request["temperature"] < 1e-06
    assert request["model"] == "openai/gpt-oss-120b"
    assert "tools" not in request
    assert memory.chat_model.request_timeout
    assert (usage.calls, usage.input_tokens, usage.output_tokens) == (1, tokens_in(request), 100)
    assert usage.cost > 0
    assert memory.status().cost == usage.cost


@pytest.mark.parametrize(
    "hiccup",
    [
        refusal(429, "rate_limit_exceeded", "Please try again in 20ms."),
        refusal(498, "capacity_exceeded"),
        refusal(503),
        refusal(400, "tool_use_failed"),
        refusal(400, "json_validate_failed"),
    ],
)
def test_a_passing_error_is_retried(make, groq, no_backoff, hiccup):
    groq.script = lambda number, _: hiccup if number == 0 else None
    assert make(MODEL).extract(PARCEL).status == "stored"
    first, second = (request["max_tokens"] for request in groq.requests)
    assert (second > first) == (hiccup[1]["error"]["code"] == "json_validate_failed")


@pytest.mark.parametrize(
    "too_large",
    [refusal(413, "rate_limit_exceeded", "Limit 8000"), refusal(400, None, "Please reduce the length")],
)
def test_a_request_that_is_too_large_is_split(make, groq, too_large):
    groq.script = lambda _, request: too_large if tokens_in(request) > 4000 else None
    (episode,) = make(MODEL).extract(LONG).episodes
    assert (episode.first_message, episode.last_message) == (1, 120)
    assert groq.statuses.count(200) > 1


@pytest.mark.parametrize(
    "permanent",
    [refusal(401, "invalid_api_key"), refusal(400, "model_decommissioned"), refusal(404, "model_not_found")],
)
def test_a_permanent_error_stops_the_run_and_leaves_the_rest_pending(make, groq, permanent):
    groq.script = lambda *_: permanent
    memory = make(MODEL)
    with pytest.raises(SetupError, match=permanent[1]["error"]["code"]):
        memory.extract_many(records(30))
    assert len(groq.requests) <= 4
    assert memory.status().pending == 30

    groq.script = None
    assert memory.drain(due_only=True).stored == 30


def test_a_daily_limit_stops_the_run_and_says_when_to_come_back(make, groq):
    daily = refusal(429, "rate_limit_exceeded", "tokens per day (TPD). Please try again in 1h2m3s.")
    groq.script = lambda number, _: daily if number >= 2 else None
    memory = make(MODEL, concurrency=1)
    done = memory.extract_many(records(6))

    assert (done.stored, done.pending) == (2, 4)
    assert len(groq.requests) == 3
    assert "Come back at" in done.stopped
    assert memory.status().paused_until > utc_now() + timedelta(hours=1)


def test_the_providers_echo_is_neither_stored_nor_logged(make, groq, no_backoff, caplog, tmp_path):
    groq.script = lambda *_: refusal(400, "tool_use_failed", "ECHOED text", failed_generation="ECHOED text")
    caplog.set_level(logging.INFO)
    report = make(MODEL).extract(PARCEL)
    assert report.status == "failed"
    assert "tool_use_failed" in report.reason
    assert "ECHOED" not in report.reason + caplog.text
    assert not on_disk(tmp_path, "ECHOED")


def test_an_outage_fails_after_a_bounded_number_of_calls(make, groq, no_backoff):
    groq.script = lambda *_: refusal(500)
    assert "HTTP 500" in make(MODEL).extract(PARCEL).reason
    assert len(groq.requests) == 4


def test_without_a_key_extraction_names_both_ways_out_and_recall_works(make, monkeypatch):
    make("verbatim").extract(PARCEL)
    with OpenAI() as other_provider:
        for name, value in other_provider.environment.items():
            monkeypatch.setenv(name, value)
        memory = make(MODEL)
        for attempt in (lambda: memory.extract(PARCEL), memory.worker().start):
            with pytest.raises(SetupError, match=r"GROQ_API_KEY.*local.*--model verbatim on the"):
                attempt()
    assert not other_provider.requests
    assert memory.recall("my parcel is late").episodes


def test_a_cost_cap_is_never_passed_and_a_dry_run_calls_nothing(make, groq):
    memory = make(MODEL)
    estimate = memory.extract_many(records(20), dry_run=True)
    assert (estimate.pending, estimate.calls) == (20, 20)
    assert not groq.requests
    assert memory.status().pending == 0

    done = memory.extract_many(records(20), max_cost=estimate.cost / 2)
    assert 0 < done.cost <= estimate.cost / 2
    assert done.stored + done.pending == 20
    assert done.pending
    assert done.input_tokens / done.calls == pytest.approx(estimate.input_tokens / 20, rel=0.25)


def test_workers_that_share_a_key_are_rarely_refused(make, groq, tmp_path):
    groq.tpm = 900_000
    groq._level = 0
    managers = [make(MODEL, db=tmp_path / name) for name in "ab"]
    threads = [threading.Thread(target=memory.extract_many, args=(records(40),)) for memory in managers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [memory.count() for memory in managers] == [40, 40]
    assert groq.statuses.count(429) <= 12


@pytest.mark.parametrize(
    ("limits", "wait"), [({"requests_per_minute": 30}, 2), ({"tokens_per_minute": 6000}, 5)]
)
def test_given_limits_space_the_calls(monkeypatch, limits, wait):
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: 100.0))
    pacer = pacing.Pacer(**limits)
    pacer.settle(pacer.admit(900, 300, Meter()), 500, {})
    assert pacer._delay(900) == pytest.approx(wait)


@pytest.mark.parametrize(("text", "expected"), [("577ms", 0.577), ("1m26.4s", 86.4), ("7", 7), ("", 0)])
def test_waits_are_read(text, expected):
    assert seconds(text) == pytest.approx(expected)
