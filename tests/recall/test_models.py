"""Other embedding models than the default, and how a db keeps to the one that indexed it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings

from extractor.errors import ModelError, SetupError
from extractor.recall import default_model, onnx
from extractor.recall.embedding import Embedder, unit
from tests.recall.cases import DESK, REWORDED, UNRELATED, WordCounts, desk


class Squeezed(Embeddings):
    """The default model with all its cosines between 0.8 and 1, as the E5 family has them."""

    def embed_documents(self, texts):
        return Embedder(onnx.DEFAULT_MODEL).embed(texts) + 2 / np.sqrt(384)

    def embed_query(self, text):
        return self.embed_documents([text])[0]


def test_the_cut_off_follows_a_model_with_a_narrow_range(open_memory, tmp_path):
    memory = open_memory(tmp_path / "db", Squeezed())
    memory.add(*desk())
    parcel, poem = memory.index.embed([DESK["parcel"][0], UNRELATED[1]])
    assert 0.75 < parcel @ poem < memory.index.similar_above
    assert [memory.find(asked, 1) for asked in REWORDED.values()] == [[name] for name in REWORDED]
    assert [memory.find(asked) for asked in UNRELATED] == [[]] * len(UNRELATED)


@pytest.mark.parametrize("size", [8, 1536])
def test_a_model_without_meaning_leaves_it_to_the_words(db, open_memory, size):
    memory = open_memory(db, DeterministicFakeEmbedding(size=size))
    memory.add(*desk())
    assert memory.find(DESK["printer"][0]) == memory.find("printer jams") == ["printer"]
    assert memory.find(UNRELATED[0]) == []


def test_another_model_than_the_dbs_is_refused_with_the_way_out(memory, open_memory):
    memory.add(*desk())
    other = open_memory(memory.database.folder, WordCounts())
    for use in (lambda: other.find("printer"), lambda: other.index.prepare(desk())):
        with pytest.raises(SetupError, match=r"all-MiniLM-L6-v2.*WordCounts\(256\).*episodes reindex"):
            use()


def test_a_db_indexed_by_an_object_asks_for_the_app(open_memory, tmp_path):
    open_memory(tmp_path, WordCounts()).add(*desk())
    with pytest.raises(SetupError, match="--app"):
        open_memory(tmp_path).find("printer")


def test_a_model_that_changed_its_dimensions_is_refused(open_memory, tmp_path):
    model = WordCounts()
    memory = open_memory(tmp_path, model)
    memory.add(*desk())
    model.size = 64
    with pytest.raises(SetupError, match="gives 64 dimensions"):
        memory.find("printer")


def test_a_failing_model_is_reported_without_the_text(open_memory, tmp_path):
    class Down(WordCounts):
        def embed_documents(self, texts):
            raise ConnectionError(texts)

    with pytest.raises(
        ModelError, match=r"^The embedding model Down\(256\) failed with ConnectionError. Check"
    ):
        open_memory(tmp_path, Down()).add(*desk())


def test_a_model_that_returns_no_numbers_is_reported(open_memory, tmp_path):
    class NotANumber(WordCounts):
        def embed_query(self, text):
            return np.full(self.size, np.nan)

    with pytest.raises(ModelError, match="finite vector"):
        open_memory(tmp_path, NotANumber()).add(*desk())


def test_a_folder_without_weights_is_reported_and_not_remembered(open_memory, tmp_path):
    with pytest.raises(SetupError, match="no ONNX weights"):
        open_memory(tmp_path / "db", str(tmp_path)).add(*desk())
    memory = open_memory(tmp_path / "db")
    memory.add(*desk())
    assert memory.find("printer") == ["printer"]


def test_the_default_model_gives_the_vectors_that_fastembed_gives(tmp_path):
    texts = ["The printer jams on every second page.", "打印机 naïve", "word " * 700]
    onnx.load(onnx.DEFAULT_MODEL)  # This downloads it, if need be.
    snapshot = default_model.downloaded_snapshot()
    expected = unit(np.array(list(onnx.load(str(snapshot)).embed(texts, batch_size=1))))
    fresh = tmp_path / "snapshots/one"
    fresh.parent.mkdir()
    fresh.symlink_to(snapshot)

    for _ in ("optimising", "from the optimised copy"):
        found = unit(np.array(list(default_model.DefaultModel(fresh).embed(texts, 1))))
        assert found == pytest.approx(expected, abs=1e-6)
        assert len(list(tmp_path.glob("*.ort"))) == 1


def test_the_model_loads_late_once_and_without_the_network(memory):
    memory.add(*desk())
    script = f"""
import sys
from extractor.records import Filters, Message
from extractor.recall import onnx
from extractor.recall.index import RecallIndex
from extractor.storage.backends import database_at
from extractor.storage.catalog import Catalog

index = RecallIndex(Catalog(database_at({str(memory.database.folder)!r})), None)
assert not {{"fastembed", "onnxruntime", "langchain_core"}} & set(sys.modules)
print(index.search([Message(role="user", content="paper jam")], Filters(), 1)[0].episode_id)
assert onnx.load(onnx.DEFAULT_MODEL) is onnx.load(onnx.DEFAULT_MODEL)
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=offline, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == "printer\n"
