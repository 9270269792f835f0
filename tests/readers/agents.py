"""A scripted model and a tool, for tests that run a real LangGraph agent."""

from itertools import cycle

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool


@tool
def track(parcel: int) -> str:
    """Say where a parcel is."""
    return f"{parcel} is in transit"


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def parcel_model():
    """Calls the tool, answers, says goodbye, and starts again."""
    call = {"name": "track", "args": {"parcel": 7}, "id": "k1"}
    script = cycle([("", [call]), ("On its way.", []), ("Goodbye.", [])])
    return ScriptedModel(messages=(AIMessage(text, tool_calls=calls) for text, calls in script))
