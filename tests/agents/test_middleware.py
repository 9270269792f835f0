"""What the middleware shows a real `create_agent` agent, and how it stays out of its way."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt, wrap_model_call
from langchain_core.tools import tool
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from extractor import create_search_tool
from extractor.testing import ScriptedModel
from tests.agents.support import DONE, LATE, agent_with, ask, caller, find, on, said
from tests.provider import MODEL
from tests.samples import PARCEL, PASSWORD, chat, tool_use, wait_for


class BlockModel(ScriptedModel):
    @property
    def _llm_type(self):
        return "anthropic-chat"


@pytest.mark.parametrize("is_async", [False, True])
def test_the_first_conversation_appears_in_the_seconds_prompt(memory, attach, is_async):
    model = ScriptedModel(DONE)
    saver = InMemorySaver()
    middleware = attach(memory, after=0, worker=True)
    agent = agent_with(model, middleware, system_prompt="Be kind.", checkpointer=saver)
    ask(agent, LATE, "one", is_async=is_async)
    wait_for(lambda: memory.recall(LATE))
    state = ask(agent, "My parcel is late too.", "two", is_async=is_async)
    middleware.close()

    first, second = (request[0].content for request in model.requests)
    assert first == "Be kind."
    assert second.startswith("Be kind.\n\n=== Past episodes ===")
    assert DONE in second
    assert list(state) == ["messages"]
    assert "Past episodes" not in str(list(saver.list(None)))


def test_a_later_task_follows_the_history_and_is_neither_checkpointed_nor_recorded(make, attach):
    memory = make("verbatim")
    memory.extract(PARCEL)
    memory.extract(PASSWORD)
    model = ScriptedModel("Let me look.")
    agent = agent_with(model, attach(memory), system_prompt="Be kind.")
    turns = [LATE, "Also, I forgot my password and cannot log in.", "Yes."]
    for text in turns:
        state = ask(agent, text)

    first, second, third = ([message.content for message in request] for request in model.requests)
    assert "reset link" not in first[0]
    assert "reset link" in second[-1]
    assert second[: len(first)] == first
    assert third[: len(second)] == second
    assert [message.content for message in state["messages"]][::2] == turns
    assert said(memory)[::2] == turns


def test_the_block_is_a_content_block_of_its_own_where_the_provider_caches_by_block(make, attach):
    memory = make()
    memory.extract(PARCEL)
    model = BlockModel(DONE)
    ask(agent_with(model, attach(memory), system_prompt="Be kind."), LATE)

    own, block = model.requests[0][0].content
    assert own == {"type": "text", "text": "Be kind."}
    assert block["text"].startswith("=== Past episodes ===")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_later_middleware_that_drops_the_block_is_reported_once(make, attach, caplog, is_async):
    @dynamic_prompt
    def replacing(request):
        return "Be brief."

    memory = make()
    memory.extract(PARCEL)
    ask(agent_with(ScriptedModel(DONE), replacing, attach(memory)), LATE, "right", is_async=is_async)
    assert not caplog.text

    agent = agent_with(ScriptedModel(DONE), attach(memory), replacing)
    for thread in ("one", "two"):
        ask(agent, LATE, thread, is_async=is_async)
    assert caplog.text.count("Put EpisodeMiddleware after it") == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_recall_is_a_step_of_its_own_in_a_trace(make, attach, is_async):
    def descendants(run):
        return [run, *(one for child in run.child_runs for one in descendants(child))]

    memory = make()
    memory.extract(PARCEL)
    trace = RunCollectorCallbackHandler()
    agent = agent_with(ScriptedModel(DONE), attach(memory)).with_config(callbacks=[trace])
    ask(agent, LATE, is_async=is_async)

    [step] = [run for run in descendants(trace.traced_runs[0]) if run.name == "recall_episodes"]
    assert step.inputs["conversation_id"] == "t"
    assert "Past episodes" in str(step.outputs)
    assert not step.child_runs


def test_a_tool_that_the_agent_lacks_is_not_suggested(make, attach):
    memory = make("verbatim")
    for day in ("Monday", "Tuesday", "Friday"):
        found = [*tool_use("find", "lost", order="a"), ("assistant", DONE)]
        memory.extract([*chat(f"{LATE} It was due on {day}."), *found], outcome="success")
    model = ScriptedModel(DONE)
    ask(agent_with(model, attach(memory), tools=[find]), LATE, "with")
    ask(agent_with(model, attach(memory)), LATE, "without")

    assert ["find(" in request[-1].text for request in model.requests] == [True, False]


def test_it_takes_recalls_filters_and_a_holdout(make, attach):
    memory = make()
    memory.extract(PARCEL, metadata={"policy": "v1"})
    model = ScriptedModel(DONE)
    for at, options in enumerate(
        [{"metadata": {"policy": "v1"}}, {"metadata": {"policy": "v2"}}, {"holdout": 1}]
    ):
        ask(agent_with(model, attach(memory, **options)), LATE, f"t{at}")

    assert ["Past episodes" in request[0].text for request in model.requests] == [True, False, False]
    assert memory.status().pending == 3
    with pytest.raises(TypeError, match="hold_out"):
        attach(memory, hold_out=0.1)


def test_its_worker_keeps_to_the_daily_budget(make, attach, groq):
    memory = make(MODEL)
    memory.daily_budget = 0.000001
    ask(agent_with(ScriptedModel(DONE), attach(memory, after=0, worker=True)), LATE)
    wait_for(lambda: "budget" in memory.status().model_dump_json(exclude={"daily_budget"}))
    assert not groq.requests

    memory.daily_budget = 1
    wait_for(lambda: memory.count())


def test_scope_and_user_can_come_from_the_runtime(make, attach, caplog):
    @dataclass
    class Caller:
        tenant: str | None
        name: str

    memory = make()
    middleware = attach(memory, scope=lambda r: r.context.tenant, user=lambda r: r.context.name)
    agent = create_agent(ScriptedModel(DONE), middleware=[middleware], context_schema=Caller)
    for tenant in ("acme", None):
        ask(agent, LATE, context=Caller(tenant, "u7"))

    assert memory.conversation("t", scope="acme").user == "u7"
    assert memory.status().pending == 1
    assert "The scope= function returned nothing" in caplog.text


@pytest.mark.parametrize(
    ("context", "remedy"), [(None, "pass context= to every invoke"), ({"id": 7}, "whose context is a dict")]
)
def test_a_user_function_that_fails_is_reported_with_its_remedy(make, attach, caplog, context, remedy):
    memory = make()
    state = ask(agent_with(ScriptedModel(DONE), attach(memory, user=caller)), LATE, context=context)

    assert state["messages"][-1].text == DONE
    assert caplog.text.count("The user= function raised") == 1
    assert remedy in caplog.text
    assert memory.status().pending == 0


def test_the_agent_goes_on_when_memory_is_broken_or_keyless(make, attach, tmp_path, caplog):
    (tmp_path / "file").write_text("not a folder")
    cases = {
        "Recall failed": attach(make(db=tmp_path / "file")),
        "GROQ_API_KEY": attach(make(MODEL), worker=True),
    }
    for logged, middleware in cases.items():
        state = ask(agent_with(ScriptedModel(DONE), middleware), LATE)
        middleware.close()
        assert state["messages"][-1].text == DONE
        assert logged in caplog.text
    assert LATE not in caplog.text


def test_stalled_memory_holds_no_thread_of_the_event_loop(make, attach, monkeypatch, caplog):
    class Watched(ThreadPoolExecutor):
        def submit(self, call, *arguments, **keywords):
            handed.append(call)
            return super().submit(call, *arguments, **keywords)

    async def turn(agent):
        asyncio.get_running_loop().set_default_executor(Watched(1))
        await agent.ainvoke({"messages": [("user", LATE)]}, on("t"))

    @wrap_model_call
    async def idle(request, handler):
        return await handler(request)

    handed = []
    asyncio.run(turn(agent_with(ScriptedModel(DONE), idle)))
    without_memory = len(handed)
    memory = make()
    released = threading.Event()
    monkeypatch.setattr(memory, "recall", lambda *a, **k: released.wait(60))
    handed.clear()
    asyncio.run(turn(agent_with(ScriptedModel(DONE), attach(memory, timeout=0.05))))
    released.set()

    assert "goes on without memory" in caplog.text
    assert len(handed) == without_memory
    wait_for(lambda: memory.status().pending and said(memory) == [LATE, DONE])


def test_a_turn_during_an_outage_is_recorded_and_extracted_once_the_db_is_back(make, attach, tmp_path):
    obstacle = tmp_path / "db/catalog.sqlite"
    obstacle.mkdir(parents=True)
    memory = make()
    agent = agent_with(ScriptedModel(DONE), attach(memory, after=0, worker=True))
    ask(agent, LATE, "during")
    obstacle.rmdir()
    ask(agent, LATE, "after")

    wait_for(lambda: memory.count() == 2)
    assert said(memory, "during") == [LATE, DONE]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_after_a_turn_records_its_own(make, attach):
    memory = make()
    agent = agent_with(ScriptedModel(DONE), attach(memory))
    ask(agent, LATE, "parent")
    child = multiprocessing.get_context("fork").Process(target=ask, args=(agent, LATE, "child"))
    child.start()
    child.join(60)

    assert said(memory, "child") == [LATE, DONE]


def test_closing_leaves_no_threads(make, attach):
    memory = make()
    memory.extract(PARCEL)
    before = set(threading.enumerate())
    middleware = attach(memory, worker=True)
    ask(agent_with(ScriptedModel(DONE), middleware), LATE)
    assert set(threading.enumerate()) - before

    middleware.close()
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_episodes_go_to_the_runtimes_store_when_asked(make, attach, caplog):
    store = InMemoryStore()
    memory = make()
    middleware = attach(memory, use_runtime_store=True)
    ask(agent_with(ScriptedModel(DONE), middleware), LATE, "storeless")
    assert "Pass store= to create_agent" in caplog.text

    model = ScriptedModel(DONE)
    agent = agent_with(model, middleware, store=store)
    ask(agent, LATE, "one")
    memory.drain()
    ask(agent, LATE, "two")
    assert [item.value["conversation_id"] for item in store.search(("episodes",))] == ["one"]
    assert DONE in model.requests[1][0].text


def test_extraction_inside_a_graph_does_not_leak_into_its_stream(make):
    memory = make()

    @tool
    def remember() -> str:
        """Extract now."""
        return memory.extract(PARCEL).status

    agent = create_agent(ScriptedModel({}, DONE), [remember])
    stream = agent.stream({"messages": [("user", "Go")]}, stream_mode="messages")
    assert [message.text for message, _ in stream] == ["", "stored", DONE]


def test_an_agent_can_search_with_a_tool_but_not_choose_the_scope(make):
    memory = make()
    memory.extract(PARCEL, scope="acme")
    search = create_search_tool(memory, scope="acme")
    state = ask(create_agent(ScriptedModel({"situation": LATE}, DONE), [search]), "Help")

    assert list(search.tool_call_schema.model_fields) == ["situation"]
    assert "\nExample (" in state["messages"][2].text
    assert "No similar" in create_search_tool(memory).invoke({"situation": LATE})


@pytest.mark.parametrize("thread", ["t", None])
@pytest.mark.parametrize(("holdout", "answer"), [(0, "Example ("), (1, "No similar")])
def test_the_search_tool_gives_nothing_to_a_conversation_that_is_held_out(
    make, attach, thread, holdout, answer
):
    memory = make()
    memory.extract(PARCEL)
    model, tools = ScriptedModel({"situation": LATE}, DONE), [create_search_tool(memory)]
    saver = {} if thread else {"checkpointer": None}
    agent = agent_with(model, attach(memory, holdout=holdout), tools=tools, **saver)
    assert answer in ask(agent, "Help", thread)["messages"][2].text
