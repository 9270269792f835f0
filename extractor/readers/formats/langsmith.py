"""LangSmith's runs and feedback."""

from collections.abc import Iterator

from extractor.readers.formats import JsonRecord, Spool
from extractor.readers.formats.spans import KINDS, Score, Span
from extractor.readers.formats.traces import TraceReader
from extractor.readers.options import ReadOptions
from extractor.readers.values import Fields, as_fields, as_name, as_text, as_word, json_fields, objects, pick

_UUID_LENGTH = 36


class LangSmithReader(TraceReader):
    """Runs and their feedback. A run may come in two records, as it was posted and as it was patched."""

    name = "langsmith"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._trace_of_run = Spool[str]()

    def recognises(self, fields: Fields) -> bool:
        is_patch = {"trace_id", "outputs", "id"} <= fields.keys()
        return "run_type" in fields or "dotted_order" in fields or is_patch or _is_feedback(fields)

    def add(self, record: JsonRecord) -> None:
        if not _is_feedback(fields := record.fields):
            self._add_run(record, fields, parent=None)
            return
        run = as_name(fields["run_id"]) or ""
        trace = as_name(fields.get("trace_id")) or self._trace_of_run.last(run) or run
        score = (as_text(fields["key"]), pick(fields, "score", "value"))
        self.spans.add(trace, Span(record.origin, run, scores=[score]))

    def _add_run(self, record: JsonRecord, run: Fields, parent: str | None) -> None:
        run_id = as_name(pick(run, "id", "run_id")) or next(self.unique_ids)
        parent = as_name(run.get("parent_run_id")) or parent
        # A dotted order starts with the root run's time and id.
        root = as_text(run.get("dotted_order")).partition(".")[0][-_UUID_LENGTH:]
        trace = as_name(run.get("trace_id")) or root or self._trace_of_run.last(parent or "")
        trace = trace or parent or run_id
        self._trace_of_run.add(run_id, trace)
        run_type = as_word(run.get("run_type"))
        kind = KINDS.get(run_type)
        if run_type and not kind:  # A patch has no type, and leaves the kind to the run's other record.
            kind = "other" if parent else "root"
        extra = json_fields(run.get("extra"))
        metadata = as_fields(pick(extra, "metadata") or pick(run, "metadata", "custom_metadata"))
        span = Span.of(record, run, run_id, kind, parent)
        # The run's own `session_id` is its project, not a conversation.
        thread = pick(metadata, "thread_id", "session_id", "conversation_id") or run.get("thread_id")
        span.thread, span.user = as_name(thread), as_name(metadata.get("user_id"))
        if kind != "other":
            span.inputs, span.outputs = run.get("inputs"), run.get("outputs")
        span.error = as_text(run.get("error")).strip().partition("\n")[0] or None
        span.call_id = as_name(pick(span.outputs, "output.tool_call_id") or pick(extra, "tool_call_id"))
        span.scores = [] if parent else list(_scores(run))
        self.spans.add(trace, span)
        for child in objects(run.get("child_runs")):
            self._add_run(record, child, run_id)


def _is_feedback(fields: Fields) -> bool:
    return "run_id" in fields and "key" in fields and ("score" in fields or "value" in fields)


def _scores(run: Fields) -> Iterator[Score]:
    for name, statistics in json_fields(run.get("feedback_stats")).items():
        labels = list(as_fields(pick(statistics, "values")))
        if (average := pick(statistics, "avg")) is not None or len(labels) == 1:
            yield name, labels[0] if average is None else average
