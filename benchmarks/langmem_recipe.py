"""The plain LangMem recipe, with which `cost` and `tokens` compare our requests."""

from langchain_groq import ChatGroq
from langmem import create_memory_manager

from extractor import Episode
from tests.provider import MODEL, tokens_in


def request_sizes(runs, server):
    """The input tokens of each request that the recipe makes. The environment must point at the server."""
    recipe = create_memory_manager(ChatGroq(model=MODEL.removeprefix("groq:")), schemas=[Episode])
    for run in runs:
        messages = [{**message, "content": message["content"] or ""} for message in run["messages"]]
        recipe.invoke({"messages": messages})
    return [tokens_in(request) for request in server.requests]
