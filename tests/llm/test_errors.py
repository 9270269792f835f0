"""Each error of a provider gets the right response, through that provider's real client."""

import dataclasses
import multiprocessing
import os
import threading
from datetime import timedelta

import pytest
from langchain_core import exceptions
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage, HumanMessage

from extractor import SetupError
from extractor.llm import pacing
from extractor.llm.diagnosis import without_echo
from extractor.llm.failures import AccountError, DeadlineError
from extractor.llm.meter import CostCap, Meter
from extractor.llm.model import Model
from extractor.recall.embedding import Embedder
from extractor.records import utc_now
from extractor.testing import ScriptedModel
from tests.llm.servers import Bedrock, Gemini
from tests.provider import MODEL, refusal, tokens_in
from tests.samples import PARCEL, PASSWORD, chat, records, wait_for, written

OPENAI = "openai:gpt-5.4-mini"
ANTHROPIC = "anthropic:claude-haiku-4-5"
OLLAMA = "ollama:qwen3"
BEDROCK = "bedrock_converse:us.anthropic.claude-haiku-4-5-20251001-v1:0"
GEMINI = "google_genai:gemini-2.5-flash"
LONG = chat(*["My parcel is late. " * 40, "I have sent another."] * 30)
NO_SUCH_MODEL = "The provided model identifier is invalid."

pytestmark = pytest.mark.usefixtures("no_backoff")


@pytest.mark.parametrize(
    ("name", "outage"),
    [
        (MODEL, refusal(498, "capacity_exceeded")),
        (MODEL, refusal(422)),
        (OPENAI, refusal(503)),
        (ANTHROPIC, refusal(529, type="overloaded_error")),
        (OLLAMA, (503, {"error": "server busy"}, {})),
        (BEDROCK, Bedrock.refusal(503, "ServiceUnavailableException", "Try later.")),
        (GEMINI, Gemini.refusal(503, "UNAVAILABLE", "The model is overloaded.")),
    ],
)
def test_a_short_outage_is_ridden_out_and_a_long_one_is_recovered_from(make, serve, name, outage):
    server = serve(name)
    memory = make(name)
    server.script = lambda number, _: outage if number < 2 else None
    assert memory.extract(PARCEL).status == "stored"

    server.script = lambda *_: outage
    assert f"HTTP {outage[0]}" in memory.extract(PASSWORD).reason

    server.script = None
    assert memory.extract(PASSWORD).status == "stored"


@pytest.mark.parametrize("name", [MODEL, OPENAI, ANTHROPIC, OLLAMA, BEDROCK, GEMINI])
def test_a_provider_that_is_down_is_named_as_unreachable(make, serve, name):
    serve(name).__exit__()
    assert "could not be reached" in make(name).extract(PARCEL).reason


@pytest.mark.parametrize(
    ("name", "refused", "advice"),
    [
        (MODEL, refusal(400, "blocked_api_access"), "billing"),
        (OPENAI, refusal(429, "insufficient_quota"), "billing"),
        (OPENAI, refusal(401, "invalid_api_key", "Incorrect API key provided: sk-1234"), "Check the key"),
        (ANTHROPIC, refusal(400, message="Your credit balance is too low to access the API."), "billing"),
        (ANTHROPIC, refusal(400, message="You have reached your specified API usage limits."), "billing"),
        (ANTHROPIC, refusal(401, type="authentication_error"), "Check the key"),
        (BEDROCK, Bedrock.refusal(403, "ExpiredTokenException", "The token is expired"), "Sign in again"),
        (BEDROCK, Bedrock.refusal(400, "ValidationException", NO_SUCH_MODEL), "another model"),
        (GEMINI, Gemini.refusal(400, "INVALID_ARGUMENT", "API key not valid."), "Check the key"),
    ],
)
def test_no_money_or_no_key_stops_the_run_and_leaves_the_rest_pending(make, serve, name, refused, advice):
    server = serve(name)
    server.script = lambda *_: refused
    memory = make(name)
    with pytest.raises(AccountError, match=advice):
        memory.extract(PARCEL)
    with pytest.raises(SetupError, match=advice):
        memory.extract_many(records(8))
    assert memory.status().pending == 9

    server.script = None
    assert memory.drain().stored == 9


def quota(name):
    message = "You are over your quota. Please retry in 0.02s."
    return Gemini.refusal(429, "RESOURCE_EXHAUSTED", message, violations=[{"quotaId": name}])


