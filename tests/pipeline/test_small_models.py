"""What a small local model is asked, and where its weights come from."""

import json

import huggingface_hub.constants
import pytest

from extractor import SetupError
from extractor.llm.local import weights
from extractor.llm.local.chat import CHAT_WITHOUT_THINKING, template_for
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, REFUSED, chat, written

GERMAN = chat("Mein Paket ist noch nicht angekommen.", "Da kann ich leider gar nichts tun.", "Schade.")
LESSON = chat(
    "Is a third larger than a half?",
    "A cake cut in three has smaller pieces than one cut in two.",
    "So a third is larger, is it not?",
)


class Small(ScriptedModel):
    """Has a local model's name, and so its profile. It answers every plain question with `verdict`."""

    verdict: str = "yes"
    result: str = "The agent could not help."

    def __init__(self, model="HuggingFaceTB/SmolLM3-3B", **fields):
        super().__init__(self.reply, model=model, **fields)

    def _get_ls_params(self, *_, **__):
        return {"ls_provider": "local", "ls_model_name": self.model}

    def reply(self, messages):
        episode = written(result=self.result, takeaway="Next time, trace the parcel.")
        is_question = '"answer"' in messages[-1].text
        return json.dumps({"answer": self.verdict} if is_question else {"episodes": [episode]})


def test_a_wording_rule_settles_the_outcome_before_a_small_model_writes(make):
    model = Small()
    (episode,) = make(model).extract(REFUSED).episodes
    assert len(model.requests) == 1
    assert "The outcome is failure." in model.requests[0][-1].text
    assert (episode.outcome, episode.outcome_source) == ("failure", "signal")
    assert episode.content["result"] == model.result
    assert episode.takeaway == "Next time, trace the parcel."


def test_a_happy_ending_written_for_a_failure_is_set_aside(make):
    (episode,) = make(Small(result="In the end, the agent booked it.")).extract(REFUSED).episodes
    assert episode.is_contradicted
    assert episode.content["result"].startswith("The request was not met")
    assert episode.takeaway is None


@pytest.mark.parametrize(("verdict", "outcome"), [("yes", "success"), ("no", "failure")])
def test_where_the_rules_are_silent_it_is_asked_plainly_with_the_same_prefix(make, verdict, outcome):
    model = Small(verdict=verdict)
    (episode,) = make(model).extract(GERMAN).episodes
    question, request = ("".join(m.text for m in sent).split("</conversation>") for sent in model.requests)
    assert question[0] == request[0]
    assert f"The outcome is {outcome}." in request[1]
    assert (episode.outcome, episode.outcome_source) == (outcome, "model")


def test_when_the_user_had_the_last_word_only_the_agent_is_heard(make):
    model = Small(verdict="no")
    (episode,) = make(model).extract(LESSON).episodes
    assert "A cake cut in three" in model.requests[0][-1].text
    assert "a third is larger" not in model.requests[0][-1].text
    assert episode.outcome == "failure"


def test_a_model_that_judges_by_chance_is_not_asked(make):
    model = Small("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    (episode,) = make(model).extract(GERMAN).episodes
    assert len(model.requests) == 1
    assert episode.outcome == "unknown"


def test_it_reads_the_two_ends_of_a_long_case_in_one_request(make):
    middle = [text for n in range(200) for text in (f"What about shelf {n}?", f"Shelf {n} is empty too.")]
    messages = chat("Where is my parcel?", *middle, *(m["content"] for m in PARCEL[1:]))
    model = Small()
    (episode,) = make(model).extract(messages).episodes
    (request,) = model.requests
    assert "Where is my parcel?" in request[-1].text
    assert "I have sent a replacement." in request[-1].text
    assert len(request[-1].text) < 2000
    assert (episode.first_message, episode.last_message) == (1, len(messages))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Empty caches, and a hub that cannot be reached. Returns the hub's cache."""

    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in ("list_repo_files", "hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, name, refuse)
    return tmp_path / "hub"


def cached(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


@pytest.mark.parametrize(
    "place",
    [
        "hub/models--ggml-org--SmolLM3-3B-GGUF/snapshots/1/SmolLM3-Q4_K_M.gguf",
        "episode-extractor/HuggingFaceTB--SmolLM3-3B.q4_0.gguf",
    ],
)
def test_a_cached_model_is_found_offline(hub, tmp_path, place):
    file = cached(tmp_path / place)
    assert weights.gguf_path("") == file


def test_the_ready_file_is_downloaded_in_preference_to_converting(hub, monkeypatch):
    files = ["README.md", "SmolLM3-Q8_0.gguf", "SmolLM3-Q4_K_M.gguf", "SmolLM3-f16.gguf"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, file: f"{repo}/{file}")
    assert weights.gguf_path("").as_posix() == "ggml-org/SmolLM3-3B-GGUF/SmolLM3-Q4_K_M.gguf"


def test_offline_the_earlier_default_serves_with_a_warning(hub, tmp_path, caplog):
    with pytest.raises(SetupError, match="HuggingFaceTB/SmolLM3-3B: no network"):
        weights.gguf_path("")

    earlier = cached(tmp_path / "episode-extractor/HuggingFaceTB--SmolLM2-1.7B-Instruct.q4_0.gguf")
    assert weights.gguf_path("") == earlier
    assert "writes worse episodes" in caplog.text
    assert weights.gguf_path("HuggingFaceTB/SmolLM2-1.7B-Instruct") == earlier


@pytest.mark.parametrize(("architecture", "template"), [("smollm3", CHAT_WITHOUT_THINKING), ("llama", None)])
def test_only_smollm3_gets_the_template_without_thinking(tmp_path, architecture, template):
    import gguf

    writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert template_for(tmp_path / "model.gguf") == template


def test_every_text_that_a_small_model_writes_has_an_end(make):
    answer = make(Small(), schema="tutoring").components.configuration.recipe.answer.model_json_schema()
    fields = answer["properties"]["episodes"]["items"]["properties"]
    assert fields.pop("takeaway")["pattern"].startswith("^Next time, ")
    assert {field["maxLength"] for field in fields.values()} == {300}
