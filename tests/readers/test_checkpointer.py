import socket
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypedDict

import ormsgpack
import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import interrupt
from sqlalchemy import make_url

from tests.readers.agents import parcel_model, track
from tests.readers.support import calls, only_problem, read_all, read_one, roles, turns


@pytest.fixture(params=["sqlite", "postgres"])
def checkpointer(request, tmp_path):
    """A real saver, and where it is."""
    on_disk = request.param == "sqlite"
    location = str(tmp_path / "my threads?.db") if on_disk else request.getfixturevalue("postgres_url")
    with (SqliteSaver if on_disk else PostgresSaver).from_conn_string(location) as saver:
        saver.setup()
        yield saver, location


def thread(name):
    return {"configurable": {"thread_id": name}, "metadata": {"user_id": "u7"}}


def one_node_graph(state, node, saver, **options):
    return StateGraph(state).add_node("reply", node).add_edge(START, "reply").compile(saver, **options)


def write_thread(path):
    with SqliteSaver.from_conn_string(str(path)) as saver:
        graph = one_node_graph(MessagesState, lambda state: {"messages": [AIMessage("Hello")]}, saver)
        graph.invoke({"messages": [("user", "Hi")]}, thread("t"))
    return path


def test_a_finished_thread_is_read_from_a_live_checkpointer(checkpointer):
    saver, location = checkpointer
    agent = create_agent(parcel_model(), [track], checkpointer=saver)
    for text in ("Where is it?", "Thanks"):
        agent.invoke({"messages": [("user", text)]}, thread("t1"))
    conversation = read_one(location)
    assert conversation.id == "t1"
    assert conversation.user == "u7"
    assert roles(conversation) == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert calls(conversation) == [("track", {"parcel": 7})]
    assert abs(datetime.now(UTC) - conversation.ended_at) < timedelta(hours=1)


def test_unfinished_threads_are_left_out_and_counted(checkpointer):
    saver, location = checkpointer

    def reply(state):
        if state["messages"][-1].content == "ask":
            interrupt("May I?")
        if state["messages"][-1].content == "crash":
            raise RuntimeError
        return {"messages": [AIMessage("Done")]}

    graph = one_node_graph(MessagesState, reply, saver)
    graph.invoke({"messages": [("user", "fine")]}, thread("finished"))
    graph.invoke({"messages": [("user", "ask")]}, thread("interrupted"))
    graph.invoke({"messages": [("user", "fine")]}, thread("paused"), interrupt_before=["reply"])
    with pytest.raises(RuntimeError):
        graph.invoke({"messages": [("user", "crash")]}, thread("failed"))
    create_agent(parcel_model(), [track], checkpointer=saver, interrupt_before=["tools"]).invoke(
        {"messages": [("user", "Where is it?")]}, thread("before a tool")
    )
    conversations, (problem,) = read_all(location)
    assert [conversation.id for conversation in conversations] == ["finished"]
    assert problem.is_warning
    assert "4 of 5 threads" in problem.cause


@pytest.mark.parametrize("snapshot_frequency", [4, 100])
def test_a_delta_channel_is_replayed(checkpointer, snapshot_frequency):
    saver, location = checkpointer

    def add_all(messages, updates):
        for update in updates:
            messages = add_messages(messages, update)
        return messages

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(add_all, snapshot_frequency=snapshot_frequency)]

    graph = one_node_graph(State, lambda state: {"messages": AIMessage(f"{len(state['messages'])}")}, saver)
    for update in (
        [HumanMessage("a", id="a")],
        [HumanMessage("b", id="b")],
        [RemoveMessage("a"), HumanMessage("B", id="b")],
    ):
        state = graph.invoke({"messages": update}, thread("t"))
    assert [text for _, text in turns(read_one(location))] == [
        message.content for message in state["messages"]
    ]


def test_the_sqlite_file_is_not_changed(tmp_path):
    path = write_thread(tmp_path / "threads.db")
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = DELETE; ALTER TABLE writes DROP COLUMN task_path")
    before = path.read_bytes()
    assert turns(read_one(path)) == [("user", "Hi"), ("assistant", "Hello")]
    assert path.read_bytes() == before


def test_a_checkpoint_never_runs_what_it_names(tmp_path):
    path = write_thread(tmp_path / "threads.db")
    witness = tmp_path / "made"
    call = ormsgpack.Ext(0, ormsgpack.packb(["os", "mkdir", str(witness)]))
    checkpoint = {"ts": "2021-03-25", "channel_values": {"messages": [["user", "Hi"]], "other": call}}
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE checkpoints SET checkpoint = ?", (ormsgpack.packb(checkpoint),))
    assert turns(read_one(path)) == [("user", "Hi")]
    assert not witness.exists()


def test_an_encrypted_thread_is_reported(tmp_path):
    path = write_thread(tmp_path / "threads.db")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE checkpoints SET type = 'msgpack+aes'")
    assert "(thread t): it is encrypted" in str(only_problem(path))


def test_another_sqlite_database_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    assert "no LangGraph checkpoints" in only_problem(tmp_path / "other.db").cause


def test_a_postgres_problem_never_shows_the_password(postgres_url):
    assert "no LangGraph checkpoints" in only_problem(postgres_url).cause
    url = (
        make_url(postgres_url)
        .set(password="hunter2", database="absent")
        .render_as_string(hide_password=False)
    )
    for wrong in (url, url.replace("hunter2", "hunter2%zz")):
        problem = only_problem(wrong)
        assert "cannot be read" in problem.cause
        assert "hunter2" not in str(problem)


@pytest.mark.parametrize(
    ("login", "query", "is_named"),
    [
        ("me:hunter2@", "", True),
        ("", "?password=hunter2", True),
        ("", "?password=x@hunter2", False),
        ("", "?user=me@shop&password=hunter2", False),
    ],
)
def test_a_password_is_not_shown_wherever_the_url_holds_it(login, query, is_named):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}/threads"
        problem = only_problem(f"postgresql://{login}{address}{query}")
    assert problem.place == (f"postgresql://{address}" if is_named else "postgresql://…")
    assert "hunter2" not in problem.cause
