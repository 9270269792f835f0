"""OpenTelemetry spans for recall and extraction, by the GenAI conventions for memory operations.

They carry ids, scores and token counts, and never text. Without an SDK in the process they do nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from opentelemetry import trace

_tracer = trace.get_tracer("episode_extractor")


@contextmanager
def memory_span(operation: str, scope: str, conversation_id: str | None = None) -> Iterator[trace.Span]:
    """A recall is "search_memory" and an extraction "upsert_memory". The conventions' store is our scope."""
    attributes = {"gen_ai.operation.name": operation, "gen_ai.memory.store.id": scope}
    if conversation_id is not None:
        attributes["gen_ai.conversation.id"] = conversation_id
    # An error's message may quote a transcript, so only its class is recorded.
    with _tracer.start_as_current_span(
        operation, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield span
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise


def note_records(span: trace.Span, ids: Sequence[str], scores: Mapping[str, float] | None = None) -> None:
    """The records that were found or written. The conventions' own list of records would need their text."""
    span.set_attribute("gen_ai.memory.record.count", len(ids))
    span.set_attribute("episodes.record.ids", list(ids))
    if scores is not None:
        span.set_attribute("episodes.record.scores", [scores.get(name, 0.0) for name in ids])


def note_usage(span: trace.Span, model: str, input_tokens: int, output_tokens: int) -> None:
    """What an extraction's model calls used."""
    span.set_attribute("gen_ai.request.model", model)
    span.set_attribute("gen_ai.usage.input_tokens", input_tokens)
    span.set_attribute("gen_ai.usage.output_tokens", output_tokens)
