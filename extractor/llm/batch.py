"""Send requests in a provider's batch, where a reply may come hours later.

`BatchModel` stands in for the model. A conversation is extracted again from the start whenever a reply has
come: the requests that were answered get their stored replies, and the first that was not ends the attempt.
`BatchApi` carries the requests. Groq's API follows OpenAI's, and only Groq's is supported.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from extractor.errors import ExtractorError, SetupError
from extractor.llm import failures
from extractor.llm.diagnosis import Refusal, diagnose, interpret, refusal_in
from extractor.llm.failures import AccountError, UnavailableError
from extractor.llm.forms import Form, Question, phrase, read_answer
from extractor.llm.meter import Meter, most_it_could_cost, price
from extractor.llm.model import Model
from extractor.llm.providers import provider_of
from extractor.records import Usage
from extractor.records.base import digest
from extractor.records.batches import Enrolment, Exchange

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage

BATCH_SHARE = 0.5
"""What a request costs in a batch, as a share of its price without caching."""
ENDPOINT = "/v1/chat/completions"
WINDOW = "24h"
TIMEOUT_SECONDS = 300
_TAG = "episode_extractor"
_ENDED = ("completed", "failed", "expired", "cancelled")
# The failures that asking again in the same way would not mend, most specific first.
_LASTING = (
    failures.BadRequestError,
    failures.RefusedError,
    failures.RequestTooLargeError,
    failures.OutOfRoomError,
    failures.UnusableReplyError,
)


@dataclass(frozen=True)
class Outgoing:
    """A conversation's next request, ready for a batch."""

    enrolment: Enrolment
    exchange: Exchange
    line: bytes
    most_cost: float


@dataclass(eq=False)
class UnansweredError(Exception):
    """A request has no stored reply yet."""

    request: Outgoing


@dataclass(kw_only=True)
class BatchMeter(Meter):
    """The meter of a conversation that is in batches."""

    enrolment: Enrolment
    may_call: bool
    """Whether a request without a reply goes to the model directly, at the full price."""

    def __post_init__(self) -> None:
        self.unused = [exchange for exchange in self.enrolment.exchanges if exchange.is_answered]


class BatchModel(Model):
    """Answers from stored replies, and raises `UnansweredError` for a request that has none.

    It makes no call, so it learns no per-minute limit, and every process cuts a conversation the same way.
    """

    def __init__(self, direct: Model) -> None:
        super().__init__(direct.given or direct.name)
        self._direct = direct

    def answer(self, question: Question, meter: Meter) -> dict[str, Any]:
        assert isinstance(meter, BatchMeter)
        # The note is left out of the key, so that an outcome reported meanwhile wastes no paid reply.
        key = digest([message.text for message in question.messages], question.shape.schema)
        forms = self.forms_to_try(question.shape)
        for exchange in [each for each in meter.unused if each.question == key]:
            meter.unused.remove(exchange)
            if exchange.reply is not None:
                self.accepted_forms[question.shape.text] = Form(exchange.form)
                return read_answer(_message(json.loads(exchange.reply)), question.shape)
            if exchange.failure != failures.BadRequestError.__name__:
                raise getattr(failures, exchange.failure or "")(exchange.cause or "")
            forms = [form for form in forms if form != exchange.form] or forms
        if meter.may_call:
            return self._direct.answer(question, meter)
        raise UnansweredError(self._outgoing(meter.enrolment, question, key, forms[0]))

    def _outgoing(self, enrolment: Enrolment, question: Question, key: str, form: Form) -> Outgoing:
        from langchain_core.messages import convert_to_openai_messages

        prompt = phrase(question, form, self.loaded_profile)
        room = min(question.room or self.output_room, self.largest_output)
        settings = {name: getattr(self.chat, name, None) for name in ("temperature", "reasoning_effort")}
        body = {
            "model": self.name.partition(":")[2],
            "messages": convert_to_openai_messages(prompt.messages),
            "max_completion_tokens": room,
            **{name: value for name, value in settings.items() if value is not None},
            **prompt.options,
            **({"tool_choice": "required"} if form is Form.TOOL else {}),
        }
        line = json.dumps({"custom_id": enrolment.key, "method": "POST", "url": ENDPOINT, "body": body})
        most = 0.0 if self.is_unpriced else most_it_could_cost(self.name, prompt.tokens, room) * BATCH_SHARE
        return Outgoing(enrolment, Exchange(question=key, form=form.value), line.encode(), most)


