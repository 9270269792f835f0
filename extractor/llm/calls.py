"""Run one call under a deadline, and see the response headers that LangChain drops."""

import contextvars
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from extractor.llm.failures import DeadlineError

Result = TypeVar("Result")


class Call:
    """One call to a model, with a deadline for the whole reply.

    A client's own timeout restarts with every byte, so it never ends a reply that trickles.
    """

    def __init__(self, model: str, deadline: float | None) -> None:
        self._model = model
        self._deadline = deadline
        self.response: Any = None
        """The HTTP response once its headers are in, if the client has the hook `note_response`."""

    @property
    def headers(self) -> Mapping[str, str]:
        return {} if self.response is None else self.response.headers

    def run(self, function: Callable[[], Result]) -> Result:
        # A fresh context keeps the call out of a host graph's callbacks and stream.
        context = contextvars.Context()
        context.run(_current.set, self)
        if self._deadline is None:
            return context.run(function)
        outcome: Future[Result] = Future()

        def work() -> None:
            try:
                outcome.set_result(context.run(function))
            except BaseException as error:  # noqa: BLE001 - the waiting thread raises it
                outcome.set_exception(error)

        threading.Thread(target=work, name="episodes-call", daemon=True).start()
        if not wait([outcome], self._deadline).done:
            self._hang_up()
            raise DeadlineError(f"{self._model} did not finish its reply in {self._deadline:g} seconds.")
        return outcome.result()

    def _hang_up(self) -> None:
        """End the thread that reads the reply. Its socket is shut down: closing it mid-read is unsafe."""
        stream = self.response and self.response.extensions.get("network_stream")
        if stream and (connection := stream.get_extra_info("socket")):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)


_current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def note_response(response: Any) -> None:
    """A response hook for the HTTP clients that we make."""
    if call := _current.get(None):
        call.response = response
