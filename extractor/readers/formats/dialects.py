"""Formats that hold a whole conversation in one record. Each only says how it differs from the native one."""

from collections.abc import Iterator
from typing import Any

from extractor.readers.accounting import holds_speech, unknown_kind
from extractor.readers.content import plain_gemini_parts
from extractor.readers.formats.base import JsonReader, JsonRecord
from extractor.readers.formats.chat import conversation_in
from extractor.readers.problems import Item
from extractor.readers.values import Fields, as_fields, as_list, as_text, dig, first, objects, snake_keys


class Dialect(JsonReader):
    """A reader that rewrites its record as a native one."""

    takes_messages = True

    def as_native(self, record: JsonRecord) -> Fields:
        raise NotImplementedError

    def add(self, record: JsonRecord) -> Iterator[Item]:
        yield conversation_in(self.as_native(record), record, self.options.agents)


class AtifReader(Dialect):
    """The Agent Trajectory Interchange Format, which Harbor and Terminal-Bench write."""

    name = "atif"

    def recognises(self, fields: Fields) -> bool:
        return as_text(fields.get("schema_version")).startswith("ATIF") and "steps" in fields

    def as_native(self, record: JsonRecord) -> Fields:
        fields = record.fields
        return {
            "id": first(fields, "trajectory_id", "session_id"),
            "messages": [item for step in objects(fields["steps"]) for item in self._items(step)],
        }

    def _items(self, step: Fields) -> Iterator[Fields]:
        yield {**step, "role": step.get("source"), "content": step.get("message"), "observation": None}
        for result in objects(dig(step, "observation", "results")):
            is_output = result.get("source_call_id") or step.get("tool_calls")
            if is_output or result.get("content"):
                yield {
                    "role": "tool" if is_output else "system",
                    "content": result.get("content"),
                    "tool_call_id": result.get("source_call_id"),
                    "is_error": dig(result, "extra", "is_error"),
                    "at": step.get("timestamp"),
                }


class AdkReader(Dialect):
    """A session of Google's Agent Development Kit."""

    name = "adk"

    def recognises(self, fields: Fields) -> bool:
        events = objects(fields.get("events"))
        if not events or "author" not in events[0]:
            return False
        return "invocation_id" in snake_keys(events[0]) or "parts" in as_fields(events[0].get("content"))

    def as_native(self, record: JsonRecord) -> Fields:
        session = snake_keys(record.fields)
        events = self._without_rewound([snake_keys(event) for event in objects(session["events"])])
        return {
            "id": session.get("id"),
            "user": session.get("user_id"),
            "messages": [item for event in events if (item := self._item(event, record))],
            "metadata": {"app": session["app_name"]} if session.get("app_name") else None,
        }

    def _without_rewound(self, events: list[dict[str, Any]]) -> list[Fields]:
        kept: list[Fields] = []
        for event in events:
            invocation = snake_keys(as_fields(event.get("actions"))).get("rewind_before_invocation_id")
            if invocation and invocation in (invocations := [past.get("invocation_id") for past in kept]):
                del kept[invocations.index(invocation) :]
            elif not event.get("partial"):  # A streamed reply is repeated whole in its last event.
                kept.append(event)
        return kept

    def _item(self, event: Fields, record: JsonRecord) -> Fields | None:
        role = "user" if event.get("author") == "user" else "assistant"
        content = plain_gemini_parts(dig(event, "content", "parts"))
        if not content and (heard := dig(event, "input_transcription", "text")):
            role = "user"
            content = heard
        content = content or dig(event, "output_transcription", "text")
        if not content and (error := first(event, "error_message", "error_code")):
            role = "system"
            content = error
        if content:
            return {"role": role, "content": content, "id": event.get("id"), "at": event.get("timestamp")}
        if holds_speech({**event, "actions": None}):  # `actions` changes the session's state.
            record.doubt(unknown_kind("session event", as_text(event.get("type"))))
        return None


class VapiReader(Dialect):
    """A Vapi call, from its API or from the webhook's end-of-call report."""

    name = "vapi"

    def recognises(self, fields: Fields) -> bool:
        report = self._report(fields)
        is_call = as_text(report.get("type")).endswith(
            ("PhoneCall", "webCall", "websocketCall", "call-report")
        )
        return isinstance(dig(report, "artifact", "messages"), list) or (is_call and "messages" in report)

    def as_native(self, record: JsonRecord) -> Fields:
        report = self._report(record.fields)
        call = {**as_fields(report.get("call")), **report}
        return {
            "id": call.get("id"),
            "user": call.get("customerId") or dig(call, "customer", "number"),
            "messages": as_list(report.get("messages")) or as_list(dig(report, "artifact", "messages")),
            "metadata": call.get("metadata"),
        }

    def _report(self, fields: Fields) -> Fields:
        return as_fields(fields.get("message")) or fields
