"""Each model gets a request that its provider accepts."""

import datetime
import enum
import json
import re
from typing import Literal

import jsonschema
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.caches import InMemoryCache
from langchain_core.globals import set_llm_cache
from langchain_core.language_models import FakeListChatModel
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, HttpUrl, create_model

from extractor import SetupError
from extractor.llm import providers
from extractor.llm.schemas import as_declared, inlined, list_answer, strict_schema
from tests.provider import MODEL, answer, refusal, strict_mode_objection
from tests.samples import PARCEL, chat, records, written


def form_of(request):
    if request.get("tools"):
        return "tool"
    is_strict = request.get("response_format") or request.get("format") or request.get("output_config")
    return "strict" if is_strict else "text"


def output_limit(request):
    options = request.get("options", {})
    return request.get("max_tokens") or request.get("max_completion_tokens") or options.get("num_predict")


def case_with(kind):
    return create_model("Case", observation=(str, ...), detail=(kind, ...))


@pytest.mark.parametrize(
    ("name", "form", "has_temperature"),
    [
        (MODEL, "strict", True),
        ("groq:llama-3.3-70b-versatile", "tool", True),
        ("openai:gpt-4.1-mini", "strict", True),
        ("openai:gpt-5.6-luna", "strict", False),
        ("openai:gpt-6-luna", "strict", False),
        ("openai:gpt-5.5-pro", "strict", False),
        ("openai:gpt-9-unheard-of", "tool", False),
        ("azure_openai:gpt-5.6-luna", "strict", False),
        ("azure_openai:gpt-4.1-mini", "strict", True),
        ("anthropic:claude-haiku-4-5", "strict", True),
        ("anthropic:claude-haiku-5-5", "tool", False),
        ("anthropic:claude-sonnet-5-6", "strict", False),
        ("anthropic:claude-unheard-of", "tool", False),
        ("ollama:gemma3", "strict", True),
    ],
)
def test_a_model_given_by_name_works_on_the_first_call(make, serve, name, form, has_temperature):
    server = serve(name)
    report = make(name).extract(PARCEL)
    (request,) = server.requests

    assert report.status == "stored"
    assert report.usage.output_tokens == 100
    assert form_of(request) == form
    assert ("temperature" in request.get("options", request)) == has_temperature
    assert 2_000 <= output_limit(request) <= 4_000


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        (MODEL, ["tool"]),
        ("openai:gpt-5.6-luna", ["tool", "text"]),
        ("openai:gpt-6-luna", ["tool"]),
        ("anthropic:claude-sonnet-5-6", ["tool"]),
        ("anthropic:claude-fable-5-1", ["tool", "text"]),
        ("ollama:qwen3", ["tool"]),
        ("ollama:gemma3", ["tool", "text"]),
    ],
)
def test_a_schema_with_free_keys_takes_a_plainer_form(make, serve, name, forms):
    server = serve(name)
    assert make(name, schema=case_with(dict[str, str])).extract(PARCEL).status == "stored"
    assert list(map(form_of, server.requests)) == forms


def test_the_conversation_is_sent_without_langmems_banner(make, groq):
    make(MODEL).extract(PARCEL)
    assert re.search(r"<conversation>\n[^=]*\[1\] user: My parcel", groq.sent)


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        ("bedrock_converse:us.anthropic.claude-haiku-4-5-20251001-v1:0", {"any": {}}),
        ("bedrock_converse:openai.gpt-oss-120b-1:0", None),
        ("bedrock:us.meta.llama3-3-70b-instruct-v1:0", {"auto": {}}),
    ],
)
def test_a_bedrock_model_gets_the_tool_choice_that_it_has(make, serve, name, choice):
    server = serve(name)
    assert make(name).extract(PARCEL).status == "stored"
    (request,) = server.requests
    assert request["toolConfig"].get("toolChoice") == choice
    assert request["inferenceConfig"]["maxTokens"] == 4_000


def test_a_gemini_client_that_is_closed_with_any_copy_of_its_model_stays_open(make, serve, monkeypatch):
    server = serve("google_genai")
    monkeypatch.setattr(ChatGoogleGenerativeAI, "__del__", lambda chat: chat.client.close(), raising=False)
    assert make("google_genai:gemini-2.5-flash", concurrency=1).extract_many(records(2)).stored == 2
    assert server.requests[1]["generationConfig"]["maxOutputTokens"] == 4_000


