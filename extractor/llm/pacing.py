"""The timing of calls: each starts when the provider's per-minute limits allow, and ends by a deadline."""

import contextvars
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from extractor.llm.failures import DeadlineError
from extractor.llm.meter import Meter
from extractor.threads import DaemonPool

Result = TypeVar("Result")

# Seconds' worth of allowance left untouched, for our own estimates and for other clients' bursts.
OWN_MARGIN = 0.5
SHARED_MARGIN = 5.0
# How long the others wait for the first reply, which tells whether the key works and what the limits are.
FIRST_REPLY_SECONDS = 5.0

_call: contextvars.ContextVar[tuple[list[Any], threading.Event]] = contextvars.ContextVar("call")
"""The responses of the call under way, and whether its time is up."""


@dataclass(eq=False)
class Ticket:
    """One admitted request."""

    sent_at: float
    tokens: float
    """What we believe the request took from the allowance."""


class Pacer:
    """Delays each request until the provider's token bucket should have room for it.

    The bucket's level is taken as the last one reported, plus the refill since, less what we have sent since.
    """

    def __init__(self, requests_per_minute: int | None = None, tokens_per_minute: int | None = None) -> None:
        self._given_limit = tokens_per_minute
        self._reported_limit: int | None = None
        self._gap = 60 / requests_per_minute if requests_per_minute else 0.0
        """The shortest time between two requests, in seconds."""
        self._level = 0.0
        self._level_at = time.monotonic()
        self._sent_since: deque[Ticket] = deque()
        self._others_rate = 0.0
        """The tokens a second that other clients of the same key seem to use."""
        self._last_sent_at = -math.inf
        self._held_until = 0.0
        self._given_not_before = 0.0
        """When the user's own token limit next allows a request."""
        self._answered = False
        self._in_flight = 0
        self._changed = threading.Condition()
        self._first_in_line = threading.Lock()

    @property
    def token_limit(self) -> int | None:
        """Tokens a minute: what the user gave or the provider reported, whichever is lower."""
        return min(filter(None, (self._given_limit, self._reported_limit)), default=None)

    def admit(self, needed: int, expected: float, meter: Meter) -> Ticket:
        """Wait until `needed` tokens are free, then charge `expected`."""
        # One waiter at a time, so that small requests cannot starve a large one.
        with self._first_in_line, self._changed:
            while (delay := self._delay(needed)) > 0:
                meter.check()
                self._changed.wait(min(delay, 0.1))
            meter.check()
            now = time.monotonic()
            self._last_sent_at = now
            if self._given_limit:
                self._given_not_before = now + expected * 60 / self._given_limit
            self._in_flight += 1
            ticket = Ticket(now, expected)
            if self._reported_limit:
                self._sent_since.append(ticket)
            return ticket

    def settle(self, ticket: Ticket, used: int, headers: Mapping[str, str]) -> None:
        """Replace a finished request's expected tokens with those it used, and read the bucket's level."""
        with self._changed:
            self._in_flight -= 1
            if self._given_limit:
                self._given_not_before += (used - ticket.tokens) * 60 / self._given_limit
            ticket.tokens = used
            limit = headers.get("x-ratelimit-limit-tokens", "")
            left = headers.get("x-ratelimit-remaining-tokens", "")
            if limit.isdigit() and left.isdigit() and int(limit) and ticket.sent_at > self._level_at:
                self._observe(ticket, int(limit), int(left))
            self._answered = self._answered or bool(used)
            self._changed.notify_all()

    def hold(self, seconds: float, requests_per_minute: int | None) -> None:
        """Send nothing for a while, and from then on keep to the request limit, if a refusal stated one."""
        with self._changed:
            self._held_until = max(self._held_until, time.monotonic() + seconds)
            if requests_per_minute:
                self._gap = max(self._gap, 61 / requests_per_minute)

    def begin_again(self, seconds: float) -> None:
        """Send nothing for a while, and then one request alone, as at the start."""
        with self._changed:
            self._answered = False
        self.hold(seconds, None)

    def release(self) -> None:
        """End a `hold` early."""
        with self._changed:
            self._held_until = 0.0

    def _observe(self, ticket: Ticket, limit: int, left: int) -> None:
        ours = 0.0
        while self._sent_since and self._sent_since[0].sent_at <= ticket.sent_at:
            ours += self._sent_since.popleft().tokens
        elapsed = ticket.sent_at - self._level_at
        rate = limit / 60
        if self._reported_limit:
            # Whatever is missing from the bucket beyond our own use went to other clients of the key.
            missing = min(limit, self._level + rate * elapsed - ours) - left
            self._others_rate += (missing - self._others_rate * elapsed) / (elapsed + 3.0)
        self._reported_limit = limit
        self._level = left
        self._level_at = ticket.sent_at

    def _delay(self, needed: int) -> float:
        now = time.monotonic()
        awaits_first_reply = self._in_flight and not self._answered
        gap = max(self._gap, FIRST_REPLY_SECONDS) if awaits_first_reply else self._gap
        delay = max(self._last_sent_at + gap, self._held_until, self._given_not_before) - now
        if not (limit := self._reported_limit) or needed > limit:
            return delay
        rate = limit / 60
        others = min(max(self._others_rate, 0.0), 0.8 * rate)
        level = self._level
        at = self._level_at
        for ticket in (*self._sent_since, Ticket(now, 0)):
            level = min(limit, level + (rate - others) * (ticket.sent_at - at)) - ticket.tokens
            at = ticket.sent_at
        wanted = min(limit, needed + OWN_MARGIN * rate + SHARED_MARGIN * others)
        return max(delay, (wanted - level) / rate)


def call_within(seconds: float | None, call: Callable[[], Result], responses: list[Any]) -> Result:
    """Raise `DeadlineError` when the time is up. A client's own timeout restarts with every byte of a reply.

    `responses` gets the HTTP response once its headers are in, if the client has the hook `note_response`.
    """
    # A fresh context keeps the call out of a host graph's callbacks and stream.
    context = contextvars.Context()
    is_late = threading.Event()
    context.run(_call.set, (responses, is_late))
    if seconds is None:
        return context.run(call)
    with DaemonPool(1) as pool:
        outcome = pool.submit(lambda: context.run(call))
    if wait([outcome], seconds).done:
        return outcome.result()
    is_late.set()
    _hang_up(responses)
    raise DeadlineError(f"The model did not finish its reply in {seconds:g} seconds.")


def note_response(response: Any) -> None:
    """A response hook for the HTTP clients that we make."""
    responses, is_late = _call.get(([], threading.Event()))
    responses.append(response)
    if is_late.is_set():
        _hang_up(responses)


def _hang_up(responses: list[Any]) -> None:
    """This ends the thread that reads the reply. Closing the socket in mid-read would be unsafe."""
    for response in responses:
        with suppress(KeyError, OSError):
            connection = response.extensions["network_stream"].get_extra_info("socket")
            socket.socket.shutdown(connection, socket.SHUT_RDWR)
