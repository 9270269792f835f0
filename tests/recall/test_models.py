"""Other embedding models than the default, and how a db keeps to the one that indexed it."""

import os
import subprocess
import sys
from functools import cache

import huggingface_hub
import numpy as np
import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings

from extractor.errors import InputError, ModelError, SetupError
from extractor.recall import embedding
from extractor.recall.embedding import DEFAULT_MODEL, DEFAULT_REVISION, Embedder
from tests.recall.cases import DESK, REWORDED, UNRELATED, WordCounts, find, remember, remember_the_desk
from tests.samples import written


class Squeezed(Embeddings):
    """The default model with all its cosines between 0.8 and 1, as the E5 family has them."""

    def embed_documents(self, texts):
        return Embedder(DEFAULT_MODEL).embed(texts) + 2 / np.sqrt(384)

    def embed_query(self, text):
        return self.embed_documents([text])[0]


@pytest.fixture
def default_folder():
    embedding.load(DEFAULT_MODEL)  # This downloads it, if need be.
    place = os.environ.get("FASTEMBED_CACHE_PATH")
    tokenizer = huggingface_hub.try_to_load_from_cache(
        DEFAULT_MODEL, "tokenizer.json", place, DEFAULT_REVISION
    )
    return os.path.dirname(tokenizer)  # noqa: PTH120


def test_the_cut_off_follows_a_model_with_a_narrow_range(make):
    memory = make("verbatim", embeddings=Squeezed())
    remember_the_desk(memory)
    assert [find(memory, asked, 1) for asked in REWORDED.values()] == [[name] for name in REWORDED]
    assert [find(memory, asked) for asked in UNRELATED] == [[]] * len(UNRELATED)


@pytest.mark.parametrize("size", [8, 1536])
def test_a_model_without_meaning_leaves_it_to_the_words(db, make, size):
    memory = make("verbatim", db=db, embeddings=DeterministicFakeEmbedding(size=size))
    remember_the_desk(memory)
    assert find(memory, DESK["printer"][0]) == find(memory, "printer jams") == ["printer"]
    assert find(memory, UNRELATED[0]) == []


def test_another_model_than_the_dbs_is_refused_with_the_way_out(make):
    remember_the_desk(make("verbatim"), ["printer"])
    other = make("verbatim", embeddings=WordCounts())
    for use in (lambda: other.recall("printer"), lambda: other.add_episode(written())):
        with pytest.raises(SetupError, match=r"all-MiniLM-L6-v2.*WordCounts\(256\).*episodes reindex"):
            use()


def test_a_db_indexed_by_an_object_asks_for_the_app(make):
    remember_the_desk(make("verbatim", embeddings=WordCounts()), ["printer"])
    with pytest.raises(SetupError, match="--app"):
        make().recall("printer")


def test_a_model_that_changed_its_dimensions_is_refused(make):
    memory = make("verbatim", embeddings=(model := WordCounts()))
    remember_the_desk(memory, ["printer"])
    model.size = 64
    with pytest.raises(SetupError, match="gives 64 dimensions"):
        memory.recall("printer")


def test_what_is_no_model_is_refused_at_once(make):
    with pytest.raises(InputError, match="embeddings must be"):
        make(embeddings=len)


class Down(WordCounts):
    def embed_documents(self, texts):
        raise ConnectionError(texts)


class NotANumber(WordCounts):
    def embed_query(self, text):
        return np.full(self.size, np.nan)


@pytest.mark.parametrize(
    ("model", "message"),
    [(Down, r"^The embedding model Down\(256\) failed with ConnectionError. Check"), (NotANumber, "finite")],
)
def test_a_failing_model_is_reported_without_the_text(make, model, message):
    with pytest.raises(ModelError, match=message):
        make().reindex(model())


def test_a_folder_serves_as_a_model_and_one_without_weights_is_not_remembered(make, tmp_path, default_folder):
    with pytest.raises(SetupError, match="no ONNX weights"):
        make().reindex(str(tmp_path))
    memory = make("verbatim", embeddings=default_folder)
    remember_the_desk(memory)
    assert find(memory, REWORDED["printer"]) == ["printer"]


def test_a_model_gives_the_vectors_that_fastembed_gave_to_earlier_dbs(default_folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    if not os.path.exists(f"{default_folder}/config.json"):  # noqa: PTH110
        huggingface_hub.snapshot_download(DEFAULT_MODEL, revision=DEFAULT_REVISION, allow_patterns="*.json")
    source = ModelSource(hf=DEFAULT_MODEL)
    TextEmbedding.add_custom_model("reference", PoolingType.MEAN, True, source, 384, embedding.WEIGHTS[0])
    texts = ["The printer jams on every second page.", "打印机 naïve", "word " * 700]
    expected = list(TextEmbedding("reference", specific_model_path=default_folder).embed(texts, batch_size=1))
    assert Embedder(DEFAULT_MODEL).embed(texts) == pytest.approx(np.array(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "revision"),
    [(DEFAULT_MODEL, DEFAULT_REVISION), (f"{DEFAULT_MODEL}@v2", "v2")],
    ids=["default", "named"],
)
def test_a_download_is_pinned(make, monkeypatch, tmp_path, default_folder, name, revision):
    asked = []
    monkeypatch.setenv("FASTEMBED_CACHE_PATH", str(tmp_path / "empty"))
    monkeypatch.setattr(embedding, "_open", cache(embedding._open.__wrapped__))
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda repo, revision, **_: asked.append((repo, revision)) or default_folder,
    )
    remember(make("verbatim", embeddings=name), "printer", DESK["printer"][0])
    assert set(asked) == {(DEFAULT_MODEL, revision)}


def test_the_model_loads_late_and_without_the_network(make, tmp_path):
    remember_the_desk(make("verbatim"))
    script = f"""
import sys
from extractor import EpisodeManager

memory = EpisodeManager("verbatim", db={str(tmp_path / "db")!r})
assert not {{"onnxruntime", "langchain_core"}} & set(sys.modules)
print(memory.recall("paper jam").episodes[0].conversation_id)
assert "fastembed" not in sys.modules
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=offline, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("printer\n", "")


def test_an_english_model_warns_once_of_another_language(make, caplog):
    embedding._named.cache_clear()
    memory = make()
    remember_the_desk(memory, ["parcel"])
    memory.recall("kettle warranty refund invoice courier depot pallet barcode, café in Los Angeles")
    assert not caplog.records

    memory.recall("Mein Paket ist nicht angekommen, bitte helfen Sie mir.")
    memory.recall("我的包裹还没有到")
    (warning,) = caplog.records
    assert "episodes reindex sentence-transformers/paraphrase-multilingual" in warning.message
