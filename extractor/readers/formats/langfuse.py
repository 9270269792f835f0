"""Langfuse's traces, observations and scores."""

from extractor.readers.formats import JsonRecord
from extractor.readers.formats.otel import exchange_in
from extractor.readers.formats.spans import KINDS, Span
from extractor.readers.formats.traces import TraceReader
from extractor.readers.values import (
    Fields,
    as_fields,
    as_flag,
    as_name,
    as_text,
    as_word,
    json_fields,
    objects,
    pick,
    snake_keys,
)

_OBSERVATIONS = "generation tool span event agent chain retriever evaluator embedding guardrail".split()
_TRACE_ONLY_KEYS = ("observations", "html_path", "bookmarked", "project_id", "release", "environment")


class LangfuseReader(TraceReader):
    """A trace is a root span, and its observations and scores may come with it or in other files."""

    name = "langfuse"

    def recognises(self, fields: Fields) -> bool:
        fields = snake_keys(fields)
        trace = snake_keys(as_fields(fields.get("trace")) or fields)
        is_download = {"trace", "observations"} <= fields.keys()
        return is_download or _is_trace(trace) or _is_observation(fields) or _is_score(fields)

    def add(self, record: JsonRecord) -> None:
        fields = snake_keys(record.fields)
        if _is_observation(fields):
            self._add_observation(record, fields, None)
            return
        if _is_score(fields):
            self._add_score(record, fields, None)
            return
        trace = snake_keys(as_fields(fields.get("trace")) or fields)
        trace_id = as_name(trace.get("id")) or next(self.unique_ids)
        root = Span.of(record, trace, f"trace {trace_id}", "root", None)
        root.thread, root.user = as_name(trace.get("session_id")), as_name(trace.get("user_id"))
        root.inputs, root.outputs = trace.get("input"), trace.get("output")
        self.spans.add(trace_id, root)
        # A download lists them twice, and only the outer list has their inputs and outputs.
        for observation in objects(fields.get("observations")) or objects(trace.get("observations")):
            self._add_observation(record, snake_keys(observation), trace_id)
        for score in objects(fields.get("scores")) or objects(trace.get("scores")):
            self._add_score(record, snake_keys(score), trace_id)

    def _add_observation(self, record: JsonRecord, fields: Fields, trace: str | None) -> None:
        parent = as_name(fields.get("parent_observation_id"))
        kind = KINDS.get(as_word(fields.get("type")), "other")
        attributes = json_fields(json_fields(fields.get("metadata")).get("attributes"))
        if kind == "other" and attributes.get("gen_ai.tool.name"):
            kind = "tool"
        elif kind == "other" and not parent:
            kind = "root"
        sent, produced = exchange_in(attributes) if kind == "model" else (None, None)
        span = Span.of(record, fields, as_name(fields.get("id")) or next(self.unique_ids), kind, parent)
        span.name = as_name(attributes.get("gen_ai.tool.name")) or span.name
        span.thread, span.user = as_name(fields.get("session_id")), as_name(fields.get("user_id"))
        if as_word(fields.get("level")) == "error":
            span.error = as_text(fields.get("status_message")) or "error"
        span.call_id = as_name(attributes.get("gen_ai.tool.call.id"))
        if kind != "other":
            span.inputs, span.outputs = fields.get("input") or sent, fields.get("output") or produced
        self.spans.add(trace or as_name(fields.get("trace_id")) or span.id, span)

    def _add_score(self, record: JsonRecord, fields: Fields, trace: str | None) -> None:
        data_type = as_word(fields.get("data_type"))
        value = pick(fields, "string_value", "value") if data_type != "numeric" else fields.get("value")
        flag = as_flag(pick(fields, "value", "string_value")) if data_type == "boolean" else None
        score = (as_text(fields.get("name")), value if flag is None else flag)
        if trace := trace or as_name(fields.get("trace_id")):
            self.spans.add(trace, Span(record.origin, f"trace {trace}", scores=[score]))
        elif session := as_name(fields.get("session_id")):
            self.thread_scores.add(session, score)


def _is_trace(fields: Fields) -> bool:
    if "id" not in fields or "messages" in fields:
        return False
    has_body = "timestamp" in fields and ("input" in fields or "name" in fields)
    return "observations" in fields or (has_body and any(key in fields for key in _TRACE_ONLY_KEYS))


def _is_observation(fields: Fields) -> bool:
    is_linked = "trace_id" in fields or "parent_observation_id" in fields
    return is_linked and as_word(fields.get("type")) in _OBSERVATIONS and "span_id" not in fields


def _is_score(fields: Fields) -> bool:
    return {"name", "data_type"} <= fields.keys() and ("trace_id" in fields or "session_id" in fields)
