"""Finding the local model's file, and one real small model."""

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.errors import RevisionNotFoundError

from extractor import SetupError
from extractor.llm.local import weights
from extractor.llm.local.chat import CHAT_WITHOUT_THINKING, template_for
from tests.samples import PARCEL

SMALLEST = "local:HuggingFaceTB/SmolLM2-135M-Instruct"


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


def test_offline_with_nothing_cached_is_a_set_up_error(hub):
    with pytest.raises(SetupError, match="HuggingFaceTB/SmolLM3-3B: no network"):
        weights.gguf_path("")


@pytest.mark.parametrize(("architecture", "template"), [("smollm3", CHAT_WITHOUT_THINKING), ("llama", None)])
def test_only_smollm3_gets_the_template_without_thinking(tmp_path, architecture, template):
    import gguf

    writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert template_for(tmp_path / "model.gguf") == template


def test_a_missing_gguf_and_an_unknown_model_are_set_up_errors(make):
    for name in ("local:./missing.gguf", "nonsense"):
        with pytest.raises(SetupError, match=name):
            make(name).extract(PARCEL)


def test_the_tested_version_of_a_model_is_downloaded_if_the_hub_has_it(monkeypatch, caplog):
    asked = []

    def download(repo, revision=None, **_):
        asked.append(revision)
        if revision and len(asked) > 1:
            response = httpx2.Response(404, request=httpx2.Request("GET", "http://127.0.0.1"))
            raise RevisionNotFoundError("No such commit.", response=response)
        return "folder"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    weights._download(weights.DEFAULT_REPO, [])
    assert not caplog.text
    weights._download(weights.DEFAULT_REPO, [])
    assert [len(revision or "") for revision in asked] == [40, 40, 0]
    assert "its latest is used" in caplog.text


@pytest.mark.local_model
def test_a_real_small_model_writes_an_episode_that_is_recalled(make):
    memory = make(SMALLEST)
    report = memory.extract(PARCEL)
    (episode,) = report.episodes
    assert episode.content["observation"].startswith("The user ")
    assert report.usage.output_tokens > 20
    assert (episode.outcome, episode.outcome_source) == ("success", "signal")

    # So small a model may well be flagged for copying the example.
    memory.update(episode.id, approved=True)
    assert memory.recall("my parcel is late and has not arrived").episodes[0].id == episode.id

    file = weights.gguf_path(SMALLEST.removeprefix("local:"))
    assert make(f"local:{file}").chat_model.invoke("Hi", max_tokens=4).text
