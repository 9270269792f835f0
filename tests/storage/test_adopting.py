"""Taking over another program's episodes, and keeping a user's store filled."""

import json
from datetime import timedelta

import pytest
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore

from extractor import Episode, InputError, SetupError
from extractor.records import utc_now
from extractor.testing import ScriptedModel
from extractor.transfer import adopting
from tests.recall.cases import WordCounts
from tests.samples import PARCEL, written

EPISODES = ("memories", "episodes")
PRINTER = written(observation="The printer kept jamming.", action="I booked an engineer.")


def store_with(items):
    store = InMemoryStore()
    for (*namespace, key), value in items.items():
        store.put(tuple(namespace), key, value)
    return store


def test_what_the_plain_recipe_stored_is_adopted_and_recalled(db, make):
    import langmem

    store = InMemoryStore()
    recipe = langmem.create_memory_store_manager(
        ScriptedModel(written()), schemas=[Episode], namespace=EPISODES, store=store
    )
    recipe.invoke({"messages": PARCEL})
    (item,) = store.search(EPISODES)
    model = ScriptedModel()
    memory = make(model, db=db, store=store)

    assert memory.adopt(store, EPISODES).added == 1
    (hit,) = memory.recall("My parcel is late").episodes
    assert hit.content == written()
    assert hit.occurred_at == item.created_at
    assert "I sent a replacement." in memory.recall("My parcel is late").as_prompt()
    assert model.requests == []


def test_a_second_run_adds_nothing_and_takes_over_an_edit_at_the_source(make):
    store = store_with({(*EPISODES, "a"): written(), (*EPISODES, "b"): PRINTER})
    memory = make()
    memory.adopt(store, EPISODES)
    store.put(EPISODES, "a", written(result="It came after all."))

    done = memory.adopt(store, EPISODES)

    assert done.added == 1
    assert done.skipped == 1
    assert sorted(e.content["result"] for e in memory.list()) == ["It came after all.", PRINTER["result"]]


def test_no_item_falls_between_two_pages(postgres_url, make, monkeypatch):
    monkeypatch.setattr(adopting, "ITEMS_PER_READ", 7)
    with PostgresStore.from_conn_string(postgres_url) as store:
        store.setup()
        # The items of one batch share the time by which the store pages.
        store.batch([PutOp(EPISODES, f"k{n}", written(result=f"Resent {n}.")) for n in range(60)])
        done = make(embeddings=WordCounts(32)).adopt(store, EPISODES)
    assert (done.added, done.problems) == (60, [])


@pytest.mark.parametrize(("slip", "added", "problems"), [(0, 5, 0), (1, 4, 1)])
def test_a_store_that_caps_its_reads_is_paged_and_an_overlap_is_reported(make, slip, added, problems):
    class Capped(InMemoryStore):
        def search(self, prefix, *, limit, offset=0, **options):
            start = offset - slip if offset == 2 else offset
            return super().search(prefix, limit=2, offset=start, **options)

    store = Capped()
    for number in range(5):
        store.put(EPISODES, f"k{number}", written(result=f"Resent {number}."))

    done = make().adopt(store, EPISODES)
    assert (done.added, len(done.problems)) == (added, problems)


def test_labels_can_name_the_user_and_the_scope(make):
    store = store_with(
        {("acme", "u1", "episodes", "a"): written(), ("acme", "u1", "profile", "b"): {"name": "Kim"}}
    )
    memory = make()

    done = memory.adopt(store, ("{scope}", "{user}", "episodes"), outcome="success")

    (episode,) = memory.list(scope="acme")
    assert episode.user == "u1"
    assert episode.outcome == "success"
    assert done.problems == []


def test_a_label_that_may_be_a_user_is_pointed_out_and_can_be_named_later(make, caplog):
    store = store_with({(*EPISODES, "u1", "a"): written()})
    memory = make()
    memory.adopt(store, EPISODES)
    assert "without a user" in caplog.text

    memory.adopt(store, (*EPISODES, "{user}"))
    assert [episode.user for episode in memory.list()] == ["u1"]


def test_what_was_forgotten_is_not_adopted_again(make):
    store = store_with({(*EPISODES, "u1", "a"): written()})
    memory = make()
    memory.adopt(store, (*EPISODES, "{user}"))
    assert memory.count() == 1
    memory.forget(user="u1")

    assert memory.adopt(store, (*EPISODES, "{user}")).skipped == 1
    assert memory.count() == 0


