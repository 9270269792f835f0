from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from extractor.errors import ModelError, SetupError
from extractor.recall import onnx, reindex
from extractor.storage.index import entries
from tests.recall.cases import WordCounts, desk, episode


class Interrupted(WordCounts):
    """Does something else while it embeds the printer episode for the first time."""

    def __init__(self, meanwhile):
        super().__init__(size=128)
        self.meanwhile = [meanwhile]

    def embed_documents(self, texts):
        if self.meanwhile and any("printer" in text for text in texts):
            self.meanwhile.pop()()
        return super().embed_documents(texts)


@pytest.fixture
def memory(db, open_memory, monkeypatch):
    monkeypatch.setattr(reindex, "BATCH", 2)
    memory = open_memory(db, WordCounts())
    memory.add(*desk())
    return memory


def indexed(memory):
    with memory.database.read() as connection:
        return sorted(connection.scalars(select(entries.c.episode_id)))


def test_reindex_switches_the_model_and_leaves_one_row_an_episode(db, memory, open_memory):
    progress = []
    assert memory.find("printer") == ["printer"]
    assert memory.index.reindex(onnx.DEFAULT_MODEL, lambda *step: progress.append(step)) == 5
    assert progress[0] == (2, 5)
    assert progress[-1] == (5, 5)
    assert indexed(memory) == sorted(e.id for e in desk())
    assert memory.find("delivery is overdue") == open_memory(db).find("delivery is overdue") == ["parcel"]


def test_what_happens_during_a_reindex_is_kept(db, memory, open_memory):
    parcel, invoice, printer, locked, allergy = desk()

    def meanwhile():
        assert memory.find("almond cake") == ["allergy"]
        memory.add(episode("added", "The kettle leaks."))
        memory.remove(allergy, printer)
        memory.change(invoice.model_copy(update={"state": "retired"}))
        memory.change(episode("locked", "The boiler hums."), reworded=True)

    other = open_memory(db)
    assert other.index.reindex(Interrupted(meanwhile)) == 4
    assert indexed(other) == ["added", invoice.id, locked.id, parcel.id]
    assert other.find("kettle") == ["added"]
    assert other.find("boiler") == ["locked"]
    assert other.find("March invoice", states=("retired",)) == ["invoice"]
    assert other.find("printer") == other.find("passcode") == []


def test_a_reindex_that_breaks_off_leaves_the_old_index_whole(memory):
    with pytest.raises(ModelError):
        memory.index.reindex(Interrupted(lambda: 1 / 0))
    assert memory.find("printer") == ["printer"]
    assert memory.find("almond cake") == ["allergy"]
    assert memory.index.reindex(WordCounts(64)) == 5
    assert len(indexed(memory)) == 5
    assert {len(vector) for vector in memory.index.vectors(indexed(memory)).values()} == {64}


def test_a_process_with_the_old_model_is_told_after_the_switch(db, memory, open_memory):
    late = episode("late", "The kettle leaks.")
    prepared = memory.index.prepare([late])
    assert memory.find("printer") == ["printer"]
    open_memory(db).index.reindex(WordCounts(64))
    for use in (lambda: memory.find("printer"), lambda: memory.add(late, entries=prepared)):
        with pytest.raises(SetupError, match=r"indexed with the embedding model WordCounts\(64\)"):
            use()


def test_a_process_without_a_model_of_its_own_follows_the_switch(db, memory, open_memory):
    memory.index.reindex(onnx.DEFAULT_MODEL)
    follower = open_memory(db)
    late = episode("late", "The kettle leaks.")
    prepared = follower.index.prepare([late])
    assert follower.find("printer") == ["printer"]
    memory.index.reindex(None)
    follower.add(late, entries=prepared)
    assert follower.find("kettle") == ["late"]
    assert follower.find("printer") == ["printer"]


def test_writers_that_never_pause_do_not_hold_off_the_switch(memory):
    added = []

    def add_one(done, total):
        # The new id sorts before all others, so the pass that is under way misses it.
        added.append(episode(f"{900 - len(added)}", "The kettle leaks."))
        memory.add(added[-1])

    memory.index.reindex(WordCounts(64), add_one)
    assert len(added) > reindex.CATCH_UP_PASSES
    assert sorted(memory.find("kettle", 100)) == sorted(e.id for e in added)


def test_searches_in_other_threads_never_miss_during_the_switch(memory):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [memory.index.reindex(WordCounts()) for _ in range(3)])
        while not running.done():
            assert memory.find("printer") == ["printer"]
        assert running.result() == [5, 5, 5]


def test_a_second_reindex_at_the_same_time_is_refused(db, memory, open_memory):
    def try_another():
        with pytest.raises(SetupError, match="being reindexed already"):
            open_memory(db).index.reindex(WordCounts(32))

    model = Interrupted(try_another)
    assert memory.index.reindex(model) == 5
    assert model.meanwhile == []