def test_an_anthropic_client_without_an_http_client_field_is_not_given_one(monkeypatch):
    class Earlier(ChatAnthropic):
        pass

    del Earlier.__pydantic_fields__["http_client"]
    monkeypatch.setattr("langchain_anthropic.ChatAnthropic", Earlier)
    assert "http_client" not in providers._client_options("anthropic:claude-haiku-4-5")


@pytest.mark.parametrize(
    ("message", "generation", "asked"),
    [
        ("The JSON does not match the expected schema.", '{"cases": []}', ["strict", "tool"]),
        ("Failed to validate JSON.", "", ["strict", "strict with more room", "tool with more room"]),
    ],
)
def test_strict_decoding_that_fails_without_being_cut_off_gives_way_to_a_tool(
    make, groq, message, generation, asked
):
    refused = refusal(400, "json_validate_failed", message, failed_generation=generation)
    groq.script = lambda number, request: refused if number < 3 and form_of(request) == "strict" else None
    memory = make(MODEL)
    assert memory.extract(PARCEL).status == "stored"
    assert [form_of(r) + " with more room" * (output_limit(r) > 2_000) for r in groq.requests] == asked

    groq.script = None
    memory.extract(chat("My lamp broke.", "I have sent another."))
    assert form_of(groq.requests[-1]) == "strict"


def test_a_refused_form_is_stepped_down_from_once_for_the_run(make, groq):
    groq.script = lambda _, request: refusal(400) if form_of(request) != "text" else None
    assert make(MODEL, concurrency=1).extract_many(records(3)).stored == 3
    assert list(map(form_of, groq.requests)) == ["strict", "tool", "text", "text", "text"]


def test_one_refused_conversation_does_not_lower_the_form_for_the_others(make, groq):
    groq.script = lambda _, request: refusal(400) if "poison" in str(request["messages"]) else None
    memory = make(MODEL)
    chats = [chat("poison ivy", "Wash it."), PARCEL, chat("poison oak", "Wash it.")]

    assert [memory.extract(messages).status for messages in chats] == ["failed", "stored", "failed"]
    assert list(map(form_of, groq.requests)) == ["strict", "tool", "text", "strict", "strict"]


def test_a_temperature_that_the_profile_allows_and_the_provider_refuses_is_dropped(make, serve):
    server = serve("openai")
    assert make("openai:served-by-a-gateway", concurrency=1).extract_many(records(2)).stored == 2
    assert server.statuses == [400, 200, 200]


def test_a_temperature_on_the_users_own_model_is_a_set_up_error(make, serve):
    serve("openai")
    with pytest.raises(SetupError, match="without a temperature"):
        make(ChatOpenAI(model="gpt-6-luna", temperature=0)).extract(PARCEL)


def test_the_users_own_model_keeps_its_output_limit_unless_a_cap_needs_ours(make, serve):
    server = serve("anthropic")
    memory = make(ChatAnthropic(model="claude-haiku-4-5", max_tokens=9_000))
    memory.extract(PARCEL)
    memory.extract_many(records(1), max_cost=1)
    assert list(map(output_limit, server.requests)) == [9_000, 4_000]


def test_a_cap_holds_when_every_reply_is_cut_off_at_its_limit(make, serve):
    server = serve("openai")

    def use_it_all(_, request):
        used = {"prompt_tokens": 500, "completion_tokens": output_limit(request), "total_tokens": 0}
        reply = server.reply(request, '{"episodes": [', used)
        reply["choices"][0]["finish_reason"] = "length"
        return 200, reply, {}

    server.script = use_it_all
    done = make("openai:gpt-5.4-mini").extract_many(records(20), max_cost=0.15)
    assert 0 < done.cost <= 0.15
    assert done.output_tokens == sum(map(output_limit, server.requests))


@pytest.mark.parametrize("own", [None, {}, {"num_ctx": 4096}])
def test_ollama_is_never_sent_more_than_its_context(make, serve, own):
    server = serve("ollama")
    memory = make("ollama:qwen3" if own is None else ChatOllama(model="qwen3", **own))
    report = memory.extract(chat(*["My parcel is late. " * 60, "I have sent another."] * 40))

    assert report.status == "stored"
    assert len(server.requests) > 1
    assert server.cut == 0


@pytest.mark.parametrize("names", [("groq:openai/gpt-oss-20b", MODEL), ("ollama:qwen3", "ollama:gemma3")])
def test_a_hosts_cache_is_neither_read_nor_written(make, serve, names):
    server = serve(names[0])
    cache = InMemoryCache()
    set_llm_cache(cache)
    try:
        make(names[0]).extract(PARCEL)
        make(names[1]).reprocess()
    finally:
        set_llm_cache(None)
    assert [request["model"] for request in server.requests] == [name.partition(":")[2] for name in names]
    assert not cache._cache


