"""The language model.

`answer` finds a form of question that the provider accepts, and `call` paces, pays for and repeats each call.
"""

import functools
import logging
import math
import random
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from extractor.errors import SetupError
from extractor.forking import ForkSafeLock, leave_to_parent, renew_after_fork
from extractor.llm import failures, providers
from extractor.llm.diagnosis import headers_of, interpret
from extractor.llm.forms import Form, Prompt, Question, Shape, forms_for, phrase, read_answer
from extractor.llm.meter import CostCap, Ledger, Meter, estimate_tokens, most_it_could_cost, price
from extractor.llm.pacing import Pacer, call_within
from extractor.llm.providers import Profile
from extractor.records import Usage

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, BaseMessage

OUTAGE_TRIES = 4
RATE_LIMIT_TRIES = 20
STOPPING_SECONDS = 2.0
SMALLEST_ROOM = 200

# After these the provider may bill a call without having said what it used.
_MAY_BE_BILLED = (failures.DeadlineError, failures.UnusableReplyError, failures.SchemaMissError)

log = logging.getLogger(__name__)


class Model:
    """A chat model that is loaded on first use, so that recall and submit need no key.

    It remembers the limits that the provider's refusals reveal, and keeps later calls within them.
    """

    def __init__(
        self, model: "str | BaseChatModel | None", rpm: int | None = None, tpm: int | None = None
    ) -> None:
        self.name = providers.name_of(model)
        self.profile = providers.profile_of(self.name)
        self.accepted_forms: dict[str, Form] = {}
        """For each schema, the form in which the provider last accepted it."""
        self.given = None if model is None or isinstance(model, str) else model
        """The user's own chat model, if it was not named."""
        self.ledger = Ledger()
        """Where every call is booked. A manager puts its db's here."""
        self._given_limits = (rpm, tpm)
        self._stated_output_limit: int | None = None
        self._stated_request_limit: int | None = None
        self._typical_output = 300.0
        """A running average of the tokens in a reply."""
        self._tokens_per_estimate = 1.0
        """A running average of the provider's count of input tokens, divided by our estimate."""
        self._chat = self.given
        self._loading = ForkSafeLock()
        self.pacer = Pacer(rpm, tpm)
        renew_after_fork(self)

    def after_fork(self) -> None:
        """A child must not share its parent's connections, nor wait for its calls."""
        leave_to_parent(self._chat)
        self._chat = self.given
        self.pacer = Pacer(*self._given_limits)

    @property
    def is_unpriced(self) -> bool:
        return price(self.name, 0, 0) is None

    @property
    def output_room(self) -> int:
        """The first output allowance to try. It counts toward Groq's per-minute limit."""
        return min(self.profile.output_room, self.largest_request // 3, self.largest_output)

    @property
    def largest_output(self) -> int:
        _, known = providers.token_limits(self._chat)
        return min(filter(None, (self.profile.largest_request, known, self._stated_output_limit)))

    @property
    def largest_request(self) -> int:
        """In tokens, input and output together. It shrinks once a per-minute limit is known."""
        context, _ = providers.token_limits(self._chat)
        limits = (context, self.pacer.token_limit, self._stated_request_limit)
        return min([self.profile.largest_request, *(int(limit * 0.9) for limit in limits if limit)])

    @property
    def chat(self) -> "BaseChatModel":
        with self._loading:
            if self._chat is None:
                if not self.profile.writes_prose:
                    raise SetupError("This needs a language model, unlike verbatim. Name one with --model.")
                self._chat = providers.load(self.name)
            return self._chat

    @functools.cached_property
    def loaded_profile(self) -> Profile:
        """The profile with all that LangChain knows. Asking for it loads the model."""
        return providers.refined(self.profile, self.chat)

    def check(self) -> None:
        if self._chat is None:
            providers.check(self.name)

    def answer(self, question: Question, meter: Meter) -> dict[str, Any]:
        """Try each form in turn until the provider accepts one, and remember which that is.

        A conversation that is refused in every form, or that one form cannot cope with, changes nothing
        for the others.
        """
        shape = question.shape
        forms = self.forms_to_try(shape)
        is_particular = False
        while True:
            form = forms.pop(0)
            prompt = phrase(question, form, self.loaded_profile)
            try:
                reply = self.call(prompt.messages, meter, question.room, **prompt.options)
                break
            except failures.InvalidJsonError:
                if not forms or (question.room or 0) <= self.output_room:
                    raise
                is_particular = True
            except failures.BadRequestError as error:
                if not forms or (self.accepted_forms.get(shape.text) is form and not error.names_the_form):
                    raise
                is_particular = is_particular or isinstance(error, failures.SchemaMissError)
            log.debug("%s takes no %s for this request. Trying a plainer form.", self.name, form)
        if not is_particular:
            self.accepted_forms[shape.text] = form
        try:
            return read_answer(reply, shape)
        except failures.OutOfRoomError:
            if (question.room or 0) > self.largest_output:
                raise failures.RequestTooLargeError(f"The answer is too long for {self.name}.") from None
            raise

    def forms_to_try(self, shape: Shape) -> list[Form]:
        """The forms in order, starting from the one that the provider last accepted for this schema."""
        forms = forms_for(self.loaded_profile, shape)
        accepted = self.accepted_forms.get(shape.text)
        return forms[forms.index(accepted) :] if accepted in forms else forms

    def call(
        self, messages: Sequence["BaseMessage"], meter: Meter, room: int | None = None, **options: Any
    ) -> "AIMessage":
        """Get one reply, trying again after a rate limit or a short outage.

        `options` go to the chat model: `response_format`, or `tools`. With `tools` a tool call is forced,
        unless `tool_choice` is `auto`.
        """
        if "tools" in options:
            options.setdefault("tool_choice", "any" if self.loaded_profile.forces_tools else "auto")
        prompt = Prompt(list(messages), options)
        outages = 0
        refusals = 0
        while True:
            chat = self.chat
            allowance = min(room or self.output_room, self.largest_output)
            try:
                return self._pay_for_call(chat, prompt, allowance, meter)
            except failures.AllowanceTooLargeError as error:
                lower = error.limit if error.limit and error.limit < allowance else allowance // 2
                if lower < SMALLEST_ROOM:
                    raise SetupError(f"{error} No episode fits in less. Choose another model.") from None
                self._stated_output_limit = min(lower, self.largest_output)
            except failures.RequestTooLargeError as error:
                self._stated_request_limit = error.limit or self._stated_request_limit
                raise
            except failures.TemperatureError:
                if self.given or getattr(chat, "temperature", None) is None:
                    raise
                self._chat = chat.model_copy(update={"temperature": None})
            except failures.RateLimitedError as error:
                refusals += 1
                if refusals == RATE_LIMIT_TRIES:
                    raise
                wait = error.wait * random.uniform(1.0, 1.2)
                self.pacer.hold(wait, error.requests_per_minute)
                meter.announce_wait(error, wait)
            except failures.UnavailableError as error:
                outages += 1
                if outages == OUTAGE_TRIES:
                    raise
                wait = random.uniform(0.5, 1.0) * 2 ** (outages - 1)
                meter.announce_wait(error, wait)
                meter.sleep(wait)

    def _pay_for_call(self, chat: "BaseChatModel", prompt: Prompt, room: int, meter: Meter) -> "AIMessage":
        """Under a cost cap or a daily budget, the most that the call could cost is set aside first."""
        is_limited = meter.cap is not None or self.ledger.daily_budget is not None
        most = most_it_could_cost(self.name, prompt.tokens, room) if is_limited else 0.0
        # A user's model keeps its own output limit, unless a limit on spending depends on ours.
        limit = room if self.given is None or most else None
        cap = meter.cap or CostCap(math.inf)
        with cap.setting_aside(most):
            reservation = self.ledger.reserve(most, self.name, meter) if most else None
            try:
                reply, usage = self._call_once(chat, prompt, room, limit, meter)
            except _MAY_BE_BILLED:
                cap.spend(most)
                raise
            except Exception:
                if reservation:
                    self.ledger.book(reservation, meter.scope, self.name, Usage())
                raise
            meter.usage += usage
            cap.spend(usage.cost)
            self.ledger.book(reservation, meter.scope, self.name, usage)
        return reply

    def _call_once(
        self, chat: "BaseChatModel", prompt: Prompt, room: int, limit: int | None, meter: Meter
    ) -> tuple["AIMessage", Usage]:
        call = functools.partial(providers.invoke, chat, prompt.messages, prompt.options, limit)
        expected = prompt.tokens * self._tokens_per_estimate
        ticket = self.pacer.admit(int(expected) + room, expected + self._typical_output, meter)
        responses: list[Any] = []
        headers: Mapping[str, str] = {}
        used = 0
        try:
            if expected + room > (self.pacer.token_limit or math.inf):
                raise failures.RequestTooLargeError(f"The request is over {self.name}'s per-minute limit.")
            reply = call_within(self.profile.deadline, call, responses)
            usage = self._usage(reply, prompt.tokens)
            used = usage.input_tokens + usage.output_tokens
        except Exception as error:  # noqa: BLE001 - every provider has its own error types
            headers = headers_of(error)
            failure = interpret(error, self.name, prompt.text)
            if isinstance(failure, SetupError) and not isinstance(failure, failures.TemperatureError):
                # The run needs a moment to stop, and the calls in line would all be refused meanwhile.
                self.pacer.begin_again(STOPPING_SECONDS)
            # The cause is not chained, or a traceback would print the provider's echo of the transcript.
            raise failure from None
        finally:
            self.pacer.settle(ticket, used, responses[-1].headers if responses else headers)
        return reply, usage

    def _usage(self, reply: "AIMessage", estimated: int) -> Usage:
        counts: Any = reply.usage_metadata or {}
        read = counts.get("input_tokens") or estimated
        written = counts.get("output_tokens") or estimate_tokens(reply.text + str(reply.tool_calls))
        cached = counts.get("input_token_details", {}).get("cache_read") or 0
        self._typical_output += (written - self._typical_output) / 4
        self._tokens_per_estimate += (min(max(read / estimated, 0.5), 2) - self._tokens_per_estimate) / 4
        cost = price(self.name, read, written, cached) or 0.0
        return Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)