def _message(reply: dict[str, Any]) -> "AIMessage":
    from langchain_core.messages import AIMessage

    try:
        arguments = [dict(json.loads(text)) for text in reply["arguments"]]
    except (ValueError, TypeError):
        arguments = []
    calls = [{"name": "answer", "args": each, "id": None} for each in arguments]
    details = {"finish_reason": reply["finish_reason"]}
    return AIMessage(reply["text"], tool_calls=calls, response_metadata=details)


@dataclass(frozen=True)
class RemoteBatch:
    """A batch as the provider describes it."""

    id: str
    status: str
    answered: int
    result_files: list[str]
    problem: str
    """The codes of the errors that failed it as a whole."""

    @property
    def has_ended(self) -> bool:
        return self.status in _ENDED


@dataclass(frozen=True)
class Result:
    """One line of a result file."""

    answer: dict[str, str | None]
    """The fields that it fills in of its `Exchange`. After an outage or an expiry, that stays unanswered."""
    usage: Usage


def has_batches(model_name: str) -> bool:
    return provider_of(model_name) == "groq"


def check_batches(model_name: str) -> None:
    if not has_batches(model_name):
        raise SetupError(f"Batches are for models on Groq, and {model_name} is not one. Leave out --batch.")


class BatchApi:
    """Uploads, creates, fetches and cancels batches, and raises our errors in place of the provider's.

    A `tag` is our own name for a batch. It finds the batch and its file again when their ids were lost.
    """

    def __init__(self, model: Model) -> None:
        import groq

        chat: Any = model.chat
        self._name = model.name
        self._client: Any = groq.Groq(
            api_key=chat.groq_api_key and chat.groq_api_key.get_secret_value(),
            base_url=chat.groq_api_base,
            default_headers=chat.default_headers,
            http_client=chat.http_client,
            timeout=TIMEOUT_SECONDS,
            # There is no idempotency key, so a repeated request could make a second batch.
            max_retries=0,
        )

    def upload(self, tag: str, lines: list[bytes]) -> str:
        file = (_file_name(tag), b"\n".join(lines) + b"\n")
        with self._translating():
            return str(self._client.files.create(file=file, purpose="batch").id)

    def create(self, tag: str, file_id: str) -> RemoteBatch:
        with self._translating():
            batch = self._client.batches.create(
                input_file_id=file_id, endpoint=ENDPOINT, completion_window=WINDOW, metadata={_TAG: tag}
            )
        return _described(_data(batch))

    def find(self, tag: str) -> RemoteBatch | None:
        batches = self._listing(self._client.batches)
        found = next((each for each in batches if (each.get("metadata") or {}).get(_TAG) == tag), None)
        return _described(found) if found else None

    def find_files(self, tag: str) -> list[str]:
        files = self._listing(self._client.files)
        return [file["id"] for file in files if file.get("filename") == _file_name(tag)]

    def fetch(self, batch_id: str) -> RemoteBatch | None:
        """None if this account has no such batch."""
        with self._translating(unless=(404,)):
            return _described(_data(self._client.batches.retrieve(batch_id)))
        return None

    def cancel(self, batch_id: str) -> None:
        try:
            with self._translating():
                self._client.batches.cancel(batch_id)
        except AccountError:
            # The provider refuses to cancel a batch that has just ended, which is harmless.
            if (batch := self.fetch(batch_id)) and not batch.has_ended:
                raise

    def results(self, batch: RemoteBatch) -> Iterator[tuple[str, Result]]:
        """Each result with its conversation's key. A request with no readable line has none, as if it expired."""
        for file_id in batch.result_files:
            content = b""
            with self._translating(unless=(404,)):
                content = self._client.files.content(file_id).read()
            yield from filter(None, map(self._result, content.splitlines()))

    def delete(self, file_id: str) -> None:
        with self._translating(unless=(404,)):
            self._client.files.delete(file_id)

    def _result(self, line: bytes) -> tuple[str, Result] | None:
        try:
            row = json.loads(line)
            custom_id = str(row["custom_id"])
            response = row.get("response") or {}
            status = int(response.get("status_code") or 0)
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        body = response.get("body")
        if status == 200 and isinstance(body, dict) and body.get("choices"):
            return custom_id, _completion(body, self._name)
        refusal = Refusal.from_body(status if status >= 400 else 500, body or row.get("error"), {})
        failure = diagnose(refusal, self._name, sent=None)
        kind = next((kind.__name__ for kind in _LASTING if isinstance(failure, kind)), None)
        return custom_id, Result({"failure": kind, "cause": str(failure)}, Usage())

    def _listing(self, resource: Any) -> Iterator[dict[str, Any]]:
        query: dict[str, str] = {}
        while True:
            with self._translating():
                page = _data(resource.list(extra_query=query))
            yield from page.get("data") or ()
            cursor = (page.get("paging") or {}).get("next_cursor")
            if not cursor or cursor == query.get("cursor"):
                return
            query = {"cursor": cursor}

    @contextmanager
    def _translating(self, unless: tuple[int, ...] = ()) -> Iterator[None]:
        """Raise UnavailableError for what may pass and SetupError for the rest. Ignore the statuses given."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - every provider has its own error types
            refusal = refusal_in(error)
            if refusal is None or refusal.status not in unless:
                raise self._failure(refusal, interpret(error, self._name, sent=None)) from None

    def _failure(self, refusal: Refusal | None, failure: ExtractorError) -> ExtractorError:
        if refusal is None:
            return UnavailableError(str(failure))
        if isinstance(failure, AccountError) and refusal.status not in (403, 404):
            return failure
        if refusal.status == 429 or isinstance(failure, UnavailableError):
            return UnavailableError(f"The Batch API for {self._name} is busy or down ({refusal.label}).")
        return AccountError(
            f"The provider refused a batch for {self._name} ({refusal.label}). Batches need a paid account "
            "and are off under Zero Data Retention. Change that at the provider, or leave out --batch."
        )


def _completion(body: dict[str, Any], model: str) -> Result:
    choice = body["choices"][0]
    message = choice.get("message") or {}
    calls = [call.get("function") or {} for call in message.get("tool_calls") or ()]
    reply = {
        "text": message.get("content") or "",
        "arguments": [call.get("arguments") or "" for call in calls],
        "finish_reason": choice.get("finish_reason"),
    }
    counts = body.get("usage") or {}
    read = counts.get("prompt_tokens") or 0
    written = counts.get("completion_tokens") or 0
    cost = (price(model, read, written) or 0.0) * BATCH_SHARE
    return Result(
        {"reply": json.dumps(reply)}, Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)
    )


def _file_name(tag: str) -> str:
    return f"episodes-{tag}.jsonl"


def _data(reply: Any) -> dict[str, Any]:
    # The SDK's types and the provider's docs disagree in places, so the reply is read as plain data.
    data: dict[str, Any] = reply.model_dump(warnings=False)
    return data


def _described(batch: dict[str, Any]) -> RemoteBatch:
    errors = batch.get("errors") or []
    listed = (errors.get("data") or []) if isinstance(errors, dict) else errors
    codes = dict.fromkeys(Refusal.from_body(400, error, {}).code for error in listed)
    counts = batch.get("request_counts") or {}
    return RemoteBatch(
        id=batch["id"],
        status=batch["status"],
        answered=(counts.get("completed") or 0) + (counts.get("failed") or 0),
        result_files=[file for name in ("output_file_id", "error_file_id") if (file := batch.get(name))],
        problem=", ".join(filter(None, codes)),
    )
