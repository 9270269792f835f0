"""A conversation, in the one shape that every reader produces."""

from typing import Literal

from extractor.records.base import JsonObject, Moment, Name, Outcome, Record, Text, digest

Role = Literal["user", "assistant", "tool", "system"]


class ToolCall(Record):
    """A call that the agent made. Its result is a `tool` message whose `tool_call_id` is this `id`."""

    name: Text
    arguments: JsonObject = {}
    id: Text | None = None


class Message(Record):
    """One turn. `user` is only what a person typed; context that software added is `system`."""

    role: Role
    content: Text = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: Text | None = None
    name: Text | None = None
    """The tool that gave this result, or the speaker."""
    is_error: bool = False
    """The source marked this tool result as an error."""
    reasoning: Text | None = None
    id: Text | None = None
    at: Moment | None = None


class Transcript(Record):
    """A conversation's messages, with what is known of its owner, its end and its outcome."""

    messages: list[Message]
    id: Name | None = None
    scope: Name | None = None
    user: Name | None = None
    ended_at: Moment | None = None
    outcome: Outcome | None = None
    metadata: JsonObject = {}

    @property
    def identity(self) -> str:
        """The given id, else a hash of what was said, by whom and when."""
        return self.id or digest(self.spoken(), self.user, self.ended_at)

    def spoken(self) -> list[object]:
        """The messages without their ids, which differ between two exports of one chat."""
        return [
            (m.role, m.content, m.reasoning, m.is_error, [(c.name, c.arguments) for c in m.tool_calls])
            for m in self.messages
        ]
