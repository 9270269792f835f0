"""Real `create_agent` agents, with a scripted model."""

import asyncio
import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from extractor import EpisodeMiddleware, create_search_tool
from extractor.testing import ScriptedModel
from tests.provider import MODEL
from tests.samples import PARCEL, wait_for

LATE, DONE = "My parcel is late and has not arrived.", "I have sent a replacement."


@tool
def track(order: str) -> str:
    """Find a parcel."""
    return "lost"


@pytest.fixture
def attach():
    with ExitStack() as cleanup:
        yield lambda memory, **options: cleanup.enter_context(
            closing(EpisodeMiddleware(memory, **{"timeout": 60, **options}))
        )


def ask(agent, text, thread=None, *, is_async=False, **options):
    given = {"messages": [("user", text)]}, {"configurable": {"thread_id": thread} if thread else {}}
    return asyncio.run(agent.ainvoke(*given, **options)) if is_async else agent.invoke(*given, **options)


def said(memory, thread):
    return [message.content for message in memory.transcript(thread).messages]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_first_conversation_appears_in_the_seconds_prompt(memory, attach, is_async):
    model, saver = ScriptedModel(DONE), InMemorySaver()
    agent = create_agent(
        model, system_prompt="Be kind.", middleware=[attach(memory, after=0)], checkpointer=saver
    )
    ask(agent, LATE, "one", is_async=is_async)
    wait_for(memory.count)
    state = ask(agent, "My parcel is late too.", "two", is_async=is_async)

    first, second = (request[0].text for request in model.requests)
    assert first == "Be kind." and second.startswith("Be kind.\n\n=== Past episodes ===") and DONE in second
    assert list(state) == ["messages"] and "past_episodes" not in str(list(saver.list(None)))


def test_it_recalls_once_for_each_user_turn(make, attach, monkeypatch):
    memory, recalls = make(), []
    memory.extract(PARCEL)
    recall = memory.recall
    monkeypatch.setattr(memory, "recall", lambda *a, **k: recalls.append(1) or recall(*a, **k))
    model = ScriptedModel({"order": "a"}, {"order": "b"}, DONE)
    agent = create_agent(
        model, [track], middleware=[attach(memory, worker=False)], checkpointer=InMemorySaver()
    )

    ask(agent, LATE, "t")
    assert len(recalls) == 1 and all("\nExample (" in request[0].text for request in model.requests)
    ask(agent, "Thanks.", "t")
    assert len(recalls) == 2 and memory.status().workers == 0


def test_scope_and_user_can_come_from_the_runtime(make, attach):
    @dataclass
    class Caller:
        tenant: str | None
        name: str

    memory = make()
    middleware = attach(memory, scope=lambda r: r.context.tenant, user=lambda r: r.context.name, worker=False)
    agent = create_agent(ScriptedModel(DONE), middleware=[middleware], context_schema=Caller)
    for tenant in ("acme", None):
        ask(agent, LATE, "t", context=Caller(tenant, "u7"))
    assert memory.conversation("t", scope="acme").user == "u7" and memory.status().pending == 1


@pytest.mark.parametrize("history", ["summarised", "no checkpointer"])
def test_earlier_turns_are_never_overwritten(make, attach, history):
    memory = make()
    summary = SummarizationMiddleware(
        ScriptedModel("A summary."), trigger=("messages", 3), keep=("messages", 1)
    )
    agent = create_agent(
        ScriptedModel("a1", "a2", "a3"),
        middleware=[summary, attach(memory, worker=False)],
        checkpointer=InMemorySaver() if history == "summarised" else None,
    )
    for text in ("u1", "u2", "u3"):
        ask(agent, text, "t")
    turns = [m.content for m in memory.transcript("t").messages if m.role != "system"]
    assert turns == ["u1", "a1", "u2", "a2", "u3", "a3"]


def test_without_a_thread_id_chats_stay_apart_and_a_passed_back_history_continues(make, attach):
    memory = make()
    agent = create_agent(ScriptedModel(DONE), middleware=[attach(memory, worker=False)])
    state = ask(agent, LATE)
    ask(agent, LATE)
    agent.invoke({"messages": [*state["messages"], ("user", "And the invoice?")]})
    memory.drain()
    assert sorted(episode.last_message for episode in memory.list()) == [2, 4]


def test_a_turn_that_ends_in_an_error_is_still_recorded(make, attach):
    middleware = attach(memory := make(), worker=False)
    agent = create_agent(
        ScriptedModel({"order": "a"}, RuntimeError("down")), [track], middleware=[middleware]
    )
    with pytest.raises(RuntimeError):
        ask(agent, LATE, "t")
    middleware.close()
    assert said(memory, "t") == [LATE, "", "lost"]


def test_the_agent_goes_on_when_memory_is_broken_slow_or_keyless(make, attach, tmp_path, caplog, monkeypatch):
    (tmp_path / "file").write_text("not a folder")
    stuck, slow = threading.Event(), make()
    monkeypatch.setattr(slow, "recall", lambda *a, **k: stuck.wait(60))
    cases = {
        "Recall failed": attach(make(db=tmp_path / "file")),
        "without memory": attach(slow, timeout=0.05, worker=False),
        "GROQ_API_KEY": attach(make(MODEL)),
    }
    for logged, middleware in cases.items():
        assert (
            ask(create_agent(ScriptedModel(DONE), middleware=[middleware]), LATE)["messages"][-1].text == DONE
        )
        assert logged in caplog.text and LATE not in caplog.text
    stuck.set()


def test_extraction_inside_a_graph_does_not_leak_into_its_stream(make):
    memory = make()

    @tool
    def remember() -> str:
        """Extract now."""
        return memory.extract(PARCEL).status

    stream = create_agent(ScriptedModel({}, DONE), [remember]).stream(
        {"messages": [("user", "Go")]}, stream_mode="messages"
    )
    assert [message.text for message, _ in stream] == ["", "stored", DONE]


def test_an_agent_can_search_with_a_tool_but_not_choose_the_scope(make):
    (memory := make()).extract(PARCEL, scope="acme")
    search = create_search_tool(memory, scope="acme")
    state = ask(create_agent(ScriptedModel({"situation": LATE}, DONE), [search]), "Help")

    assert (
        list(search.tool_call_schema.model_fields) == ["situation"]
        and "\nExample (" in state["messages"][2].text
    )
    assert "No similar" in create_search_tool(memory).invoke({"situation": LATE})
