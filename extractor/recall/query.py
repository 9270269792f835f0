"""A conversation as one weighted query: which turns and words are about its current topic."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from extractor.recall.words import Term, excerpt, terms
from extractor.records import Message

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


@dataclass(frozen=True)
class Turn:
    """Something the user said, and how much of the current topic it is."""

    number: int
    """Its place among the messages, from 1."""
    text: str
    weight: float


@dataclass(frozen=True)
class Query:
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


def read(
    messages: Sequence[Message], numbers: Sequence[int] = (), redact: Callable[[str], str] = str
) -> Query:
    """`numbers` are the messages' places if some were left out. Only the turns that count are redacted."""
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
    for exchange in _newest_first(messages, numbers or range(1, len(messages) + 1)):
        length += bool(exchange.number)
        if weight < NEGLIGIBLE:
            continue
        redacted = redact(exchange.said)
        said = terms(redacted)
        count(said, weight, LATER_WORDS)
        prompted = {term.key: term for prompt in exchange.prompts for term in terms(prompt)}
        count(list(prompted.values()), weight * AGENT_WEIGHT, 0.0)
        if said:
            text = excerpt(redacted, MAX_EMBEDDED_WORDS)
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


def _newest_first(messages: Sequence[Message], numbers: Sequence[int]) -> Iterator[_Exchange]:
    numbered = [pair for pair in zip(numbers, messages, strict=True) if pair[1].role != "system"]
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
