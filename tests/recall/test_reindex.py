"""Moving a db to another embedding model while it is in use, and an older db to today's index."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from extractor.errors import ModelError, SetupError
from extractor.recall import index
from extractor.recall.embedding import DEFAULT_MODEL
from extractor.recall.trails import stored_trail
from extractor.storage.index import entries
from tests.recall.cases import WordCounts, find, remember, remember_the_desk
from tests.samples import ROOT, chat, tool_use, written


class Interrupted(WordCounts):
    """Does something else while it embeds a text with the word for the first time."""

    def __init__(self, meanwhile, word="printer"):
        super().__init__(size=128)
        self.meanwhile = [meanwhile]
        self.word = word

    def embed_documents(self, texts):
        if self.meanwhile and any(self.word in text for text in texts):
            self.meanwhile.pop()()
        return super().embed_documents(texts)


@pytest.fixture
def memory(db, make, monkeypatch):
    monkeypatch.setattr(index, "REINDEX_BATCH", 2)
    memory = make("verbatim", db=db, embeddings=WordCounts())
    remember_the_desk(memory)
    return memory


def rows(memory):
    with memory.components.catalog.database.read() as connection:
        return connection.scalar(select(func.count()).select_from(entries))


def test_episodes_and_lessons_are_found_by_the_new_model_and_have_one_row_each(db, memory, make):
    fact = memory.lessons.add("A delivery is late", do="Open a trace.", source="the handbook")
    assert memory.recall("A delivery is late").lessons == [fact]
    assert memory.reindex(DEFAULT_MODEL) == 5
    for process in (memory, make(db=db)):
        assert find(process, "delivery is overdue") == ["parcel"]
        assert process.recall("my shipment is overdue").lessons == [fact]
    assert rows(memory) == 6


def test_what_happens_during_a_reindex_is_kept(db, memory, make):
    ids = {episode.conversation_id: episode.id for episode in memory.list()}

    def meanwhile():
        assert find(memory, "almond cake") == ["allergy"]
        remember(memory, "added", "The kettle leaks.")
        memory.delete(ids["allergy"])
        memory.delete(ids["printer"])
        memory.update(ids["invoice"], tags=["vip"])
        memory.update(ids["locked"], {"observation": "The boiler hums."})

    other = make(db=db)
    assert other.reindex(Interrupted(meanwhile)) == rows(other) == 4
    assert find(other, "kettle") == ["added"]
    assert find(other, "boiler") == ["locked"]
    assert find(other, "March invoice", tags=["vip"]) == ["invoice"]
    assert find(other, "printer") == find(other, "almond cake") == []


def test_a_reindex_that_breaks_off_leaves_the_old_index_whole(memory):
    with pytest.raises(ModelError):
        memory.reindex(Interrupted(lambda: 1 / 0))
    assert find(memory, "printer") == ["printer"]
    assert find(memory, "almond cake") == ["allergy"]
    assert memory.reindex(WordCounts(64)) == rows(memory) == 5


def test_a_process_with_the_old_model_is_told_after_the_switch(db, memory, make):
    assert find(memory, "printer") == ["printer"]
    make(db=db).reindex(WordCounts(64))
    for use in (lambda: memory.recall("printer"), lambda: memory.add_episode(written())):
        with pytest.raises(SetupError, match=r"indexed with the embedding model WordCounts\(64\)"):
            use()


def test_a_process_without_a_model_of_its_own_follows_the_switch(db, memory, make):
    memory.reindex(DEFAULT_MODEL)
    follower = make("verbatim", db=db)
    assert find(follower, "printer") == ["printer"]
    memory.reindex(DEFAULT_MODEL)
    remember(follower, "late", "The kettle leaks.")
    assert find(follower, "kettle") == ["late"]
    assert find(follower, "printer") == ["printer"]


def test_writers_that_never_pause_do_not_hold_off_the_switch(memory):
    added = []

    def add_one(done, total):
        # The new id sorts before all others, so the pass that is under way misses it.
        added.append(memory.list()[0].model_copy(update={"id": f"-{900 - len(added)}"}))
        prepared = parts.index.prepare(added[-1:])
        with parts.catalog.write() as transaction:
            transaction.episodes.add(added[-1:])
            parts.index.add(transaction, prepared)

    parts = memory.components
    parts.index.reindex(WordCounts(64), add_one)
    assert len(added) > 2
    assert rows(memory) == 5 + len(added)


def test_searches_in_other_threads_never_miss_during_the_switch(memory):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [memory.reindex(WordCounts()) for _ in range(3)])
        while not running.done():
            assert find(memory, "printer") == ["printer"]
        assert running.result() == [5, 5, 5]


def test_a_second_reindex_at_the_same_time_is_refused(db, memory, make):
    def try_another():
        with pytest.raises(SetupError, match="being reindexed already"):
            make(db=db).reindex(WordCounts(32))

    model = Interrupted(try_another)
    assert memory.reindex(model) == 5
    assert model.meanwhile == []


def test_an_upgrade_that_breaks_off_goes_on_and_gives_old_records_their_fixes_and_lessons(
    make, tmp_path, monkeypatch
):
    folder = shutil.copytree(ROOT / "fixtures/dbs/0003", tmp_path / "old")
    done = []

    def trail_or_crash(episode):
        done.append(episode.id)
        if len(done) == 5:
            raise KeyboardInterrupt
        return stored_trail(episode)

    monkeypatch.setattr(index, "REINDEX_BATCH", 2)
    monkeypatch.setattr(index, "stored_trail", trail_or_crash)
    with pytest.raises(KeyboardInterrupt):
        make(db=folder).count()

    memory = make(db=folder)
    asked = [*chat("Refund my order."), *tool_use("refund", "Error: the order is locked")]
    (fix,) = memory.recall(asked, scope="café.example", user="u1").fixes
    assert fix.steps[0].tool == "unlock_and_refund"
    assert memory.recall("A parcel is late").lessons
    assert done[5] == done[4]  # It did not start over.
