"""A `create_agent` agent that learns from one conversation and uses it in the next. Needs GROQ_API_KEY."""

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from extractor import EpisodeManager, EpisodeMiddleware

memory = EpisodeManager()
agent = create_agent(
    "groq:openai/gpt-oss-120b",
    system_prompt="You are a shop's support agent.",
    middleware=[EpisodeMiddleware(memory, scope="shop")],
    checkpointer=InMemorySaver(),
)

for thread, text in [("monday", "My parcel is a week late."), ("tuesday", "My parcel has not arrived yet.")]:
    state = agent.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": thread}})
    print(state["messages"][-1].text)
    memory.drain()  # A server leaves this out: the worker extracts once the thread has gone quiet.
