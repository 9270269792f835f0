"""What holds on a folder and on Postgres alike."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

from extractor.errors import InputError
from extractor.records import Filters
from tests.recall.cases import DESK, NOON, WordCounts, chat, desk, episode

PARCEL = DESK["parcel"][0]


@pytest.fixture
def memory(db, open_memory):
    return open_memory(db, WordCounts())


def test_an_empty_db_finds_nothing_and_embeds_nothing(db, open_memory):
    model = WordCounts()
    assert open_memory(db, model).find(PARCEL) == []
    assert model.embedded == []


def test_filters_agree_with_their_definition(memory):
    kinds = itertools.product(
        ("success", "partial", "failure", "unknown"), ("active", "flagged", "retired"), ("ann", "bo", None)
    )
    episodes = [
        episode(
            f"e{at}",
            PARCEL,
            outcome=outcome,
            state=state,
            user=user,
            approved=at % 2 == 0,
            scope="other" if at % 7 == 0 else "default",
            occurred_at=NOON + timedelta(microseconds=at),
            tags=["vip", "late"][: at % 3],
            metadata={"plan": at % 5, "region": {"eu": True}} if at % 4 else {"plan": "1"},
        )
        for at, (outcome, state, user) in enumerate(kinds)
    ]
    memory.add(*episodes)
    for asked in [
        {},
        {"scope": "other"},
        {"scope": "nobody"},
        {"user": "ann"},
        {"outcomes": ("success", "unknown"), "states": ("active",)},
        {"approved": False},
        {"approved": True, "user": "bo"},
        {"since": NOON + timedelta(microseconds=5), "until": NOON + timedelta(microseconds=20)},
        {"tags": ("vip",)},
        {"tags": ("late", "vip")},
        {"tags": ("none",)},
        {"metadata": {"plan": 1}},
        {"metadata": {"plan": "1"}},
        {"metadata": {"region": {"eu": True}}, "tags": ("late",)},
        {"conversation_id": "chat-e3"},
        {"exclude_conversation": "chat-e3"},
    ]:
        admitted = {e.id for e in episodes if Filters(**asked).admit(e)}
        assert set(memory.find(PARCEL, 100, **asked)) == admitted, asked


def test_a_search_must_name_its_scope(memory):
    with pytest.raises(InputError, match="one scope"):
        memory.find(PARCEL, scope=None)


def test_a_score_does_not_depend_on_the_filters(memory):
    failed = episode("failed", "My parcel has not turned up.", outcome="failure")
    memory.add(*desk(), failed)
    together = {match.episode_id: match.score for match in memory.search(PARCEL)}
    [alone] = memory.search(PARCEL, outcomes=("failure",))
    assert 0 < alone.score == together["failed"] < together["parcel"] <= 1


def test_another_process_sees_each_write_change_and_removal(db, memory, open_memory):
    reader = open_memory(db, WordCounts())
    memory.add(*desk()[1:])
    assert reader.find(PARCEL) == []
    parcel = desk()[0]
    memory.add(parcel)
    assert reader.find(PARCEL, states=("active",)) == ["parcel"]
    memory.change(parcel.model_copy(update={"state": "retired"}))
    assert reader.find(PARCEL, states=("active",)) == []
    assert reader.find(PARCEL, states=("retired",)) == ["parcel"]
    memory.change(episode("parcel", "The kettle leaks at the handle."), reworded=True)
    assert reader.find(PARCEL) == []
    assert reader.find("kettle leaks") == ["parcel"]
    memory.remove(parcel)
    assert reader.find("kettle leaks") == []


def test_a_rolled_back_write_is_never_found(memory):
    entries = memory.index.prepare(desk())
    with pytest.raises(ZeroDivisionError), memory.catalog.write() as transaction:
        memory.index.add(transaction, entries)
        raise ZeroDivisionError
    assert memory.find(PARCEL) == []

    with memory.catalog.write() as transaction:
        memory.index.add(transaction, entries)
    assert memory.find(PARCEL) == ["parcel"]


def test_changing_and_removing_need_no_model(db, memory, open_memory):
    parcel, invoice, *_ = desk()
    memory.add(parcel, invoice)
    without_model = open_memory(db)
    without_model.change(parcel.model_copy(update={"outcome": "failure"}))
    without_model.remove(invoice)
    assert list(without_model.index.vectors(["parcel", "invoice"])) == ["parcel"]
    assert memory.find(PARCEL, outcomes=("failure",)) == ["parcel"]


def test_stored_vectors_are_comparable_with_embedded_texts(memory):
    memory.add(*desk())
    stored = memory.index.vectors(["parcel", "invoice", "missing"])
    [asked] = memory.index.embed([PARCEL])
    assert set(stored) == {"parcel", "invoice"}
    assert np.linalg.norm(stored["invoice"]) == pytest.approx(1)
    assert stored["parcel"] @ asked == pytest.approx(1, abs=0.001)
    assert stored["invoice"] @ asked < memory.index.similar_above < 1
    assert memory.index.embed([]).shape == (0, 256)


def test_threads_search_while_others_write(memory):
    memory.add(*desk())

    def write_then_find(number):
        memory.add(episode(f"fault{number}", f"The pump shows FAULT_{number:04}"))
        return memory.find(f"FAULT_{number:04}", 1) + memory.find(PARCEL, 1)

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(write_then_find, range(24)))
    assert found == [[f"fault{n}", "parcel"] for n in range(24)]


def test_both_backends_give_the_same_matches(open_memory, tmp_path, postgres_url):
    asked = chat("The printer jams.", "Which page?", "Every second page, and my invoice has not turned up.")
    answers = []
    for location in (tmp_path / "db", postgres_url):
        memory = open_memory(location, WordCounts())
        memory.add(*desk(), *(episode(f"jam{n}", f"The printer jams on page {n}00") for n in range(1, 9)))
        answers.append(memory.search(asked))
    assert len(answers[0]) > 3
    assert answers[0] == answers[1]
