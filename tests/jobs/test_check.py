"""`check` tries each part of a set-up, and says what to do about those that fail."""

from langchain_core.embeddings import DeterministicFakeEmbedding
from langgraph.store.memory import InMemoryStore

from tests.provider import MODEL, refusal
from tests.samples import PARCEL


def failures(checkup):
    return {part.name: part.detail for part in checkup.parts if not part.works}


def test_check_shows_the_episode_the_form_the_limits_and_the_cost(episodes, groq):
    groq.tpm = 8_000
    groq._level = 8_000
    groq.script = lambda _, request: refusal(400) if "response_format" in request else None
    done = episodes("check")

    assert done.code == 0
    for words in ("desk lamp", "tool call", "8,000 tokens a minute", "up to 7,200 tokens", "$0.000"):
        assert words in done.out
    assert episodes("status", "--json").json["episodes"] == 0


def test_check_names_every_part_that_fails_and_what_to_do(make, groq):
    class Broken(DeterministicFakeEmbedding):
        def embed_documents(self, texts):
            raise PermissionError

    class ReadOnly(InMemoryStore):
        def batch(self, operations):
            raise PermissionError("read-only")

    groq.script = lambda *_: refusal(401, "invalid_api_key")
    found = failures(make(MODEL, embeddings=Broken(size=8), store=ReadOnly()).check())

    assert list(found) == ["store", "embedder", "model"]
    assert "Check the key" in found["model"]


def test_check_does_not_wait_out_a_long_limit(episodes, groq):
    groq.script = lambda *_: refusal(429, "rate_limit_exceeded", "Please try again in 4m.")
    done = episodes("check", "--json")
    assert done.code == 1
    assert "Check again after" in done.json["parts"][-1]["detail"]


def test_check_ties_a_new_db_to_nothing_and_holds_a_used_one_to_its_settings(db, make):
    assert make(db=db).check().works

    own = {"store": InMemoryStore(), "embeddings": DeterministicFakeEmbedding(size=8)}
    assert make(db=db, **own).extract(PARCEL).status == "stored"
    assert make(db=db, **own).check().works
    assert own["store"].list_namespaces(prefix=("episodes",))
    assert {"store", "embedder"} <= failures(make(db=db).check()).keys()


def test_check_stops_at_a_db_that_cannot_be_opened(make, tmp_path):
    (tmp_path / "file").touch()
    assert [part.works for part in make(db=tmp_path / "file" / "db").check().parts] == [False]
