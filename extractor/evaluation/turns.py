"""Which turns are tested, and what each arm is shown at them. All of that comes from `recall`."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from langchain_core.messages import BaseMessage

from extractor.errors import InputError
from extractor.evaluation.moves import Move, moves_in
from extractor.evaluation.results import Arm, Settings
from extractor.llm.meter import estimate_tokens
from extractor.manager import EpisodeManager
from extractor.recall.result import Recall
from extractor.records import DEFAULT_SCOPE, Message, Transcript
from extractor.records.moments import NextStep
from extractor.text.signals import read_signals


@dataclass(frozen=True)
class Turn:
    """The agent's message at `position`, to be predicted from those before it."""

    transcript: Transcript
    position: int

    @property
    def scope(self) -> str:
        return self.transcript.scope or DEFAULT_SCOPE

    @property
    def before(self) -> list[Message]:
        return self.transcript.messages[: self.position]

    @property
    def actual(self) -> list[Move]:
        return moves_in(self.transcript.messages[self.position])


def split(
    logs: Sequence[Transcript], test_share: float, group_by: str | None, seed: int
) -> tuple[list[Transcript], list[Transcript]]:
    """Return the conversations to remember and those to test.

    The split goes by time (by order in the file, unless all are dated), or at random by whole groups.
    """
    if group_by:
        groups: dict[str, list[Transcript]] = {}
        for transcript in logs:
            groups.setdefault(group_of(transcript, group_by), []).append(transcript)
        units = [groups[name] for name in sorted(groups)]
        random.Random(seed).shuffle(units)
    else:
        is_dated = all(transcript.ended_at for transcript in logs)
        units = [[t] for t in (sorted(logs, key=lambda t: t.ended_at or 0) if is_dated else logs)]
    if len(units) < 2:
        raise InputError(f"An evaluation needs at least two {'groups' if group_by else 'conversations'}.")
    cut = min(max(round(len(units) * (1 - test_share)), 1), len(units) - 1)
    return [t for unit in units[:cut] for t in unit], [t for unit in units[cut:] for t in unit]


def group_of(transcript: Transcript, key: str | None) -> str:
    """The conversation's value for `key`. Without a key, each conversation is a group of its own."""
    if not key:
        return f"{transcript.scope}/{transcript.identity}"
    value = transcript.metadata.get(key, getattr(transcript, key) if key in ("user", "scope") else None)
    if value is None:
        raise InputError(
            f"Conversation {transcript.identity} has no {key!r} to group by, in its metadata or as user."
        )
    return str(value)


def turns_in(transcript: Transcript, only_calls: bool) -> list[Turn]:
    """The agent's answers to a user or to a tool."""
    turns = []
    awaits_answer = False
    for position, message in enumerate(transcript.messages):
        if message.role in ("user", "tool"):
            awaits_answer = True
        elif message.role == "assistant" and (message.tool_calls or message.content.strip()):
            if awaits_answer and (message.tool_calls or not only_calls):
                turns.append(Turn(transcript, position))
            # An agent may announce a call in one message and make it in the next.
            awaits_answer = awaits_answer and only_calls and not message.tool_calls
    return turns


def sample_turns(tested: Iterable[Transcript], count: int, seed: int, only_calls: bool) -> list[Turn]:
    """Take one turn from each successful conversation before a second from any.

    With the same seed, a larger sample begins with the smaller one.
    """
    generator = random.Random(seed)
    pools = [turns_in(transcript, only_calls) for transcript in tested if _succeeded(transcript)]
    for pool in pools:
        generator.shuffle(pool)
    generator.shuffle(pools)
    rounds = range(max(map(len, pools), default=0))
    return [pool[number] for number in rounds for pool in pools if number < len(pool)][:count]


def _succeeded(transcript: Transcript) -> bool:
    if transcript.outcome:
        return transcript.outcome == "success"
    signal = read_signals(transcript.messages, 1, len(transcript.messages))
    return signal is not None and signal.outcome == "success"


# A random draw serves this many turns in a row, so that its prompt prefix is cached.
TURNS_PER_DRAW = 5


@dataclass(frozen=True)
class Addition:
    """What memory adds to a request, by the place where it goes."""

    in_system_prompt: str = ""
    before_history: Sequence[BaseMessage] = ()
    after_history: str = ""
    next_steps: list[NextStep] = field(default_factory=list)

    @property
    def text(self) -> str:
        parts = [self.in_system_prompt, *(m.text for m in self.before_history), self.after_history]
        return "\n".join(filter(None, parts))

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.text)


class Arms:
    """Recalls for the tested conversation's user and scope, so that the db's sharing holds in every arm."""

    def __init__(self, memory: EpisodeManager, remembered: Sequence[Transcript], settings: Settings) -> None:
        self._memory = memory
        self._settings = settings
        self._moments: dict[str, list[Turn]] = {}
        for transcript in remembered:
            for moment in turns_in(transcript, settings.only_calls):
                self._moments.setdefault(moment.scope, []).append(moment)

    def shown(self, turn: Turn, number: int) -> dict[Arm, Addition]:
        """What each arm adds to the request for `turn`, whose place in the sample is `number`."""
        moments = {"none": None, "random": self._random_moment(turn, number), "recalled": turn}
        return {arm: self._recalled_at(moments[arm], turn) for arm in self._settings.arms}

    def _random_moment(self, turn: Turn, number: int) -> Turn | None:
        generator = random.Random(f"{self._settings.seed} {number // TURNS_PER_DRAW}")
        pool = self._moments.get(turn.scope)
        return generator.choice(pool) if pool else None

    def _recalled_at(self, moment: Turn | None, turn: Turn) -> Addition:
        if moment is None:
            return Addition()
        found = self._memory.recall(
            moment.before,
            scope=turn.scope,
            user=turn.transcript.user,
            k=self._settings.k,
            conversation_id=moment.transcript.id,
            record=False,
        )
        return self._styled(found)

    def _styled(self, found: Recall) -> Addition:
        style = self._settings.style
        max_steps = self._settings.max_steps
        if style == "note":
            return Addition(after_history=found.as_note(), next_steps=found.next_steps)
        if style == "messages" and (messages := found.as_messages(max_steps=max_steps)):
            return Addition(messages[0].text, messages[1:], next_steps=found.next_steps)
        block = found.as_prompt(max_steps=max_steps, format="xml" if style == "xml" else "text")
        return Addition(block, next_steps=found.next_steps)
