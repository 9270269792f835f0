"""A thread pool that does not hold up the interpreter's exit, as ThreadPoolExecutor does mid-call."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar

from extractor.forking import renew_after_fork

Result = TypeVar("Result")

IDLE_SECONDS = 30.0


class DaemonPool:
    """Starts threads as work arrives, and ends them when idle or closed. A forked child starts its own."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._threads = 0
        self._idle = 0
        self._is_closed = False

    @property
    def backlog(self) -> int:
        """How many calls wait for a thread."""
        return len(self._calls)

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._changed:
            self._is_closed = False
            self._calls.append((future, call))
            if len(self._calls) > self._idle and self._threads < self._size:
                threading.Thread(target=self._serve, name="episodes-pool", daemon=True).start()
                self._threads += 1
            self._changed.notify()
        return future

    def close(self) -> None:
        """The threads end once the waiting calls are done. A later call starts new ones."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _serve(self) -> None:
        while item := self._next_call():
            future, call = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:  # noqa: BLE001 - handed to whoever reads the future
                    future.set_exception(error)

    def _next_call(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._calls or self._is_closed, IDLE_SECONDS)
            self._idle -= 1
            if self._calls:
                return self._calls.popleft()
            self._threads -= 1
            return None


async def wait_async(future: Future[Any], seconds: float) -> None:
    """Wait at most this long, using no thread. The call goes on if it is late or the wait is cancelled."""
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed since.
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await done.wait()
