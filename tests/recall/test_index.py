"""What the index does on a folder and on Postgres alike, and at sizes that are turned down to suit a test."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import event, make_url, select, text

from extractor.recall import candidates, recaller
from extractor.storage import index
from extractor.testing import ScriptedModel
from tests.recall.cases import DESK, NOON, WordCounts, find, names, remember, remember_the_desk
from tests.samples import chat, written

PARCEL = DESK["parcel"][0]
THINGS = "kettle boiler router camera bicycle laptop".split()
FAULTS = ["leaks", "hums", "freezes", "rattles", "overheats"]
TIMES = ["nightly", "outdoors", "sometimes", "upstairs"]
COMPLAINTS = [" ".join(words) for words in itertools.product(THINGS, FAULTS, TIMES)]


@pytest.fixture
def reopen(db, make):
    """Opens the db as another process would: with its own connections and caches."""
    return lambda: make("verbatim", db=db, embeddings=WordCounts())


@pytest.fixture
def memory(reopen):
    return reopen()


@pytest.fixture
def short_lists(monkeypatch):
    monkeypatch.setattr(recaller, "CANDIDATES", 8)
    monkeypatch.setattr(recaller, "NEIGHBOURS", (2, 1))
    for name, value in {"RANKED_IN_FULL": 10, "SEGMENT_ROWS": 80, "SCAN_ROWS": 60}.items():
        monkeypatch.setattr(candidates, name, value)


def remember_all(memory, requests, **about):
    about = {"outcome": "success", "ended_at": NOON} | about
    memory.extract_many({"id": said, "messages": chat(said, "Done."), **about} for said in requests)


def test_an_empty_db_finds_nothing_and_embeds_nothing(db, make):
    model = WordCounts()
    assert not make(db=db, embeddings=model).recall(PARCEL)
    assert model.embedded == []


def test_filters_keep_what_a_listing_with_them_keeps(memory):
    kinds = itertools.product(("success", "partial", "failure"), ("ann", "bo", None), range(2))
    for at, (outcome, user, _) in enumerate(kinds):
        episode = remember(
            memory,
            f"c{at}",
            PARCEL,
            outcome=outcome,
            user=user,
            scope="other" if at % 7 == 0 else "default",
            ended_at=NOON + timedelta(microseconds=at),
            tags=["vip", "late"][: at % 3],
            metadata={"plan": at % 5, "region": {"eu": True}} if at % 4 else {"plan": "1"},
        )
        if at % 5 == 3:
            memory.update(episode.id, state=("flagged", "retired")[at % 2])
    memory.sharing = "whole"

    def listed(**where):
        return {one.conversation_id for one in memory.list(**where) if one.state == "active"}

    for where in [
        {},
        {"scope": "other"},
        {"outcome": ["success", "partial"]},
        {"since": NOON + timedelta(microseconds=5), "until": NOON + timedelta(microseconds=12)},
        {"tags": ["vip"]},
        {"tags": ["late", "vip"]},
        {"metadata": {"plan": 1}},
        {"metadata": {"plan": "1"}},
        {"metadata": {"region": {"eu": True}}, "tags": ["late"]},
    ]:
        assert set(find(memory, PARCEL, 100, **where)) == listed(**where) != set(), where
    assert set(find(memory, PARCEL, 100, from_user="ann")) == listed(user="ann")
    assert set(find(memory, PARCEL, 100, conversation_id="c1", record=False)) == listed() - {"c1"}
    assert find(memory, PARCEL, scope="nobody") == find(memory, PARCEL, tags=["none"]) == []


def test_a_score_does_not_depend_on_the_filters(memory):
    remember_the_desk(memory)
    remember(memory, "failed", "My parcel has not turned up.", outcome="failure")
    together = {hit.conversation_id: hit.score for hit in memory.recall(PARCEL, any_outcome=True).episodes}
    [alone] = memory.recall(PARCEL, outcome="failure").warnings
    assert 0 < alone.score == together["failed"] < together["parcel"] <= 1


def test_another_process_sees_each_write_change_and_removal(memory, reopen):
    reader = reopen()
    remember_the_desk(memory, ["invoice", "printer"])
    assert find(reader, PARCEL) == []
    parcel = remember(memory, "parcel", PARCEL)
    assert find(reader, PARCEL) == ["parcel"]
    memory.update(parcel.id, state="retired")
    assert find(reader, PARCEL) == []
    memory.update(parcel.id, {"observation": "The kettle leaks at the handle."}, state="active")
    assert find(reader, "kettle leaks") == ["parcel"]
    memory.delete(parcel.id)
    assert find(reader, "kettle leaks") == []


def test_changing_and_removing_need_no_model(db, memory, make):
    episodes = remember_the_desk(memory, ["parcel", "invoice"])
    without_model = make(db=db)
    without_model.update(episodes["parcel"].id, tags=["vip"])
    without_model.delete(episodes["invoice"].id)
    assert find(memory, PARCEL, tags=["vip"]) == ["parcel"]
    assert find(memory, DESK["invoice"][0]) == []


def test_threads_search_while_others_write(memory):
    remember_the_desk(memory)

    def write_then_find(number):
        remember(memory, f"fault{number}", f"The pump shows FAULT_{number:04}")
        return find(memory, f"FAULT_{number:04}", 1) + find(memory, PARCEL, 1)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(write_then_find, range(18))) == [[f"fault{n}", "parcel"] for n in range(18)]


def test_both_backends_give_the_same_hits(make, postgres_url):
    asked = chat("The printer jams.", "Which page?", "Every second page, and my invoice has not turned up.")
    answers = []
    for place in ({}, {"db": postgres_url}):
        memory = make("verbatim", embeddings=WordCounts(), **place)
        remember_the_desk(memory)
        for n in range(1, 7):
            remember(memory, f"jam{n}", f"The printer jams on page {n}00", days_ago=9 * n)
        hits = memory.recall(asked, k=10, any_outcome=True).episodes
        answers.append([(hit.conversation_id, hit.score, hit.why) for hit in hits])
    assert len(answers[0]) > 3
    assert answers[0] == answers[1]


def test_shortlists_keep_the_best_a_rare_word_a_lone_warning_and_a_small_tenant(memory, short_lists):
    remember_all(memory, COMPLAINTS)
    remember_all(memory, tenants := [f"kettle leaks since day{n}" for n in range(4)], scope="small")
    remember(memory, "coded", "Nothing works", reply="That is fault E7731.")
    remember(memory, "tagged", "kettle leaks over the worktop and the floor", tags=["vip"])
    remember(memory, "failed", "camera freezes nightly when recording video", outcome="failure")
    fact = memory.lessons.add("boiler hums", do="Bleed the radiators.", source="the manual")

    for said in COMPLAINTS[::23]:
        assert find(memory, said, 1) == [said]
    assert "coded" in find(memory, "E7731", 3)
    assert find(memory, "kettle leaks", tags=["vip"]) == ["tagged"]
    assert names(memory.recall("camera freezes nightly").warnings) == ["failed"]
    assert sorted(find(memory, "kettle leaks", scope="small")) == tenants
    assert memory.recall("boiler hums nightly").lessons == [fact]


def test_the_latest_case_is_found_behind_many_old_ones_that_fit_a_little_better(memory, short_lists):
    asked = "please refund the broken kettle from my last order"
    old = {"outcome": "success", "ended_at": NOON - timedelta(days=200)}
    memory.extract_many({"id": f"old{n}", "messages": chat(asked, "Refunded."), **old} for n in range(50))
    remember_all(memory, COMPLAINTS[20:60], ended_at=old["ended_at"])
    remember(memory, "new", f"{asked} please", "Replaced.")
    assert names(memory.recall(asked, k=1).episodes) == ["new"]


def test_a_large_postgres_scope_is_searched_through_hnsw(postgres_url, make, short_lists):
    memory = make("verbatim", db=postgres_url, embeddings=WordCounts())
    remember_all(memory, COMPLAINTS[:80])
    database = memory.components.catalog.database
    with database.write() as connection:
        # With so few rows, Postgres would sort them all instead of using the index.
        connection.execute(text(f"ALTER DATABASE {make_url(postgres_url).database} SET enable_sort = off"))
    memory.close()  # Only new connections get that setting.
    plans = []

    @event.listens_for(database.engine, "before_cursor_execute")
    def explain(connection, cursor, statement, parameters, *_):
        if "<~>" in statement:
            plans.append(str(cursor.execute(f"EXPLAIN {statement}", parameters).fetchall()))

    assert find(memory, "router freezes nightly", 1) == ["router freezes nightly"]
    assert "episode_index_nearest" in plans[0]


@pytest.mark.parametrize("changes_between_searches", [1, 12])
def test_a_process_that_follows_changes_agrees_with_a_new_one(make, monkeypatch, changes_between_searches):
    monkeypatch.setattr(candidates, "SEGMENT_ROWS", 32)
    monkeypatch.setattr(index, "KEPT_REMOVALS", 3)
    writer, reader, new = (make("verbatim", embeddings=WordCounts()) for _ in range(3))
    chance = random.Random(7)
    live = {}
    for step in range(73):
        name = f"c{chance.randrange(15)}"
        if name not in live:
            live[name] = remember(writer, f"{name}-{step}", f"kettle {chance.choice(FAULTS)}")
        elif chance.random() < 0.5:
            writer.delete(live.pop(name).id)
        else:
            writer.update(live[name].id, tags=[f"step{step}"])
        if step % changes_between_searches == 0:
            assert sorted(find(reader, "kettle", 50)) == sorted(names(live.values()))
    assert reader.recall("kettle hums", k=9).episodes == new.recall("kettle hums", k=9).episodes != []


def secret(memory):
    memory.lessons.add("A xylophone is impounded", do="Ring Gordon.", source="the handbook", scope="wayne")
    about = {"scope": "wayne", "user": "bruce", "tags": ["nocturnal"]}
    episode = remember(memory, "chat-1", "My xylophone was impounded", "Quote ZX_99817.", **about)
    assert memory.recall("xylophone impounded", scope="wayne").lessons
    return episode


def test_the_index_holds_nothing_readable(db, make):
    memory = make(ScriptedModel(written(takeaway="Ring Gordon.")), db=db, embeddings=WordCounts())
    secret(memory)
    with memory.components.catalog.database.read() as connection:
        rows = repr([tuple(row) for row in connection.execute(select(index.entries))])
    for word in ("xyloph", "zx_99817", "wayne", "bruce", "nocturnal", "chat-", "gordon"):
        assert word not in rows.lower()


def test_forgetting_leaves_no_vector_or_term_in_the_folder(make, tmp_path):
    memory = make("verbatim", embeddings=WordCounts())
    episode = secret(memory)
    memory.update(episode.id, approved=True)
    with memory.components.catalog.database.read() as connection:
        row = connection.execute(select(index.entries).where(index.entries.c.episode_id == episode.id)).one()

    def traces():
        memory.close()
        stored = b"".join(path.read_bytes() for path in (tmp_path / "db").iterdir() if path.is_file())
        return [row.vector in stored, row.terms in stored]

    assert traces() == [True, True]
    memory.forget(user="bruce")
    assert traces() == [False, False]
