"""Send requests in a provider's batch, where a reply may come hours later.

`BatchModel` stands in for the model. A conversation is extracted again from the start whenever a reply has
come: the requests that were answered get their stored replies, and the first that was not ends the attempt.
`BatchApi` carries the requests. Groq's API follows OpenAI's, and only Groq's is supported.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
    from groq import Groq
    from langchain_core.messages import AIMessage

BATCH_SHARE = 0.5
"""What a request costs in a batch, as a share of its price without caching."""
ENDPOINT = "/v1/chat/completions"
WINDOW = "24h"
TIMEOUT_SECONDS = 300
_TAG = "episode_extractor"
_FILE_NAME = "episodes-{}.jsonl"
# The failures that asking again in the same way would not mend.
_LASTING = (failures.RefusedError, failures.RequestTooLargeError, failures.UnusableReplyError)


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
        self.unused = [each for each in self.enrolment.exchanges if each.reply or each.failure]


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
            failure = getattr(failures, exchange.failure or "")(exchange.cause or "")
            had_more_room = (question.room or 0) > self.output_room
            blames_the_form = had_more_room and isinstance(failure, failures.InvalidJsonError)
            if not (blames_the_form or isinstance(failure, failures.BadRequestError)):
                raise failure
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


def _message(choice: dict[str, Any]) -> "AIMessage":
    from langchain_core.messages import AIMessage
    from langchain_core.messages.tool import default_tool_parser

    message = choice.get("message") or {}
    calls, _ = default_tool_parser(message.get("tool_calls") or [])
    return AIMessage(message.get("content") or "", tool_calls=calls, response_metadata=choice)


@dataclass(frozen=True)
class RemoteBatch:
    """A batch as the provider describes it."""

    id: str
    status: str
    has_ended: bool
    answered: int
    result_files: list[str]
    problem: str
    """The codes of the errors that failed it as a whole."""


@dataclass(frozen=True)
class Result:
    """One line of a result file."""

    answer: dict[str, str | None]
    """The fields that it fills in of its `Exchange`. After an outage or an expiry, that stays unanswered."""
    usage: Usage


def has_batches(model_name: str) -> bool:
    return provider_of(model_name) == "groq"


class BatchApi:
    """Uploads, creates, fetches and cancels batches, and raises our errors in place of the provider's.

    A `tag` is our own name for a batch. It finds the batch and its file again when their ids were lost.
    """

    def __init__(self, model: Model) -> None:
        chat: Any = model.chat
        self._name = model.name
        # There is no idempotency key, so a repeated request could make a second batch.
        self._client: Groq = chat.client._client.with_options(timeout=TIMEOUT_SECONDS, max_retries=0)

    def upload(self, tag: str, lines: list[bytes]) -> str:
        file = (_FILE_NAME.format(tag), b"\n".join(lines) + b"\n")
        return str(self._call(self._client.files.create, file=file, purpose="batch").id)

    def create(self, tag: str, file_id: str) -> RemoteBatch:
        terms = {"endpoint": ENDPOINT, "completion_window": WINDOW, "metadata": {_TAG: tag}}
        return _described(self._call(self._client.batches.create, input_file_id=file_id, **terms))

    def find(self, tag: str) -> RemoteBatch | None:
        batches = self._listing(self._client.batches)
        return next((_described(each) for each in batches if (each.metadata or {}).get(_TAG) == tag), None)

    def find_files(self, tag: str) -> list[str]:
        files = self._listing(self._client.files)
        return [file.id for file in files if file.filename == _FILE_NAME.format(tag)]

    def fetch(self, batch_id: str) -> RemoteBatch | None:
        """None if this account has no such batch."""
        batch = self._call(self._client.batches.retrieve, batch_id)
        return _described(batch) if batch else None

    def cancel(self, batch_id: str) -> None:
        try:
            self._call(self._client.batches.cancel, batch_id)
        except AccountError:
            # The provider refuses to cancel a batch that has just ended, which is harmless.
            if (batch := self.fetch(batch_id)) and not batch.has_ended:
                raise

    def results(self, batch: RemoteBatch) -> Iterator[tuple[str, Result]]:
        """Each result with its conversation's key. A request with no readable line counts as expired."""
        for file_id in batch.result_files:
            content = self._call(lambda name: self._client.files.content(name).read(), file_id) or b""
            for line in content.splitlines():
                with suppress(ValueError, TypeError, KeyError, AttributeError):
                    row = json.loads(line)
                    yield row["custom_id"], self._result(row)

    def delete(self, file_id: str) -> None:
        self._call(self._client.files.delete, file_id)

    def _result(self, row: dict[str, Any]) -> Result:
        response = row.get("response") or {}
        status = int(response.get("status_code") or 0)
        body = response.get("body") or {}
        if status == 200 and body.get("choices"):
            counts = body.get("usage") or {}
            read = counts.get("prompt_tokens") or 0
            written = counts.get("completion_tokens") or 0
            cost = (price(self._name, read, written) or 0.0) * BATCH_SHARE
            used = Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)
            return Result({"reply": json.dumps(body["choices"][0])}, used)
        refusal = Refusal.from_body(status if status >= 400 else 500, body or row.get("error"), {})
        failure = diagnose(refusal, self._name, sent=None)
        kind = type(failure).__name__ if isinstance(failure, _LASTING) else None
        return Result({"failure": kind, "cause": str(failure)}, Usage())

    def _listing(self, resource: Any) -> Iterator[Any]:
        query: dict[str, str] = {}
        while True:
            page = self._call(resource.list, extra_query=query)
            yield from page.data or ()
            cursor = (getattr(page, "paging", None) or {}).get("next_cursor")
            if not cursor or cursor == query.get("cursor"):
                return
            query = {"cursor": cursor}

    def _call(self, request: Callable[..., Any], *item_id: str, **options: Any) -> Any:
        """None if an item is named and is not there. Raises `UnavailableError` for what may pass."""
        try:
            return request(*item_id, **options)
        except Exception as error:  # noqa: BLE001 - every provider has its own error types
            refusal = refusal_in(error)
            failure = interpret(error, self._name, sent=None)
        if refusal is None or refusal.status == 429 or isinstance(failure, UnavailableError):
            raise UnavailableError(f"The Batch API is busy or down. {failure}")
        if refusal.status == 404 and item_id:
            return None
        if isinstance(failure, AccountError) and refusal.status not in (403, 404):
            raise failure
        raise AccountError(
            f"The provider refused a batch for {self._name} ({refusal.label}). Batches need a paid account "
            "and are off under Zero Data Retention. Change that at the provider, or leave out --batch."
        )


def _described(reply: Any) -> RemoteBatch:
    # The SDK's types and the provider's docs disagree in places, so the reply is read as plain data.
    batch = reply.model_dump(warnings=False)
    errors = batch.get("errors") or []
    listed = (errors.get("data") or []) if isinstance(errors, dict) else errors
    codes = dict.fromkeys(Refusal.from_body(400, error, {}).code for error in listed)
    counts = batch.get("request_counts") or {}
    return RemoteBatch(
        id=batch["id"],
        status=batch["status"],
        has_ended=batch["status"] in ("completed", "failed", "expired", "cancelled"),
        answered=(counts.get("completed") or 0) + (counts.get("failed") or 0),
        result_files=[file for name in ("output_file_id", "error_file_id") if (file := batch.get(name))],
        problem=", ".join(filter(None, codes)),
    )
