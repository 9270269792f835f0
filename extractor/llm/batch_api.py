"""A provider's Files and Batch API.

Groq's follows OpenAI's, so another provider that does needs only an entry in `_CLIENTS`.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from extractor.errors import ExtractorError, SetupError
from extractor.llm.diagnosis import Refusal, diagnose, interpret, refusal_in
from extractor.llm.failures import AccountError, UnavailableError
from extractor.llm.model import Model

ENDPOINT = "/v1/chat/completions"
WINDOW = "24h"
TIMEOUT_SECONDS = 300
_TAG = "episode_extractor"
_ENDED = ("completed", "failed", "expired", "cancelled")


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
    """One line of a result file: a chat completion, or the reason why there is none."""

    custom_id: str
    completion: dict[str, Any] | None = None
    failure: ExtractorError | None = None


def _groq_client(chat: Any) -> Any:
    import groq

    return groq.Groq(
        api_key=chat.groq_api_key and chat.groq_api_key.get_secret_value(),
        base_url=chat.groq_api_base,
        default_headers=chat.default_headers,
        http_client=chat.http_client,
        timeout=TIMEOUT_SECONDS,
        # There is no idempotency key, so a repeated request could make a second batch.
        max_retries=0,
    )


_CLIENTS: dict[str, Callable[[Any], Any]] = {"groq": _groq_client}


def provider_of(model_name: str) -> str:
    return model_name.partition(":")[0]


def has_batches(model_name: str) -> bool:
    return provider_of(model_name) in _CLIENTS


def check_batches(model_name: str) -> None:
    if not has_batches(model_name):
        raise SetupError(f"Batches are for models on Groq, and {model_name} is not one. Leave out --batch.")


def request_line(custom_id: str, body: dict[str, Any]) -> bytes:
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": ENDPOINT, "body": body}).encode()


class BatchApi:
    """Uploads, creates, fetches and cancels batches, and raises our errors in place of the provider's.

    A `tag` is our own name for a batch. It finds the batch and its file again when their ids were lost.
    """

    def __init__(self, model: Model) -> None:
        check_batches(model.name)
        self._name = model.name
        self._client = _CLIENTS[provider_of(model.name)](model.chat)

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

    def results(self, batch: RemoteBatch) -> Iterator[Result]:
        """A request with no readable line has no result, like one that expired."""
        for file_id in batch.result_files:
            content = b""
            with self._translating(unless=(404,)):
                content = self._client.files.content(file_id).read()
            yield from filter(None, map(self._result, content.splitlines()))

    def delete(self, file_id: str) -> None:
        with self._translating(unless=(404,)):
            self._client.files.delete(file_id)

    def _result(self, line: bytes) -> Result | None:
        try:
            row = json.loads(line)
            custom_id = str(row["custom_id"])
            response = row.get("response") or {}
            status = int(response.get("status_code") or 0)
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        body = response.get("body")
        if status == 200 and isinstance(body, dict) and body.get("choices"):
            return Result(custom_id, completion=body)
        refusal = Refusal.from_body(status if status >= 400 else 500, body or row.get("error"), {})
        return Result(custom_id, failure=diagnose(refusal, self._name, sent=None))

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
