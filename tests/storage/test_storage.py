"""One contract for every backend and store."""

import asyncio
import copy
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import example, given
from hypothesis import strategies as st
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite import AsyncSqliteStore, SqliteStore

from extractor import InputError, NotFoundError, SetupError, StorageError
from extractor.storage import sessions
from extractor.storage.migrations import VERSION_TABLE
from extractor.storage.store import namespace
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, REFUSED, chat, records, written


@pytest.fixture(params=["sqlite", "in-memory", "in-memory with an index", "postgres"])
def anywhere(request, make):
    """A manager, once with each kind of LangGraph store."""
    if request.param == "postgres":
        return make(db=request.getfixturevalue("postgres_url"))
    index = {"dims": 8, "embed": DeterministicFakeEmbedding(size=8)} if "index" in request.param else None
    return make(store=None if request.param == "sqlite" else InMemoryStore(index=index))


def test_an_episode_reaches_the_store_in_langmems_shape_with_its_origin(anywhere):
    happened = datetime(2021, 5, 4, tzinfo=UTC)
    (episode,) = anywhere.extract(
        PARCEL, conversation_id="c1", scope="a@b.example", user="u7", ended_at=happened
    ).episodes

    value = anywhere.store.get(("episodes", "a@b~2Eexample"), episode.id).value
    assert value["kind"] == "Episode"
    assert sorted(value["content"]) == ["action", "observation", "result", "thoughts"]
    assert (episode.conversation_id, episode.scope, episode.user) == ("c1", "a@b.example", "u7")
    assert episode.occurred_at == happened
    assert episode.recorded_at > happened
    assert "scripted" in episode.model
    assert episode.recipe
    assert anywhere.get(episode.id) == episode


def test_the_same_conversation_costs_nothing_and_a_changed_one_replaces_it(anywhere):
    first = anywhere.extract(PARCEL, conversation_id="c1")
    again = anywhere.extract(PARCEL, conversation_id="c1")
    assert again.status == "unchanged"
    assert again.episodes == first.episodes
    assert len(anywhere.chat_model.requests) == 1

    anywhere.extract(PASSWORD, conversation_id="c1")
    (published,) = anywhere.store.search(("episodes",))
    assert published.value["content"]["observation"] == PASSWORD[0]["content"]
    assert anywhere.count() == 1


def test_scopes_never_see_each_other(anywhere):
    anywhere.extract(PARCEL, conversation_id="c1", scope="acme")
    anywhere.extract(PARCEL, conversation_id="c1", scope="acme.eu")

    assert [hit.scope for hit in anywhere.recall("my parcel is late", scope="acme", k=5).episodes] == ["acme"]
    assert not anywhere.recall("my parcel is late")
    assert anywhere.list() == []
    assert anywhere.count(scope=None) == 2


def test_update_and_delete_reach_the_store_and_recall(anywhere):
    (episode,) = anywhere.extract(PARCEL).episodes
    anywhere.update(episode.id, {"result": "A refund was paid."})
    assert anywhere.recall("my parcel is late").episodes[0].content["result"] == "A refund was paid."

    anywhere.delete(episode.id)
    assert not anywhere.recall("my parcel is late")
    assert anywhere.store.search(("episodes",)) == []
    with pytest.raises(NotFoundError, match=episode.id):
        anywhere.get(episode.id)


def test_what_is_deleted_in_the_store_is_not_recalled_until_it_is_published_again(anywhere):
    (episode,) = anywhere.extract(PARCEL).episodes
    anywhere.store.delete(("episodes", "default"), episode.id)
    assert not anywhere.recall("my parcel is late")

    assert anywhere.republish() == 1
    assert anywhere.recall("my parcel is late").episodes[0].id == episode.id


def test_nul_and_lone_surrogates_are_stored(anywhere):
    report = anywhere.extract(
        chat("a \0 parcel \ud83d is late", "I have sent another."), scope="s\0", metadata={"k\0": "\udc00"}
    )
    assert anywhere.get(report.episodes[0].id).user_turns == ["a \ufffd parcel \ufffd is late"]


def test_listing_filters_agree_on_both_backends(memory):
    day = datetime(2026, 3, 1, tzinfo=UTC)
    memory.extract(
        PARCEL, conversation_id="a", user="u1", ended_at=day, metadata={"tags": ["vip"], "tier": 2}
    )
    memory.extract(
        REFUSED, conversation_id="b", user="u2", ended_at=day + timedelta(1), metadata={"tier": 10}
    )

    def ids(**where):
        listed = [episode.conversation_id for episode in memory.list(**where)]
        assert memory.count(**where) == len(listed)
        return listed

    assert ids() == ["b", "a"]
    assert ids(user="u1") == ["a"]
    assert ids(tags=["vip"]) == ["a"]
    assert ids(metadata={"tier": 2}) == ["a"]
    assert ids(until=day + timedelta(1)) == ["a"]
    assert ids(since=day + timedelta(1)) == ["b"]
    assert ids(outcome="failure") == ["b"]
    assert [episode.conversation_id for episode in memory.list(limit=1, offset=1)] == ["a"]


def test_a_failed_store_loses_nothing(make):
    class Flaky(InMemoryStore):
        is_down = True

        def batch(self, ops):
            if self.is_down:
                raise ConnectionError("down")
            return super().batch(ops)

    store = Flaky()
    memory = make(store=store)
    with pytest.raises(StorageError, match="publishes them on the next run"):
        memory.extract(PARCEL)
    assert memory.status().unpublished == 1

    store.is_down = False
    assert memory.recall("my parcel is late").episodes
    assert memory.status().unpublished == 0


