"""The tracing platforms that have a format of their own: LangSmith and Langfuse."""

from collections.abc import Iterable, Iterator

from extractor.readers.accounting import Item
from extractor.readers.formats import JsonRecord, Spool
from extractor.readers.formats.otel import exchange_in
from extractor.readers.formats.spans import Score, Span, SpanKind
from extractor.readers.formats.traces import TraceReader
from extractor.readers.options import ReadOptions
from extractor.readers.values import (
    Fields,
    as_fields,
    as_name,
    as_number,
    as_text,
    as_word,
    dig,
    first,
    objects,
    snake_keys,
    unwrap_json,
)

_KINDS: dict[str, SpanKind] = {"llm": "model", "chat_model": "model", "generation": "model", "tool": "tool"}
_UUID_LENGTH = 36

_OBSERVATIONS = "generation tool span event agent chain retriever evaluator embedding guardrail".split()
_TRACE_ONLY_KEYS = ("observations", "html_path", "bookmarked", "project_id", "release", "environment")


def _span(
    record: JsonRecord, fields: Fields, span_id: str, kind: SpanKind | None, parent: str | None
) -> Span:
    """What a run of LangSmith and an observation of Langfuse write alike."""
    started, ended = (record.dates.parse(fields.get(key)) for key in ("start_time", "end_time"))
    return Span(record.origin, span_id, kind, parent, as_name(fields.get("name")), started, ended)


class LangSmithReader(TraceReader):
    """Runs and their feedback. A run may come in two records, as it was posted and as it was patched."""

    name = "langsmith"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._trace_of_run = Spool[str]()

    def recognises(self, fields: Fields) -> bool:
        if "run_type" in fields or "dotted_order" in fields:
            return True
        is_patch = "trace_id" in fields and "outputs" in fields and "id" in fields
        return is_patch or _is_feedback(fields)

    def add(self, record: JsonRecord) -> Iterable[Item]:
        if _is_feedback(record.fields):
            self._add_feedback(record)
        else:
            self._add_run(record, record.fields, parent=None)
        return ()

    def _add_feedback(self, record: JsonRecord) -> None:
        fields = record.fields
        run = as_name(fields["run_id"]) or ""
        trace = as_name(fields.get("trace_id")) or self._trace_of_run.last(run) or run
        score = (as_text(fields["key"]), as_number(first(fields, "score", "value")))
        self.spans.add(trace, Span(record.origin, run, scores=[score]))

    def _add_run(self, record: JsonRecord, run: Fields, parent: str | None) -> None:
        run_id = as_name(first(run, "id", "run_id")) or self.unique_id()
        parent = as_name(run.get("parent_run_id")) or parent
        # A dotted order starts with the root run's time and id.
        root = as_text(run.get("dotted_order")).partition(".")[0][-_UUID_LENGTH:]
        trace = as_name(run.get("trace_id")) or root or self._trace_of_run.last(parent or "")
        trace = trace or parent or run_id
        self._trace_of_run.add(run_id, trace)
        run_type = as_word(run.get("run_type"))
        kind = _KINDS.get(run_type)
        if run_type and not kind:  # A patch has no type, and leaves the kind to the run's other record.
            kind = "other" if parent else "root"
        extra = unwrap_json(run.get("extra"))
        metadata = as_fields(dig(extra, "metadata") or first(run, "metadata", "custom_metadata"))
        span = _span(record, run, run_id, kind, parent)
        # The run's own `session_id` is its project, not a conversation.
        thread = first(metadata, "thread_id", "session_id", "conversation_id") or run.get("thread_id")
        span.thread, span.user = as_name(thread), as_name(metadata.get("user_id"))
        if kind != "other":
            span.inputs, span.outputs = run.get("inputs"), run.get("outputs")
        span.error = as_text(run.get("error")).strip().partition("\n")[0] or None
        span.call_id = as_name(dig(span.outputs, "output", "tool_call_id") or dig(extra, "tool_call_id"))
        span.scores = [] if parent else list(_scores(run))
        self.spans.add(trace, span)
        for child in objects(run.get("child_runs")):
            self._add_run(record, child, run_id)