def test_items_that_do_not_fit_are_reported_and_the_rest_is_redacted_and_whole(make):
    store = store_with(
        {
            (*EPISODES, "note"): {"kind": "Memory", "content": {"content": "Likes tea."}},
            (*EPISODES, "text"): {"kind": "Memory", "content": "Likes tea."},
            (*EPISODES, "empty"): dict.fromkeys(written(), ""),
            (*EPISODES, "good"): written(
                action="I wrote to kim@example.com.", outcome="failure", channel="chat"
            ),
        }
    )
    memory = make()

    problems = memory.adopt(store, EPISODES).problems

    assert [problem.partition(":")[0] for problem in problems] == [
        f"memories/episodes/{key}" for key in ("note", "text", "empty")
    ]
    (episode,) = memory.list()
    assert episode.content["action"] == "I wrote to [EMAIL_1]."
    assert episode.outcome == "failure"
    assert episode.metadata == {"channel": "chat"}


@pytest.mark.parametrize("namespace", ["memories", (), ("memories", "{tenant}")])
def test_a_wrong_namespace_is_named(make, namespace):
    with pytest.raises(InputError, match="namespace"):
        make().adopt(InMemoryStore(), namespace)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_command_adopts_from_a_file_or_a_server(episodes, kind, request):
    source = "old.sqlite" if kind == "sqlite" else request.getfixturevalue("postgres_url")
    with (SqliteStore if kind == "sqlite" else PostgresStore).from_conn_string(source) as store:
        store.setup()
        store.put(("memories", "u1"), "a", {"kind": "Episode", "content": written()})
        store.put(("memories_old", "u2"), "b", PRINTER)

    assert episodes("adopt", source, "memories/{user}", "--json").json["added"] == 1
    assert [episode["user"] for episode in episodes("list", "--json").lines] == ["u1"]


def test_the_command_leaves_a_file_alone_that_is_no_store(episodes, tmp_path):
    (tmp_path / "empty.sqlite").touch()

    refused = episodes("adopt", "empty.sqlite", "memories")

    assert "no such table" in refused.err
    assert (tmp_path / "empty.sqlite").read_bytes() == b""


def test_an_episode_written_by_hand_is_approved_and_added_once(make):
    memory = make()
    memory.approved_only = True

    first = memory.add_episode(written(), takeaway="Trace the parcel before you resend it.", tags=["policy"])
    again = memory.add_episode(written(), takeaway="Trace the parcel before you resend it.", tags=["policy"])

    assert again == first
    assert [hit.id for hit in memory.recall("My parcel is late", tags=["policy"]).episodes] == [first.id]
    assert first.occurred_at > utc_now() - timedelta(minutes=5)


def test_an_episode_written_by_hand_is_checked_against_the_schema(episodes):
    fields = [part for name, text in written().items() for part in ("--set", f"{name}={text}")]

    assert "thoughts" in episodes("add-episode", *fields[:2]).err
    assert "no field mood" in episodes("add-episode", *fields, "--set", "mood=fine").err
    assert json.loads(episodes("add-episode", *fields, "--json").out)["content"] == written()


def test_an_in_memory_store_is_filled_again_after_a_restart(make):
    before = make(store=InMemoryStore())
    before.extract(PARCEL)
    before.lessons.add("A parcel is late", do="Trace it", source="the handbook")

    store = InMemoryStore()
    after = make(store=store)

    assert len(after.recall("My parcel is late").episodes) == 1
    assert len(store.search(("lessons",))) == 1


def test_a_lasting_store_that_is_empty_gets_a_warning_and_can_be_filled(make, caplog):
    make(store=InMemoryStore()).extract(PARCEL)
    with SqliteStore.from_conn_string(":memory:") as store:
        memory = make(store=store)
        assert memory.recall("My parcel is late").episodes == []
        assert "republish" in caplog.text

        assert memory.republish() == 1
        assert len(memory.recall("My parcel is late").episodes) == 1


def test_a_deployments_store_is_taken_over_only_by_a_db_that_has_none_of_its_own(make, tmp_path):
    memory = make()
    store = InMemoryStore()
    memory.components.catalog.store.hand_over(store)
    memory.extract(PARCEL)
    assert len(store.search(("episodes",))) == 1

    other = make(db=tmp_path / "other")
    other.extract(PARCEL)
    other.components.catalog.store.hand_over(InMemoryStore())
    with pytest.raises(SetupError, match="its own store"):
        other.recall("My parcel is late")
