"""The stored transcript says what really happened, and who said it."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    PIIDetectionError,
    PIIMiddleware,
    SummarizationMiddleware,
    ToolCallLimitMiddleware,
    before_model,
)
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from extractor.records.conversation import part_id
from extractor.testing import ScriptedModel
from tests.agents.support import DONE, LATE, agent_with, ask, caller, find, on, said
from tests.samples import PARCEL, on_disk


@tool
def refund(amount: int) -> str:
    """Pay money back."""
    return f"paid {amount}"


def answers():
    return ScriptedModel(*(f"a{n}" for n in range(1, 10)))


@pytest.mark.parametrize("user", [None, "ann"])
@pytest.mark.parametrize("history", ["summarised", "no checkpointer"])
def test_earlier_turns_are_never_overwritten(make, attach, history, user):
    memory = make()
    summary = SummarizationMiddleware(ScriptedModel("So far."), trigger=("messages", 3), keep=("messages", 1))
    saver = InMemorySaver() if history == "summarised" else None
    agent = agent_with(answers(), summary, attach(memory, user=user), checkpointer=saver)
    for text in ("u1", "u2", "u3"):
        ask(agent, text)

    turns = [m.content for m in memory.transcript("t").messages if m.role != "system"]
    assert turns == ["u1", "a1", "u2", "a2", "u3", "a3"]


def test_a_history_trimmed_to_its_first_and_last_messages_is_no_edit(make, attach):
    @before_model
    def trim(state, runtime):
        kept = 2 if state["messages"][-1].type == "tool" else 1
        return {"messages": [RemoveMessage(m.id) for m in state["messages"][1:-kept]]}

    memory = make()
    agent = agent_with(ScriptedModel("a1", {"order": "a"}, "a2"), trim, attach(memory), tools=[find])
    ask(agent, "u1")
    ask(agent, "u2")

    assert said(memory) == ["u1", "a1", "u2", "", "lost", "a2"]


def test_a_history_trimmed_to_its_last_message_is_no_new_start(make, attach):
    @before_model
    def trim(state, runtime):
        return {"messages": [RemoveMessage(m.id) for m in state["messages"][:-1]]}

    memory = make()
    agent = agent_with(answers(), trim, attach(memory))
    ask(agent, "u1")
    # Chat interfaces name the latest checkpoint with every message.
    agent.invoke({"messages": [("user", "u2")]}, agent.get_state(on("t")).config)

    assert said(memory) == ["u1", "a1", "u2", "a2"]


def test_without_a_thread_id_chats_stay_apart_and_a_passed_back_history_continues(make, attach):
    memory = make()
    agent = create_agent(ScriptedModel(DONE), middleware=[attach(memory)])
    state = ask(agent, LATE, None)
    ask(agent, LATE, None)
    agent.invoke({"messages": [*state["messages"], ("user", "And the invoice?")]})
    memory.drain()

    assert sorted(episode.last_message for episode in memory.list()) == [2, 4]


def test_a_turn_that_ends_in_an_error_is_still_recorded(make, attach):
    memory = make()
    middleware = attach(memory)
    with pytest.raises(RuntimeError):
        ask(agent_with(ScriptedModel({"order": "a"}, RuntimeError("down")), middleware, tools=[find]), LATE)
    middleware.close()

    assert said(memory) == [LATE, "", "lost"]


@pytest.mark.parametrize("is_guard_first", [False, True])
@pytest.mark.parametrize(
    ("guard", "reply"),
    [
        (ModelRetryMiddleware(max_retries=0, on_failure=lambda error: "Try later."), TimeoutError()),
        (ModelCallLimitMiddleware(run_limit=1), {"order": "a"}),
        (ToolCallLimitMiddleware(run_limit=0, exit_behavior="end"), {"order": "a"}),
    ],
    ids=["failed", "model capped", "tool capped"],
)
def test_a_notice_in_place_of_an_answer_is_no_reply(make, attach, guard, reply, is_guard_first):
    memory = make()
    pair = [guard, attach(memory)]
    agent = agent_with(ScriptedModel(reply, DONE), *(pair if is_guard_first else pair[::-1]), tools=[find])
    notice = ask(agent, LATE)["messages"][-1].text
    ask(agent, "Hello?")

    messages = memory.transcript("t").messages
    assert [m.content for m in messages if m.role == "assistant" and m.content] == [DONE]
    assert [m.content for m in messages if m.role == "system"] == [notice]
    assert [m.content for m in messages if m.role == "user"] == [LATE, "Hello?"]


@pytest.mark.parametrize("is_guard_first", [False, True])
def test_what_a_guard_redacts_or_blocks_is_not_stored(make, attach, tmp_path, is_guard_first):
    def guarded(strategy):
        pair = [PIIMiddleware("patient", detector=r"PAT-\d+", strategy=strategy), middleware]
        return agent_with(ScriptedModel(DONE), *(pair if is_guard_first else pair[::-1]))

    memory = make()
    middleware = attach(memory)
    ask(guarded("redact"), "I am PAT-881.")
    with pytest.raises(PIIDetectionError):
        ask(guarded("block"), "I am PAT-881.", "blocked")
    middleware.close()

    assert said(memory) == ["I am [REDACTED_PATIENT].", DONE]
    assert memory.status().pending == 1
    assert not on_disk(tmp_path, "PAT-881")


def test_input_that_a_guard_answers_by_itself_is_not_stored(make, attach, caplog):
    @before_model(can_jump_to=["end"])
    def refuse(state, runtime):
        return {"messages": [AIMessage("I cannot help with that.")], "jump_to": "end"}

    memory = make()
    middleware = attach(memory)
    ask(agent_with(ScriptedModel(DONE), middleware, refuse), "Something forbidden.")
    middleware.close()

    assert memory.status().pending == 0
    assert "never reached the model" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{}, {"edit_notice": None}, {"interrupt_mode": "per_call"}],
    ids=["usual", "silent", "per call"],
)
def test_a_call_is_stored_as_the_reviewer_left_it(make, attach, options):
    memory = make()
    review = HumanInTheLoopMiddleware({"refund": True}, **options)
    agent = agent_with(ScriptedModel({"amount": 500}, "Done."), attach(memory), review, tools=[refund])
    ask(agent, "Refund my lamp.")
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 50}}}
    agent.invoke(Command(resume=edit if "interrupt_mode" in options else {"decisions": [edit]}), on("t"))
    ask(agent, "Thanks.")

    assert said(memory) == ["Refund my lamp.", "", "paid 50", "Done.", "Thanks.", "Done."]
    assert memory.transcript("t").messages[1].tool_calls[0].arguments == {"amount": 50}


@pytest.mark.parametrize("user", [None, "ann"])
def test_edits_and_regenerations_are_followed_by_any_process(memory, attach, user):
    saver = InMemorySaver()
    model = answers()

    def process():
        return agent_with(model, attach(memory, user=user), checkpointer=saver)

    agent = process()
    ask(agent, "u1")
    after_first = agent.get_state(on("t")).config
    ask(agent, "u2")
    first_branch = agent.get_state(on("t")).config

    process().invoke({"messages": [("user", "u2, edited")]}, after_first)
    assert said(memory) == ["u1", "a1", "u2, edited", "a3"]

    agent.invoke(None, next(s for s in agent.get_state_history(on("t")) if s.next == ("model",)).config)
    assert said(memory) == ["u1", "a1", "u2, edited", "a4"]

    agent.invoke({"messages": [("user", "u3")]}, first_branch)
    # With a user, a turn that is not stored could be somebody else's.
    assert said(memory) == (["u1", "a1", "u3", "a5"] if user else ["u1", "a1", "u2", "a2", "u3", "a5"])

    agent.invoke({"messages": [("user", "u1, edited")]}, list(agent.get_state_history(on("t")))[-1].config)
    assert said(memory) == ["u1, edited", "a6"]


def test_a_message_reworded_under_its_id_replaces_the_stored_one(make, attach):
    memory = make()
    agent = agent_with(answers(), attach(memory))
    first = ask(agent, "Write to the wrong address.")["messages"][0]
    agent.update_state(on("t"), {"messages": [HumanMessage("Write to ann@example.com.", id=first.id)]})
    ask(agent, "u2")

    assert said(memory) == ["Write to [EMAIL_1].", "a1", "u2", "a2"]


def test_a_subagents_task_is_a_part_of_its_own_that_is_forgotten_with_the_thread(memory, attach):
    middleware = attach(memory, user="ann")
    subagent = create_agent(ScriptedModel("There are 4."), middleware=[middleware])

    @tool
    def ask_stock(question: str) -> str:
        """Ask the stock agent."""
        return subagent.invoke({"messages": [("user", question)]})["messages"][-1].content

    model = ScriptedModel({"question": "Count the blue lamps."}, "We have four.")
    ask(agent_with(model, middleware, tools=[ask_stock]), "Any lamps left?")
    memory.drain()

    assert said(memory) == ["Any lamps left?", "", "There are 4.", "We have four."]
    [delegated] = memory.list(metadata={"delegated_by": "t"})
    assert said(memory, delegated.conversation_id) == ["Count the blue lamps.", "There are 4."]
    assert delegated.user == "ann"
    assert memory.forget(conversation_id="t").conversations == 2


@pytest.mark.parametrize(("delegated_by", "calls"), [(None, 2), ("t", 1)])
def test_no_preference_is_sought_in_a_subagents_task(make, track, delegated_by, calls):
    writer = ScriptedModel()
    memory = make(writer, preferences=True)
    track(memory).after_turn(PARCEL, conversation_id="stock", user="ann", delegated_by=delegated_by)
    memory.drain()

    assert len(writer.requests) == calls


def test_an_agent_that_is_a_node_of_a_graph_records_the_thread(make, attach):
    memory = make()
    builder = StateGraph(MessagesState).add_node("desk", create_agent(answers(), middleware=[attach(memory)]))
    graph = builder.add_edge(START, "desk").compile(checkpointer=InMemorySaver())
    ask(graph, "u1")
    ask(graph, "u2")

    assert said(memory) == ["u1", "a1", "u2", "a2"]


@pytest.mark.parametrize("processes", [1, 2])
def test_each_user_of_a_shared_thread_keeps_their_own_words(make, attach, tmp_path, caplog, processes):
    memory = make()
    memory.preferences.add("ann", subject="tone", context="always", value="Write in verse.")
    model = answers()
    saver = InMemorySaver()
    agents = [agent_with(model, attach(memory, user=caller), checkpointer=saver) for _ in range(processes)]
    for number, user in enumerate(["ann", "bob", "ann", "bob"]):
        ask(agents[number % processes], f"{user} says {number}", context={"user": user})

    assert not caplog.text
    assert said(memory) == ["ann says 0", "a1", "ann says 2", "a3"]
    assert said(memory, part_id("t", "bob")) == ["bob says 1", "a2", "bob says 3", "a4"]
    assert ["verse" in str(request) for request in model.requests] == [True, False, True, False]

    assert on_disk(tmp_path, "bob says")
    memory.forget(user="bob")
    ask(agents[0], "ann again", context={"user": "ann"})
    assert not on_disk(tmp_path, "bob says")
    assert on_disk(tmp_path, "ann says")
    memory.forget(user="ann")
    assert not on_disk(tmp_path, "ann says")


def test_a_turn_without_a_user_does_not_bring_the_others_words_with_it(make, attach):
    memory = make()
    agent = agent_with(answers(), attach(memory, user=caller))
    for user in ("ann", "bob", None):
        ask(agent, f"{user} speaks", context={"user": user})

    assert said(memory) == ["ann speaks", "a1", "None speaks", "a3"]


def test_a_reviewer_who_resumes_a_run_does_not_become_its_speaker(make, attach):
    memory = make()
    review = HumanInTheLoopMiddleware({"refund": True})
    model = ScriptedModel({"amount": 5}, "Done.")
    agent = agent_with(model, attach(memory, user=caller), review, tools=[refund])
    ask(agent, "Refund my lamp.", context={"user": "ann"})
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), on("t"), context={"user": "boss"})
    ask(agent, "Thanks.", context={"user": "ann"})

    assert said(memory) == ["Refund my lamp.", "", "paid 5", "Done.", "Thanks.", "Done."]
    assert memory.status().pending == 1
