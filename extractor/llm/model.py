"""One chat model with everything that surrounds a call: pacing, retries, usage and cost."""

import functools
import json
import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from extractor.errors import SetupError
from extractor.forking import ForkSafeLock, leave_to_parent, renew_after_fork
from extractor.llm import backends, failures
from extractor.llm.calls import Call
from extractor.llm.diagnosis import headers_of, interpret
from extractor.llm.forms import Form
from extractor.llm.meter import Meter
from extractor.llm.pacing import Pacer
from extractor.llm.prices import estimate_tokens, most_it_could_cost, price
from extractor.llm.profile import Profile
from extractor.records import Usage

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, BaseMessage

OUTAGE_TRIES = 4
RATE_LIMIT_TRIES = 20
STOPPING_SECONDS = 2.0
SMALLEST_ROOM = 200


@dataclass(frozen=True)
class _Prompt:
    messages: list["BaseMessage"]
    options: dict[str, Any]

    @functools.cached_property
    def text(self) -> str:
        return "".join(message.text for message in self.messages)

    @functools.cached_property
    def tokens(self) -> int:
        return estimate_tokens(self.text + json.dumps(self.options))


class Model:
    """A chat model that is loaded on first use, so that recall and submit need no key.

    It remembers the limits that the provider's refusals reveal, and keeps later calls within them.
    """

    def __init__(
        self, model: "str | BaseChatModel | None", rpm: int | None = None, tpm: int | None = None
    ) -> None:
        self.name = backends.name_of(model)
        self.profile = backends.profile_of(self.name)
        self.accepted_forms: dict[str, Form] = {}
        """For each schema, the form in which the provider last accepted it."""
        self._given = None if model is None or isinstance(model, str) else model
        self._given_limits = (rpm, tpm)
        self._may_set_temperature = True
        self._stated_output_limit: int | None = None
        self._stated_request_limit: int | None = None
        self._typical_output = 300.0
        """A running average of the tokens in a reply."""
        self._tokens_per_estimate = 1.0
        """A running average of the provider's count of input tokens, divided by our estimate."""
        self._chat = self._given
        self._loading = ForkSafeLock()
        self._pacer = Pacer(rpm, tpm)
        renew_after_fork(self)

    def after_fork(self) -> None:
        """A child must not share its parent's connections, nor wait for its calls."""
        leave_to_parent(self._chat)
        self._chat = self._given
        self._pacer = Pacer(*self._given_limits)

    @property
    def is_unpriced(self) -> bool:
        return price(self.name, 0, 0) is None

    @property
    def tokens_per_minute(self) -> int | None:
        """The limit that the user gave or the provider reported, whichever is lower."""
        return self._pacer.token_limit

    @property
    def output_room(self) -> int:
        """The first output allowance to try. It counts toward Groq's per-minute limit."""
        return min(self.profile.output_room, self.largest_request // 3, self.largest_output)

    @property
    def largest_output(self) -> int:
        _, known = backends.token_limits(self._chat)
        return min(filter(None, (self.profile.largest_request, known, self._stated_output_limit)))

    @property
    def largest_request(self) -> int:
        """In tokens, input and output together. It shrinks once a per-minute limit is known."""
        context, _ = backends.token_limits(self._chat)
        limits = (context, self._pacer.token_limit, self._stated_request_limit)
        return min([self.profile.largest_request, *(int(limit * 0.9) for limit in limits if limit)])

    @property
    def chat(self) -> "BaseChatModel":
        with self._loading:
            if self._chat is None:
                if not self.profile.writes_prose:
                    raise SetupError(
                        "This needs a language model, and verbatim is none. Name one with --model."
                    )
                self._chat = backends.load(self.name, self._may_set_temperature)
            return self._chat

    @functools.cached_property
    def loaded_profile(self) -> Profile:
        """The profile with all that LangChain knows. Asking for it loads the model."""
        return backends.refined(self.profile, self.chat)

    def check(self) -> None:
        if self._chat is None:
            backends.check(self.name)

    def without_limits(self) -> "Model":
        """The same model, knowing no per-minute limit."""
        return Model(self._given or self.name)

    def stop_waiting(self) -> None:
        """Let the calls that wait out a refusal go now."""
        self._pacer.release()

    def call(
        self, messages: Sequence["BaseMessage"], meter: Meter, room: int | None = None, **options: Any
    ) -> "AIMessage":
        """Get one reply, trying again after a rate limit or a short outage.

        `options` go to the chat model: `response_format`, or `tools`. With `tools` a tool call is forced,
        unless `tool_choice` is `auto`.
        """
        prompt = _Prompt(list(messages), options)
        outages = 0
        refusals = 0
        while True:
            chat = self.chat
            allowance = min(room or self.output_room, self.largest_output)
            try:
                return self._call_within_cap(chat, prompt, allowance, meter)
            except failures.AllowanceTooLargeError as error:
                self._lower_output_limit(allowance, error)
            except failures.RequestTooLargeError as error:
                self._stated_request_limit = error.limit or self._stated_request_limit
                raise
            except failures.TemperatureError:
                is_our_setting = not self._given and getattr(chat, "temperature", None) is not None
                if not (is_our_setting and self._drop_temperature(chat)):
                    raise
            except failures.RateLimitedError as error:
                refusals += 1
                if refusals == RATE_LIMIT_TRIES:
                    raise
                wait = error.wait * random.uniform(1.0, 1.2)
                self._pacer.hold(wait, error.requests_per_minute)
                meter.announce_wait(error, wait)
            except failures.UnavailableError as error:
                outages += 1
                if outages == OUTAGE_TRIES:
                    raise
                wait = random.uniform(0.5, 1.0) * 2 ** (outages - 1)
                meter.announce_wait(error, wait)
                meter.sleep(wait)

    def _lower_output_limit(self, refused: int, error: failures.AllowanceTooLargeError) -> None:
        lower = error.limit if error.limit and error.limit < refused else refused // 2
        if lower < SMALLEST_ROOM:
            raise SetupError(f"{error} It leaves no room for an episode. Choose another model.") from None
        self._stated_output_limit = min(lower, self.largest_output)

    def _drop_temperature(self, refused: "BaseChatModel") -> bool:
        """Load the model again without a temperature. False if the refused one was loaded so already."""
        with self._loading:
            if refused is self._chat:
                if not self._may_set_temperature:
                    return False
                self._may_set_temperature = False
                self._chat = None
        return True

    def _call_within_cap(
        self, chat: "BaseChatModel", prompt: _Prompt, room: int, meter: Meter
    ) -> "AIMessage":
        most = most_it_could_cost(self.name, prompt.tokens, room) if meter.cap else 0.0
        with meter.cap.setting_aside(most) if meter.cap else nullcontext():
            try:
                return self._call_once(chat, prompt, room, meter)
            except failures.DeadlineError:
                if meter.cap:
                    meter.cap.spend(most)
                raise

    def _call_once(self, chat: "BaseChatModel", prompt: _Prompt, room: int, meter: Meter) -> "AIMessage":
        expected = prompt.tokens * self._tokens_per_estimate
        ticket = self._pacer.admit(int(expected) + room, expected + self._typical_output, meter)
        # A user's model keeps its own output limit, unless a cost cap depends on ours.
        limit = room if self._given is None or meter.cap else None
        call = Call(self.name, self.profile.deadline)
        used = 0
        headers = None
        try:
            if expected + room > (self._pacer.token_limit or float("inf")):
                raise failures.RequestTooLargeError(
                    f"The request is over the per-minute limit of {self.name}."
                )
            reply = call.run(functools.partial(self._invoke, chat, prompt, limit))
            usage = self._usage(reply, prompt.tokens)
            used = usage.input_tokens + usage.output_tokens
        except Exception as error:  # noqa: BLE001 - every provider has its own error types
            headers = headers_of(error)
            failure = interpret(error, self.name, prompt.text)
            if isinstance(failure, SetupError) and not isinstance(failure, failures.TemperatureError):
                # The run needs a moment to stop, and the calls in line would all be refused meanwhile.
                self._pacer.begin_again(STOPPING_SECONDS)
            # The cause is not chained, or a traceback would print the provider's echo of the transcript.
            raise failure from None
        finally:
            self._pacer.settle(ticket, used, call.headers or headers or {})
        meter.add(usage)
        return reply

    def _invoke(self, chat: "BaseChatModel", prompt: _Prompt, limit: int | None) -> "AIMessage":
        options = dict(prompt.options)
        if limit and self.profile.takes_output_limit:
            options["max_tokens"] = limit
            limit = None
        chat = backends.for_one_call(chat, limit)
        if not (tools := options.pop("tools", None)):
            return backends.invoke(chat, prompt.messages, options)
        choice = options.pop("tool_choice", "any" if self.loaded_profile.forces_tools else "auto")
        try:
            bound = chat.bind_tools(tools, tool_choice=choice)
        except NotImplementedError:
            raise failures.BadRequestError(f"{self.name} has no tools.", names_the_form=True) from None
        return bound.invoke(prompt.messages, **options)

    def _usage(self, reply: "AIMessage", estimated: int) -> Usage:
        counts: Any = reply.usage_metadata or {}
        read = counts.get("input_tokens") or estimated
        written = counts.get("output_tokens") or estimate_tokens(reply.text + str(reply.tool_calls))
        cached = counts.get("input_token_details", {}).get("cache_read") or 0
        self._typical_output += (written - self._typical_output) / 4
        self._tokens_per_estimate += (min(max(read / estimated, 0.5), 2) - self._tokens_per_estimate) / 4
        cost = price(self.name, read, written, cached) or 0.0
        return Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)
