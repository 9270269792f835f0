"""A live conversation as one weighted query: which turns and words are about its current topic."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from extractor.readers.messages import MessageDecoder
from extractor.readers.times import Dates
from extractor.recall.words import Term, excerpt, terms
from extractor.records import Message
from extractor.text.injected import without_injected

LAST_MESSAGES = 60
USER_TURNS = 6
"""An agent may take hundreds of steps for one request, so this many user turns are read wherever they are."""

MAX_EMBEDDED_TURNS = 4
MIN_EMBEDDED_SHARE = 0.15
MAX_EMBEDDED_WORDS = 40
MAX_TERMS = 48
ERROR_CHARACTERS = 400

FADE = 0.22
"""What is left of the earlier turns' weight after a turn that says a lot."""
ANSWER = 0.65
"""An answer to the agent's question fades them less: it rarely starts a new topic."""
AGENT_WEIGHT = 0.7
LATER_WORDS = 0.3
"""In "thanks for the refund, now about my login", the request comes last."""
FULL_WEIGHT_TERMS = 16
NEGLIGIBLE = 0.03


class Turn(NamedTuple):
    """Something the user said, and how much of the current topic it is."""

    number: int
    """Its place among the messages, from 1."""
    text: str
    weight: float


class Query(NamedTuple):
    """What a conversation is about now."""

    turns: tuple[Turn, ...]
    """The few user turns worth embedding."""
    terms: tuple[tuple[Term, float], ...]
    length: int
    """How many user turns were read."""


@dataclass
class _Exchange:
    """A user's turn, and what the agent said and did just before it."""

    number: int = 0
    said: str = ""
    prompts: list[str] = field(default_factory=list)
    is_answer: bool = False


def recent_messages(given: str | Iterable[Any]) -> dict[int, Message]:
    """The part of a conversation that recall reads, so that a long one costs no more than a short one.

    It takes a text, or messages in any shape that the readers know. It gives them by their numbers, from 1,
    and without what memory put into them.
    """
    if isinstance(given, str):
        numbered = [(1, Message(role="user", content=given))]
    elif isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        numbered = _decoded(given, 0)  # It raises the readers' own error.
    else:
        items = given if isinstance(given, list | tuple) else list(given)
        skipped = max(len(items) - LAST_MESSAGES, 0)
        numbered = _decoded(items[skipped:], skipped)
        missing = max(USER_TURNS - sum(message.role == "user" for _, message in numbered), 0)
        earlier = (at for at in reversed(range(skipped)) if _may_be_the_users(items[at]))
        turns = (pair for at in earlier for pair in _decoded([items[at]], at) if pair[1].role == "user")
        numbered[:0] = reversed(list(islice(turns, missing)))
    return {number: message for number, raw in numbered if (message := without_injected(raw))}


def _decoded(items: object, skipped: int) -> list[tuple[int, Message]]:
    decoder = MessageDecoder(Dates())
    decoder.number = skipped
    return list(enumerate(decoder.decode(items), skipped + 1))


def _may_be_the_users(item: Any) -> bool:
    """A glance that spares decoding what is plainly the agent's or a tool's."""
    if isinstance(item, dict):
        role = item.get("role") or item.get("type")
        content = item.get("content")
        if isinstance(content, list) and content and isinstance(content[-1], dict):
            role = "tool" if content[-1].get("type") == "tool_result" else role
    elif isinstance(item, tuple) and item:
        role = item[0]
    else:
        # In this order, because a missing attribute is slow on a LangChain message.
        role = item.role if isinstance(item, Message) else getattr(item, "type", None)
    return role not in ("assistant", "ai", "model", "tool", "system", "function_call", "function_call_output")


def read_query(messages: Mapping[int, Message], clean: Callable[[str], str]) -> Query:
    """Each user turn fades those before it. `clean` is applied only to the turns that still count."""
    turns: list[Turn] = []
    weights: dict[int, float] = {}
    spellings: dict[int, Term] = {}

    def count(found: list[Term], weight: float, slope: float) -> None:
        # A wall of text must not outvote the meaning.
        weight *= min(1.0, FULL_WEIGHT_TERMS / max(len(found), 1)) ** 0.5
        for at, term in enumerate(found):
            lateness = (2 * at + 1 - len(found)) / max(len(found), 8)
            weights[term.key] = weights.get(term.key, 0.0) + weight * (1 + slope * lateness)
            if term.is_code or term.key not in spellings:
                spellings[term.key] = term

    weight = 1.0
    length = 0
    for exchange in _newest_first(messages):
        length += bool(exchange.number)
        if weight < NEGLIGIBLE:
            continue
        cleaned = clean(exchange.said)
        said = terms(cleaned)
        count(said, weight, LATER_WORDS)
        prompted = {term.key: term for prompt in exchange.prompts for term in terms(prompt)}
        count(list(prompted.values()), weight * AGENT_WEIGHT, 0.0)
        if said:
            text = excerpt(cleaned, MAX_EMBEDDED_WORDS)
            turns.append(Turn(exchange.number, text, weight * len(said) / (len(said) + 1)))
        # "Yes please" has no terms, so it leaves the topic as it was.
        weight *= FADE ** (len(said) / (len(said) + 2) * (ANSWER if exchange.is_answer else 1.0))

    heaviest = sorted(weights, key=lambda key: -weights[key] * (1 + spellings[key].is_code))[:MAX_TERMS]
    turns = sorted(turns, key=lambda turn: -turn.weight)[:MAX_EMBEDDED_TURNS]
    return Query(
        turns=tuple(turn for turn in turns if turn.weight >= MIN_EMBEDDED_SHARE * turns[0].weight),
        terms=tuple((spellings[key], weights[key]) for key in heaviest),
        length=length,
    )


def _newest_first(messages: Mapping[int, Message]) -> Iterator[_Exchange]:
    numbered = [pair for pair in messages.items() if pair[1].role != "system"]
    # An agent that works alone states its own task.
    speaker = "user" if any(message.role == "user" for _, message in numbered) else "assistant"
    exchange = _Exchange()
    for number, message in reversed(numbered):
        if message.role == speaker:
            if exchange.number or exchange.prompts:
                yield exchange
            exchange = _Exchange(number, message.content)
        else:
            if message.role == "assistant" and not exchange.prompts:
                exchange.is_answer = message.content[-20:].rstrip().endswith(("?", "？", "؟"))
            exchange.prompts += _telling_parts(message)
    if exchange.number:
        # What the agent says before anyone has asked is a greeting.
        yield _Exchange(exchange.number, exchange.said)


def _telling_parts(message: Message) -> list[str]:
    if message.role == "assistant":
        return [message.content, *(call.name for call in message.tool_calls)]
    # A tool's data is noise, but its errors are often the best clue there is.
    if message.is_error or "error" in message.content[:40].lower():
        return [message.content[:ERROR_CHARACTERS], message.content[-ERROR_CHARACTERS:]]
    return []
