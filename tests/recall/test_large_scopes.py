"""The shortlists that stand in for a full scan, with their sizes turned down to suit a test."""

import random

import pytest
from sqlalchemy import event, make_url, text

from extractor.recall import block, folder, postgres, searching
from extractor.storage import index_rows
from tests.recall.cases import WordCounts, episode

THINGS = "kettle boiler router camera bicycle laptop fridge doorbell scooter lamp".split()
FAULTS = ["leaks", "hums", "freezes", "rattles", "overheats", "flickers", "smells", "beeps"]
TIMES = ["nightly", "outdoors", "sometimes", "upstairs", "daily"]


def complaints():
    said = [f"{thing} {fault} {time}" for thing in THINGS for fault in FAULTS for time in TIMES]
    return [episode(f"default: {words}", words) for words in said]


@pytest.fixture
def short_lists(monkeypatch):
    monkeypatch.setattr(searching, "POOL", 10)
    monkeypatch.setattr(block, "SHORTLIST", 30)
    monkeypatch.setattr(folder, "BLOCK_ROWS", 160)
    monkeypatch.setattr(postgres, "SHORTLIST", 30)
    monkeypatch.setattr(postgres, "SCAN_ROWS", 100)


def test_shortlists_keep_the_best_a_rare_word_and_a_small_tenant(db, open_memory, short_lists):
    memory = open_memory(db, WordCounts())
    tenant = [episode(f"small{n}", f"kettle leaks since day{n} of week{n}", scope="small") for n in range(8)]
    coded = episode("coded", "Nothing works", reply="That is fault E7731.")
    rare_user = episode("rare", "kettle leaks over the worktop and the floor", user="ann")
    memory.add(*complaints(), *tenant, coded, rare_user)

    for wanted in complaints()[::37]:
        assert memory.find(wanted.situation, 1) == [wanted.id]
    assert "coded" in memory.find("E7731", 3)
    assert memory.find("kettle leaks", user="ann") == ["rare"]
    assert sorted(memory.find("kettle leaks", scope="small")) == [e.id for e in tenant]


def test_a_large_postgres_scope_is_searched_through_hnsw(postgres_url, open_memory, short_lists):
    memory = open_memory(postgres_url, WordCounts())
    memory.add(*complaints())
    with memory.database.write() as connection:
        # With so few rows, Postgres would sort them all instead of using the index.
        connection.execute(
            text(f"ALTER DATABASE {make_url(memory.database.conninfo).database} SET enable_sort = off")
        )
    memory.database.close()  # Only new connections get that setting.
    plans = []

    @event.listens_for(memory.database.engine, "before_cursor_execute")
    def explain(connection, cursor, statement, parameters, *_):
        if "<~>" in statement:
            plans.append(str(cursor.execute(f"EXPLAIN {statement}", parameters).fetchall()))

    assert memory.find("router freezes daily", 1) == ["default: router freezes daily"]
    [plan] = plans
    assert "episode_index_nearest" in plan


@pytest.mark.parametrize("changes_between_searches", [1, 12])
def test_a_mirror_that_follows_changes_equals_a_fresh_one(
    open_memory, tmp_path, monkeypatch, changes_between_searches
):
    monkeypatch.setattr(folder, "BLOCK_ROWS", 64)
    monkeypatch.setattr(index_rows, "KEPT_REMOVALS", 3)
    writer = open_memory(tmp_path, WordCounts())
    reader = open_memory(tmp_path, WordCounts())
    chance = random.Random(7)
    live = {}
    for step in range(120):
        chosen = episode(f"e{chance.randrange(25)}", f"kettle {chance.choice(FAULTS)}")
        if chosen.id not in live:
            writer.add(chosen)
            live[chosen.id] = chosen
        elif chance.random() < 0.5:
            writer.remove(live.pop(chosen.id))
        else:
            writer.change(live[chosen.id].model_copy(update={"approved": step % 2 == 0}))
        if step % changes_between_searches == 0:
            assert sorted(reader.find("kettle", 50)) == sorted(live)
    fresh = open_memory(tmp_path, WordCounts()).search("kettle hums")
    assert fresh
    assert reader.search("kettle hums") == fresh