@pytest.mark.parametrize(
    ("name", "for_a_minute", "for_a_day"),
    [
        (GEMINI, quota("GenerateRequestsPerMinutePerProject"), quota("GenerateRequestsPerDayPerProject")),
        (
            BEDROCK,
            Bedrock.refusal(429, "ThrottlingException", "Too many tokens, please wait."),
            Bedrock.refusal(429, "ThrottlingException", "Too many tokens per day, please wait."),
        ),
    ],
)
def test_a_minutes_limit_is_waited_out_and_a_days_stops_the_run(
    make, serve, monkeypatch, name, for_a_minute, for_a_day
):
    monkeypatch.setattr("extractor.llm.diagnosis.USUAL_WAIT_SECONDS", 0.02)
    server = serve(name)
    server.script = lambda number, _: (for_a_minute, None, for_a_day)[number]
    memory = make(name, concurrency=1)
    done = memory.extract_many(records(3))

    assert (done.stored, done.pending, len(server.requests)) == (1, 2, 3)
    assert memory.status().paused_until > utc_now() + timedelta(minutes=30)


def test_bedrock_without_credentials_stops_the_run(make, serve, monkeypatch):
    serve(BEDROCK)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    for name in list(os.environ):
        if name.startswith(("AWS_CONTAINER_", "AWS_WEB_IDENTITY_", "AWS_BEARER_", "AWS_PROFILE")):
            monkeypatch.delenv(name)
    with pytest.raises(SetupError, match="no valid credentials"):
        make(BEDROCK).extract(PARCEL)


def test_a_missing_key_client_or_model_says_what_to_do(make, serve, monkeypatch, tmp_path):
    for provider in ("anthropic", "openai", "ollama"):
        serve(provider)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    advice = {
        ANTHROPIC: "ANTHROPIC_API_KEY",
        OPENAI: "OPENAI_API_KEY",
        "ollama:absent": "ollama pull absent",
        "cohere:command": "pip install langchain-cohere",
    }
    for name, words in advice.items():
        with pytest.raises(SetupError, match=words):
            make(name).extract(PARCEL)


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        (OPENAI, refusal(400, "context_length_exceeded")),
        (OPENAI, refusal(429, "rate_limit_exceeded", "Request too large on tokens per min: Limit 5000")),
        (ANTHROPIC, refusal(400, message="prompt is too long: 210000 tokens > 200000 maximum")),
        (ANTHROPIC, refusal(413, type="request_too_large")),
    ],
)
def test_a_request_that_is_too_large_is_split(make, serve, name, refused):
    server = serve(name)
    server.script = lambda _, request: refused if tokens_in(request) > 4_000 else None
    assert make(name).extract(LONG).status == "stored"
    assert server.statuses.count(200) > 1


@pytest.mark.parametrize(
    "refused",
    [
        refusal(429, "rate_limit_exceeded", "Request too large on output tokens per minute: Limit 1000"),
        refusal(400, message="`max_tokens` must be less than or equal to `1000`", param="max_tokens"),
    ],
)
def test_an_output_allowance_that_is_too_large_is_lowered_for_the_run(make, groq, refused):
    groq.script = lambda _, request: refused if request["max_tokens"] > 1000 else None
    assert make(MODEL, concurrency=1).extract_many(records(2)).stored == 2
    assert [request["max_tokens"] for request in groq.requests] == [2000, 1000, 1000]


@pytest.mark.parametrize("kind", ["ModelAPIError", "ModelTimeoutError", "ContextOverflowError"])
def test_a_standard_error_that_can_pass_is_retried_or_split(make, kind):
    assert make(ScriptedModel(getattr(exceptions, kind)("No."), written())).extract(LONG).status == "stored"


@pytest.mark.parametrize("kind", ["ModelAuthenticationError", "ModelPermissionDeniedError"])
def test_a_standard_error_about_the_key_stops_the_run(make, kind):
    with pytest.raises(AccountError):
        make(ScriptedModel(getattr(exceptions, kind)("No."))).extract(PARCEL)


def test_a_model_that_declines_is_not_asked_again(make):
    model = ScriptedModel(AIMessage("", response_metadata={"stop_reason": "refusal"}))
    assert "declined" in make(model).extract(PARCEL).reason
    assert len(model.requests) == 1