def _is_feedback(fields: Fields) -> bool:
    return "run_id" in fields and "key" in fields and ("score" in fields or "value" in fields)


def _scores(run: Fields) -> Iterator[Score]:
    for name, statistics in as_fields(unwrap_json(run.get("feedback_stats"))).items():
        labels = list(as_fields(dig(statistics, "values")))
        average = as_number(dig(statistics, "avg"))
        if average is not None or len(labels) == 1:
            yield name, labels[0] if average is None else average


class LangfuseReader(TraceReader):
    """A trace is a root span, and its observations and scores may come with it or in other files."""

    name = "langfuse"

    def recognises(self, fields: Fields) -> bool:
        fields = snake_keys(fields)
        if "trace" in fields and "observations" in fields:
            return True
        return _is_observation(fields) or _is_score(fields) or _is_trace(snake_keys(_trace_in(fields)))

    def add(self, record: JsonRecord) -> Iterable[Item]:
        fields = snake_keys(record.fields)
        if _is_observation(fields):
            self._add_observation(record, fields, None)
        elif _is_score(fields):
            self._add_score(record, fields, None)
        else:
            self._add_trace_record(record, fields)
        return ()

    def _add_trace_record(self, record: JsonRecord, fields: Fields) -> None:
        trace = snake_keys(_trace_in(fields))
        trace_id = as_name(trace.get("id")) or self.unique_id()
        root = Span(
            record.origin,
            f"trace {trace_id}",
            kind="root",
            started=record.dates.parse(trace.get("timestamp")),
            thread=as_name(trace.get("session_id")),
            user=as_name(trace.get("user_id")),
            inputs=trace.get("input"),
            outputs=trace.get("output"),
        )
        self.spans.add(trace_id, root)
        # A download lists them twice, and only the outer list has their inputs and outputs.
        for observation in objects(fields.get("observations")) or objects(trace.get("observations")):
            self._add_observation(record, snake_keys(observation), trace_id)
        for score in objects(fields.get("scores")) or objects(trace.get("scores")):
            self._add_score(record, snake_keys(score), trace_id)

    def _add_observation(self, record: JsonRecord, fields: Fields, trace: str | None) -> None:
        parent = as_name(fields.get("parent_observation_id"))
        kind = _KINDS.get(as_word(fields.get("type")), "other")
        attributes = as_fields(unwrap_json(dig(unwrap_json(fields.get("metadata")), "attributes")))
        if kind == "other" and attributes.get("gen_ai.tool.name"):
            kind = "tool"
        elif kind == "other" and not parent:
            kind = "root"
        sent, produced = exchange_in(attributes) if kind == "model" else (None, None)
        failed = as_word(fields.get("level")) == "error"
        span = _span(record, fields, as_name(fields.get("id")) or self.unique_id(), kind, parent)
        span.name = as_name(attributes.get("gen_ai.tool.name") or fields.get("name"))
        span.thread = as_name(fields.get("session_id"))
        span.user = as_name(fields.get("user_id"))
        span.error = (as_text(fields.get("status_message")) or "error") if failed else None
        span.call_id = as_name(attributes.get("gen_ai.tool.call.id"))
        if kind != "other":
            span.inputs, span.outputs = fields.get("input") or sent, fields.get("output") or produced
        self.spans.add(trace or as_name(fields.get("trace_id")) or span.id, span)

    def _add_score(self, record: JsonRecord, fields: Fields, trace: str | None) -> None:
        data_type = as_word(fields.get("data_type"))
        value = as_number(fields.get("value"))
        if data_type == "boolean" and value in (0, 1):
            value = value == 1
        elif data_type in ("boolean", "categorical"):
            value = first(fields, "string_value", "value")
        score = (as_text(fields.get("name")), value)
        if trace := trace or as_name(fields.get("trace_id")):
            self.spans.add(trace, Span(record.origin, f"trace {trace}", scores=[score]))
        elif session := as_name(fields.get("session_id")):
            self.thread_scores.add(session, score)


def _trace_in(fields: Fields) -> Fields:
    return as_fields(fields.get("trace")) or fields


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
