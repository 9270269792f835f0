"""One chat model with everything that surrounds a call: pacing, retries, usage and cost."""

import contextvars
import json
import logging
import random
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from extractor.errors import SetupError
from extractor.llm import backends
from extractor.llm.failures import (
    RateLimitedError,
    RequestTooLargeError,
    UnavailableError,
    headers_of,
    interpret,
)
from extractor.llm.meter import Meter
from extractor.llm.pacing import Pacer
from extractor.llm.prices import estimate_tokens, price
from extractor.prompt_files import prompt
from extractor.records import Usage

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, BaseMessage

OUTAGE_TRIES = 4
RATE_LIMIT_TRIES = 20
STOPPING_SECONDS = 2.0

log = logging.getLogger(__name__)


class Model:
    """Loads on first use, so that recall and submit need no key."""

    def __init__(
        self, model: "str | BaseChatModel | None", rpm: int | None = None, tpm: int | None = None
    ) -> None:
        self.name = backends.name_of(model)
        self.profile = backends.profile_of(self.name)
        self._chat = None if model is None or isinstance(model, str) else model
        self._is_ours = self._chat is None
        self._loading = threading.Lock()
        self._pacer = Pacer(rpm, tpm)
        self._typical_output = 300.0
        self._tokens_per_estimate = 1.0

    @property
    def is_unpriced(self) -> bool:
        return price(self.name, 0, 0) is None

    @property
    def output_room(self) -> int:
        """The first output allowance to try. It counts toward Groq's per-minute limit."""
        return min(self.profile.output_room, self.largest_request // 3)

    @property
    def largest_request(self) -> int:
        """In tokens, input and output together. It shrinks once a per-minute limit is known."""
        profile = getattr(self._chat, "profile", None) or {}
        limits = (profile.get("max_input_tokens"), self._pacer.token_limit)
        return min([self.profile.largest_request, *(int(limit * 0.9) for limit in limits if limit)])

    @property
    def chat(self) -> "BaseChatModel":
        with self._loading:
            if self._chat is None:
                if not self.profile.writes_prose:
                    raise SetupError(
                        "This needs a language model, and verbatim is none. Name one with --model."
                    )
                self._chat = backends.load(self.name)
            return self._chat

    def check(self) -> None:
        if self._chat is None:
            backends.check(self.name)

    def call(
        self, messages: Sequence["BaseMessage"], meter: Meter, room: int | None = None, **options: Any
    ) -> "AIMessage":
        """`options` go to the chat model: `response_format`, or `tools` to force a call."""
        room = room or self.output_room
        tokens = estimate_tokens("".join(m.text for m in messages) + json.dumps(options))
        outages = refusals = 0
        with meter.cap.setting_aside(self._most(tokens, room)) if meter.cap else nullcontext():
            while True:
                try:
                    return self._call_once(messages, options, tokens, room, meter)
                except RateLimitedError as error:
                    if (refusals := refusals + 1) == RATE_LIMIT_TRIES:
                        raise
                    self._pacer.hold(error.wait * random.uniform(1.0, 1.2), error.requests_per_minute)
                except UnavailableError as error:
                    if (outages := outages + 1) == OUTAGE_TRIES:
                        raise
                    log.debug("%s Trying again.", error)
                    meter.sleep(random.uniform(0.5, 1.0) * 2 ** (outages - 1))

    def _most(self, tokens: int, room: int) -> float:
        most = price(self.name, int(tokens * 1.3), room)
        if most is None:
            raise SetupError(f"No price is known for {self.name}, so a cost cap cannot be kept.")
        return most

    def _call_once(
        self, messages: Sequence["BaseMessage"], options: dict[str, Any], tokens: int, room: int, meter: Meter
    ) -> "AIMessage":
        chat = self.chat
        expected = tokens * self._tokens_per_estimate
        ticket = self._pacer.admit(int(expected) + room, expected + self._typical_output, meter)
        used, headers = 0, None
        try:
            if expected + room > (self._pacer.token_limit or float("inf")):
                raise RequestTooLargeError(f"The request is over the per-minute limit of {self.name}.")
            # A fresh context keeps the call out of a host graph's callbacks and stream.
            reply = contextvars.Context().run(self._invoke, chat, messages, options, room)
            usage = self._usage(reply, tokens)
            used = usage.input_tokens + usage.output_tokens
        except Exception as error:  # noqa: BLE001 - every provider has its own error types
            headers, failure = headers_of(error), interpret(error, self.name)
            if isinstance(failure, SetupError):
                # The run needs a moment to stop, and the calls in line would all be refused meanwhile.
                self._pacer.hold(STOPPING_SECONDS, None)
            # Not chained: a traceback would print the provider's echo of the transcript.
            raise failure from None
        finally:
            self._pacer.settle(ticket, used, backends.take_headers() or headers or {})
        meter.add(usage)
        return reply

    def _invoke(
        self, chat: "BaseChatModel", messages: Sequence["BaseMessage"], options: dict[str, Any], room: int
    ) -> "AIMessage":
        # Other providers spell the allowance in their own ways, and a user's model keeps its own.
        limit: dict[str, Any] = (
            {"max_tokens": room} if self._is_ours and self.profile.takes_output_limit else {}
        )
        if tools := options.get("tools"):
            try:
                bound = chat.bind_tools(tools, tool_choice="any")
            except NotImplementedError:
                schema = json.dumps(tools[0]["function"]["parameters"])
                asked = f"{messages[-1].text}\n\n{prompt('json_only', schema=schema)}"
                return chat.invoke([*messages[:-1], ("user", asked)])
            return bound.invoke(list(messages), **limit)
        return chat.invoke(list(messages), **options, **limit)

    def _usage(self, reply: "AIMessage", estimated: int) -> Usage:
        counts: Any = reply.usage_metadata or {}
        read = counts.get("input_tokens") or estimated
        written = counts.get("output_tokens") or estimate_tokens(reply.text + str(reply.tool_calls))
        cached = counts.get("input_token_details", {}).get("cache_read") or 0
        self._typical_output += (written - self._typical_output) / 4
        self._tokens_per_estimate += (min(max(read / estimated, 0.5), 2) - self._tokens_per_estimate) / 4
        cost = price(self.name, read, written, cached) or 0.0
        return Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)
