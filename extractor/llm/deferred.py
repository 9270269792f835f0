"""Send requests in a provider's batch, where a reply may come hours later.

Drafting is run again from the start whenever a reply has come. The requests that were answered get
their stored replies, and the first one that was not ends the run with `UnansweredError`.
"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from extractor.llm import failures
from extractor.llm.asking import forms_to_try, remember_form
from extractor.llm.batch_api import Result
from extractor.llm.forms import Form, Question, phrase, read_answer
from extractor.llm.model import Model
from extractor.llm.prices import BATCH_SHARE, estimate_tokens, most_it_could_cost, price
from extractor.llm.request import Request, Send
from extractor.records import Usage
from extractor.records.base import digest
from extractor.records.batches import Exchange

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage

# The failures that asking again in the same way would not mend, most specific first.
_LASTING = {
    kind.__name__: kind
    for kind in (
        failures.BadRequestError,
        failures.RefusedError,
        failures.RequestTooLargeError,
        failures.OutOfRoomError,
        failures.UnusableReplyError,
    )
}


@dataclass(eq=False)
class UnansweredError(Exception):
    """A request has no stored reply yet. The error carries that request, ready for a batch."""

    exchange: Exchange
    body: dict[str, Any]
    most_cost: float


def from_replies(model: Model, exchanges: list[Exchange], otherwise: Send | None = None) -> Send:
    """A sender that answers from stored replies.

    A request without one goes to `otherwise` if that is given, and else raises `UnansweredError`.
    """
    unused = [exchange for exchange in exchanges if exchange.is_answered]

    def answer(model: Model, question: Question) -> dict[str, Any]:
        key = _key(question)
        forms = forms_to_try(model, question.shape)
        for exchange in [exchange for exchange in unused if exchange.question == key]:
            unused.remove(exchange)
            if exchange.failure != failures.BadRequestError.__name__:
                return _replayed(exchange, model, question)
            forms = [form for form in forms if form != exchange.form] or forms
        raise _unanswered(model, question, forms[0])

    def send(request: Request) -> dict[str, Any]:
        from extractor.llm.langmem_adapter import write_with_langmem

        try:
            return write_with_langmem(model, request, answer)
        except UnansweredError:
            if otherwise is None:
                raise
        return otherwise(request)

    return send


def answered(exchange: Exchange, result: Result) -> Exchange:
    """The exchange with its result filled in. After an outage or an expiry it stays unanswered."""
    if result.completion:
        choice = result.completion["choices"][0]
        message = choice.get("message") or {}
        calls = [call.get("function") or {} for call in message.get("tool_calls") or ()]
        reply = {
            "text": message.get("content") or "",
            "arguments": [call.get("arguments") or "" for call in calls],
            "finish_reason": choice.get("finish_reason"),
        }
        return exchange.model_copy(update={"reply": json.dumps(reply)})
    kind = next((name for name, kind in _LASTING.items() if isinstance(result.failure, kind)), None)
    return exchange.model_copy(update={"failure": kind, "cause": str(result.failure)})


def usage_of(model_name: str, result: Result) -> Usage:
    if result.completion is None:
        return Usage()
    counts = result.completion.get("usage") or {}
    read = counts.get("prompt_tokens") or 0
    written = counts.get("completion_tokens") or 0
    cost = (price(model_name, read, written) or 0.0) * BATCH_SHARE
    return Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)


def _key(question: Question) -> str:
    """The note is left out of the hash, so that an outcome reported meanwhile wastes no paid reply."""
    return digest([message.text for message in question.messages], question.shape.schema)


def _replayed(exchange: Exchange, model: Model, question: Question) -> dict[str, Any]:
    if exchange.reply is None:
        raise _LASTING[exchange.failure or ""](exchange.cause or "")
    remember_form(model, question.shape, Form(exchange.form))
    return read_answer(_message(json.loads(exchange.reply)), question.shape)


def _message(reply: dict[str, Any]) -> "AIMessage":
    from langchain_core.messages import AIMessage

    try:
        arguments = [dict(json.loads(text)) for text in reply["arguments"]]
    except (ValueError, TypeError):
        arguments = []
    calls = [{"name": "answer", "args": each, "id": None} for each in arguments]
    details = {"finish_reason": reply["finish_reason"]}
    return AIMessage(reply["text"], tool_calls=calls, response_metadata=details)


def _unanswered(model: Model, question: Question, form: Form) -> UnansweredError:
    from langchain_core.messages import convert_to_openai_messages

    messages, options = phrase(question, form, model.loaded_profile)
    room = min(question.room or model.output_room, model.largest_output)
    settings = {name: getattr(model.chat, name, None) for name in ("temperature", "reasoning_effort")}
    body = {
        "model": model.name.partition(":")[2],
        "messages": convert_to_openai_messages(messages),
        "max_completion_tokens": room,
        **{name: value for name, value in settings.items() if value is not None},
        **options,
    }
    if form is Form.TOOL:
        body["tool_choice"] = "required"
    tokens = estimate_tokens("".join(message.text for message in messages) + json.dumps(options))
    most = 0.0 if model.is_unpriced else most_it_could_cost(model.name, tokens, room) * BATCH_SHARE
    return UnansweredError(Exchange(question=_key(question), form=form.value), body, most)
