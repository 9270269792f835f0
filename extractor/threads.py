"""A thread pool that does not hold up the interpreter's exit, as ThreadPoolExecutor does mid-call."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from extractor.forking import renew_after_fork

Result = TypeVar("Result")


class DaemonPool:
    """Starts its threads as work arrives, and ends them on leaving `with`. A forked child starts its own."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._started = 0
        self._starting = threading.Lock()
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, call))
        with self._starting:
            if self._started < self._size:
                self._started += 1
                threading.Thread(target=self._serve, name=f"episodes-{self._started}", daemon=True).start()
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        for _ in range(self._started):
            self._calls.put(None)

    def _serve(self) -> None:
        while item := self._calls.get():
            future, call = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:  # noqa: BLE001 - handed to whoever reads the future
                    future.set_exception(error)
