"""Memory in a hand-built StateGraph: recall once a turn, and record afterwards. Needs GROQ_API_KEY."""

import logging
from datetime import timedelta
from typing import Annotated

from langchain.chat_models import init_chat_model
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from extractor import EpisodeManager, ExtractorError

memory = EpisodeManager()
model = init_chat_model("groq:openai/gpt-oss-120b")


class State(MessagesState):
    examples: Annotated[str, UntrackedValue]  # Never checkpointed.


def recall(state, config):
    try:
        found = memory.recall(state["messages"], conversation_id=config["configurable"]["thread_id"])
    except ExtractorError:
        logging.exception("Going on without memory")
        return {"examples": ""}
    return {"examples": found.as_prompt()}


def answer(state):
    system = f"You are a shop's support agent.\n\n{state['examples']}"
    return {"messages": model.invoke([("system", system), *state["messages"]])}


def record(state, config):
    thread = config["configurable"]["thread_id"]
    try:
        memory.submit(state["messages"], conversation_id=thread, append=True, after=timedelta(minutes=10))
    except ExtractorError:
        logging.exception("This turn was not recorded")


builder = StateGraph(State).add_sequence([recall, answer, record]).add_edge(START, "recall")
graph = builder.compile(checkpointer=InMemorySaver())

with memory.worker():
    for thread, text in [
        ("monday", "My parcel is a week late."),
        ("tuesday", "My parcel has not arrived yet."),
    ]:
        state = graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": thread}})
        print(state["messages"][-1].text)
        memory.drain()  # Only so that this short script need not wait ten minutes.