@pytest.mark.parametrize(
    "wrapping",
    [
        "```json\n%s\n```",
        "<think>Is {this} one case?</think>\n%s",
        "One case, {I think}.</think>%s",
        "Here it is: %s Anything else?",
        "The shape is {episodes}:\n```json\n%s\n```",
    ],
)
def test_a_model_without_tools_may_wrap_its_json(make, wrapping):
    reply = wrapping % json.dumps({"episodes": [written(outcome="success")]})
    assert make(FakeListChatModel(responses=[reply])).extract(PARCEL).episodes[0].content == written()


class Priority(enum.StrEnum):
    LOW = "low"
    HIGH = "high"


class Refund(BaseModel):
    priority: Priority = Priority.HIGH
    days: int = 3


class Swap(BaseModel):
    size: str


class Tree(BaseModel):
    branches: list["Tree"]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Priority | None, "low"),
        (Refund | None, {"priority": "low", "days": 1}),
        (set[str], ["late"]),
        (int | float, 1),
        (HttpUrl, "https://shop.example/"),
        (Literal["late"], "late"),
        (Literal["late", 1, None], None),
        (datetime.date, "2026-01-05"),
    ],
)
def test_an_ordinary_field_is_decoded_strictly(kind, value):
    strict = strict_schema(inlined(case_with(kind).model_json_schema()))
    request = {"response_format": {"json_schema": {"strict": True, "schema": strict}}}

    assert strict_mode_objection(request) is None
    jsonschema.validate({"observation": "Late.", "detail": value}, strict)


@pytest.mark.parametrize("kind", [Refund | Swap, Tree, dict[str, int], list, tuple[int, str]])
def test_what_strict_decoding_cannot_express_is_not_forced_into_it(kind):
    assert strict_schema(inlined(case_with(kind).model_json_schema())) is None


def test_an_optional_field_may_be_null_and_then_takes_its_default(make, groq):
    def leave_out(_, request):
        schema = request["response_format"]["json_schema"]["schema"]
        reply = json.loads(answer(schema, request))
        reply["episodes"][0]["detail"] = [{"priority": None, "days": None}]
        jsonschema.validate(reply, schema)
        return json.dumps(reply)

    groq.script = leave_out
    (episode,) = make(MODEL, schema=case_with(list[Refund])).extract(PARCEL).episodes
    assert episode.content["detail"] == [{"priority": "high", "days": 3}]


def test_a_schema_file_with_definitions_and_an_optional_field_works_on_groq(make, groq, tmp_path):
    fields = {"observation": {"type": "string"}, "size": {"$ref": "#/definitions/size"}}
    schema = {"properties": fields, "required": ["observation"], "definitions": {"size": {"enum": ["S"]}}}
    (tmp_path / "case.json").write_text(json.dumps(schema))
    (episode,) = make(MODEL, schema=tmp_path / "case.json").extract(PARCEL).episodes

    assert episode.content["size"] == "S"
    assert list(map(form_of, groq.requests)) == ["strict"]


def test_openai_is_asked_to_keep_no_copy(make, serve):
    server = serve("openai")
    make("openai:gpt-5.5-pro").extract(PARCEL)
    assert server.requests[0]["store"] is False


def test_a_list_written_as_json_text_is_read():
    schema = {"properties": {"episodes": {"type": "array"}, "note": {"type": "string"}}}
    assert as_declared({"episodes": "[1]", "note": "[1]"}, schema) == {"episodes": [1], "note": "[1]"}


@pytest.mark.parametrize("reference", ["#/definitions/size", "#/$defs/size", "#/properties/size"])
def test_a_reference_to_any_part_of_the_schema_is_followed(reference):
    place = reference.split("/")[1]
    source = {place: {"size": {"enum": ["S", "M"]}}}
    shape = list_answer("sizes", {"type": "array", "items": {"$ref": reference}}, source=source)
    items = strict_schema(shape.model_json_schema())["properties"]["sizes"]["items"]
    assert items == {"enum": ["S", "M"], "type": "string"}


def test_a_reference_to_another_file_is_a_set_up_error():
    with pytest.raises(SetupError, match="Copy that part in"):
        list_answer("sizes", {"type": "array", "items": {"$ref": "sizes.json"}}, source={})
