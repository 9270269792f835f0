"""Memory in a hand-built StateGraph. Needs GROQ_API_KEY."""

from langchain.chat_models import init_chat_model
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from extractor import ConversationTracker, EpisodeManager

memory = EpisodeManager()
tracker = ConversationTracker(memory)
model = init_chat_model("groq:openai/gpt-oss-120b")


def answer(state, config):
    guidance = tracker.before_model(state["messages"], conversation_id=config["configurable"]["thread_id"])
    system = guidance.added_to("You are a shop's support agent.")
    return {"messages": model.invoke([("system", system), *guidance.with_notes(state["messages"])])}


def record(state, config):
    tracker.after_turn(state["messages"], conversation_id=config["configurable"]["thread_id"])


builder = StateGraph(MessagesState).add_sequence([answer, record]).add_edge(START, "answer")
graph = builder.compile(checkpointer=InMemorySaver())

with tracker:
    for thread, text in [("monday", "My parcel is a week late."), ("tuesday", "My parcel has not arrived.")]:
        state = graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": thread}})
        print(state["messages"][-1].text)
        memory.drain()  # Only so that this short script need not wait ten minutes.