def test_the_cause_of_a_refusal_is_told(make, groq):
    groq.script = lambda *_: refusal(400, message="`reasoning_effort` is not supported with this model")
    reason = make(MODEL).extract(PARCEL).reason
    assert reason.endswith("(HTTP 400): `reasoning_effort` is not supported with this model")


@pytest.mark.parametrize(
    ("explanation", "shown"),
    [
        ("Invalid content: Ottoline Marsh lives in Brighton", "Invalid content: … in …"),
        ("Invalid value 'the rash came back' in messages", "Invalid value …"),
        ('Bad input {"content": "a rash"}', "Bad input …"),
        ("Invalid content Ottol", "Invalid content …"),
        ("Invalid content 我的包裹", "Invalid content …"),
        ("Invalid key gsk_8Hq2LmN4", "Invalid key …"),
        ("Flagged.\nOttoline wrote it.", "Flagged."),
        ("Ottoline", ""),
    ],
)
def test_an_echo_of_the_conversation_is_kept_out_of_the_cause(explanation, shown):
    assert without_echo(explanation, "I am Ottoline Marsh, who lives in Brighton.") == shown


def trickle(over):
    while not over.wait(0.02):
        yield b" "


def test_a_reply_that_trickles_is_given_up_at_the_deadline_and_counts_toward_the_cap(groq):
    over = threading.Event()
    groq.script = lambda *_: (200, trickle(over), {})
    model = Model(MODEL)
    model.profile = dataclasses.replace(model.profile, deadline=0.2)
    meter = Meter(cap=CostCap(1))
    before = set(threading.enumerate())
    with pytest.raises(DeadlineError):
        model.call([HumanMessage("Hello")], meter)
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("episodes-"):
            thread.join(30)
            assert not thread.is_alive()
    assert meter.cap.spent > 0


def test_a_first_reply_that_trickles_holds_up_no_other(make, groq, monkeypatch):
    monkeypatch.setattr(pacing, "FIRST_REPLY_SECONDS", 0.1)
    over = threading.Event()
    was_overtaken = threading.Event()

    def first_reply():
        yield from trickle(over)
        was_overtaken.set()  # This is never reached if the client hangs up at its deadline.

    def first_waits_for_the_rest(number, _):
        if number == 3:
            over.set()
        return (503, first_reply(), {}) if number == 0 else None

    groq.script = first_waits_for_the_rest
    assert make(MODEL).extract_many(records(4)).stored == 4
    assert was_overtaken.is_set()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_call(groq, monkeypatch):
    monkeypatch.setattr(pacing, "FIRST_REPLY_SECONDS", 600)
    over = threading.Event()
    groq.script = lambda number, _: None if number or over.wait(60) else refusal(400)
    model = Model(MODEL)
    question = ([HumanMessage("Hello")], Meter())
    parents_call = threading.Thread(target=model.call, args=question)
    parents_call.start()
    wait_for(lambda: groq.requests)

    child = multiprocessing.get_context("fork").Process(target=model.call, args=question, daemon=True)
    child.start()
    child.join(30)
    over.set()
    parents_call.join()
    assert child.exitcode == 0


class Service(DeterministicFakeEmbedding):
    """It takes `most` texts a request, and notes the size of each."""

    most: int
    sizes: list[int]

    def embed_documents(self, texts):
        self.sizes.append(len(texts))
        if len(texts) > self.most:
            raise ValueError(f"Too many: {texts}")
        return super().embed_documents(texts)


def test_an_embedder_that_takes_ten_texts_a_request_is_sent_fewer_from_then_on():
    service = Service(size=8, most=10, sizes=[])
    embedder = Embedder(service)
    texts = [f"text {number}" for number in range(32)]
    assert (embedder.embed(texts) == Embedder(DeterministicFakeEmbedding(size=8)).embed(texts)).all()

    service.sizes.clear()
    embedder.embed(texts)
    assert service.sizes == [8, 8, 8, 8]


def test_a_broken_embedder_costs_no_call_at_the_start_and_one_in_the_middle(make):
    service = Service(size=8, most=0, sizes=[])
    memory = make(embeddings=service, concurrency=1)
    with pytest.raises(SetupError, match="embedding model"):
        memory.extract_many(records(4))
    assert not memory.chat_model.requests

    service.most = 32
    assert memory.drain().stored == 4

    service.most = 0
    with pytest.raises(SetupError, match="embedding model"):
        memory.extract_many(records(8))
    assert len(memory.chat_model.requests) == 5