def test_a_failed_second_extraction_keeps_the_old_episodes(make):
    memory = make(ScriptedModel(written(), "Sorry, here is some prose."))
    memory.extract(PARCEL, conversation_id="c1")
    assert memory.extract(PASSWORD, conversation_id="c1").status == "failed"
    assert memory.recall("my parcel is late").episodes


def test_it_takes_langchain_messages_and_other_role_names_without_changing_them(make):
    memory = make()
    messages = [HumanMessage("Mail me at kim@example.com."), AIMessage("I have sent it.")]
    dicts = [
        {"role": "customer", "content": "My lamp broke."},
        {"role": "agent", "content": "I have sent one."},
    ]
    before = copy.deepcopy([messages, dicts])

    assert [memory.extract(given).status for given in (messages, dicts)] == ["stored", "stored"]
    assert [messages, dicts] == before


def test_it_works_from_threads_and_inside_a_running_loop(memory):
    async def use():
        assert memory.extract(PASSWORD).status == "stored"
        (episode,) = (await memory.aextract(PARCEL)).episodes
        assert (await memory.arecall("my parcel is late and has not arrived")).episodes[0].id == episode.id
        assert (await memory.aupdate(episode.id, approved=True)) == await memory.aget(episode.id)
        await memory.adelete(episode.id)
        assert await memory.acount() == 1
        assert len(await memory.alist()) == 1

    asyncio.run(use())
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda record: memory.extract(record["messages"], scope="t"), records(16)))
    assert len(memory.store.search(("episodes", "t"), limit=99)) == 16


@pytest.mark.parametrize(
    ("messages", "about", "cause"),
    [
        ("hello", {}, "list of messages"),
        ([], {"conversation_id": "c9"}, "c9 has no messages"),
        (PARCEL, {"outcome": "great"}, "outcome"),
        (PARCEL, {"scope": ""}, "scope"),
    ],
)
def test_bad_arguments_are_named(make, messages, about, cause):
    with pytest.raises(InputError, match=cause):
        make().extract(messages, **about)


def test_the_migrations_build_exactly_the_tables_in_the_code(memory):
    def is_ours(name, kind, parents):
        return kind != "table" or name.startswith("episode_")

    options = {"include_name": is_ours, "version_table": VERSION_TABLE}
    tables = sessions.metadata  # Its table is the only one that a manager does not import.
    with memory.components.catalog.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=options), tables) == []


def test_a_stores_default_ttl_does_not_expire_episodes(make):
    with SqliteStore.from_conn_string(":memory:", ttl={"default_ttl": -1}) as store:
        store.setup()
        store.put(("notes",), "theirs", {})
        memory = make(store=store)
        memory.extract(PARCEL)

        assert store.sweep_ttl() == 1
        assert memory.recall("my parcel is late").episodes


def test_a_sync_call_on_an_async_stores_own_loop_is_refused_and_its_twin_works(make):
    async def use():
        async with AsyncSqliteStore.from_conn_string(":memory:") as store:
            await store.setup()
            memory = make(store=store)
            await memory.aextract(PARCEL)
            memory.submit(PASSWORD)
            for call in (
                lambda: memory.recall("my parcel is late"),
                lambda: memory.extract(REFUSED),
                lambda: memory.extract_many(records(3)),
                lambda: memory.forget(user="ann"),
                memory.drain,
            ):
                with pytest.raises(SetupError, match="block the event loop that your AsyncSqliteStore"):
                    call()
            await memory.adrain()
            assert (await memory.arecall("I forgot my password")).episodes
            store._task.cancel()

    asyncio.run(use())


@pytest.mark.parametrize("place", [".episodes", "made before", "."])
def test_git_sees_nothing_of_a_db_and_all_of_the_users_own_files(make, tmp_path, place):
    (tmp_path / "made before").mkdir()
    (tmp_path / "notes.txt").touch()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    make(db=tmp_path / place).extract(PARCEL)

    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path, text=True)
    assert [name for name in listed.split() if not name.endswith((".lock", ".gitignore"))] == ["notes.txt"]


def test_a_newer_db_is_refused(make, tmp_path):
    make().extract(PARCEL)
    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite")) as connection, connection:
        connection.execute("UPDATE episode_format SET version_num = '0999'")
    with pytest.raises(SetupError, match=r"format 0999.*Upgrade"):
        make().count()


def test_a_db_remembers_its_store_and_schema(make, tmp_path):
    make(store=InMemoryStore()).extract(PARCEL)
    with pytest.raises(SetupError, match="--app"):
        make().recall("my parcel is late")

    make(db=tmp_path / "other").extract(PARCEL)
    with pytest.raises(SetupError, match="reprocess"):
        make(db=tmp_path / "other", schema="support").extract(PASSWORD)


@given(st.text(min_size=1), st.text(min_size=1))
@example("a.b", "a~2Eb")
@example("a.b", "a_b")
@example("a.b", "a b")
@example("a.b", "ab")
def test_different_scopes_get_different_valid_namespaces(one, other):
    assert "." not in namespace("episodes", one)[1]
    assert (namespace("episodes", one) == namespace("episodes", other)) == (one == other)
