"""Helpers for real `create_agent` agents with a scripted model."""

import asyncio

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

LATE = "My parcel is late and has not arrived."
DONE = "I have sent a replacement."


@tool
def find(order: str) -> str:
    """Find a parcel."""
    return "lost"


def agent_with(model, *middleware, tools=(), **options):
    return create_agent(model, tools, middleware=middleware, **{"checkpointer": InMemorySaver()} | options)


def on(thread):
    return {"configurable": {"thread_id": thread} if thread else {}}


def ask(agent, text, thread="t", *, is_async=False, **options):
    given = {"messages": [("user", text)]}, on(thread)
    return asyncio.run(agent.ainvoke(*given, **options)) if is_async else agent.invoke(*given, **options)


def said(memory, thread="t"):
    return [message.content for message in memory.transcript(thread).messages]


def caller(runtime):
    return runtime.context["user"]
