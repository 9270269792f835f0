"""Which conversations of the logs become the memory, and which turns of the others are tested."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from extractor.errors import InputError
from extractor.evaluation.moves import Move, moves_in
from extractor.evaluation.results import Settings
from extractor.records import DEFAULT_SCOPE, Message, Transcript
from extractor.text.signals import read_signals


class Turn(NamedTuple):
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


def split(logs: Sequence[Transcript], settings: Settings) -> tuple[list[Transcript], list[Transcript]]:
    """The conversations to remember and those to test.

    The split goes by time (by order in the file, unless all are dated), or at random by whole groups.
    """
    if settings.group_by:
        groups = defaultdict(list)
        for log in logs:
            groups[group_of(log, settings.group_by)].append(log)
        units = [groups[name] for name in sorted(groups)]
        random.Random(settings.seed).shuffle(units)
    else:
        is_dated = all(log.ended_at for log in logs)
        units = [[log] for log in (sorted(logs, key=lambda log: log.ended_at or 0) if is_dated else logs)]
    if len(units) < 2:
        raise InputError(f"eval needs at least two {'groups' if settings.group_by else 'conversations'}.")
    cut = min(max(round(len(units) * (1 - settings.test_share)), 1), len(units) - 1)
    return [log for unit in units[:cut] for log in unit], [log for unit in units[cut:] for log in unit]


def group_of(log: Transcript, key: str | None) -> str:
    """The conversation's value for `key`. Without a key, each conversation is a group of its own."""
    if not key:
        return f"{log.scope}/{log.identity}"
    value = log.metadata.get(key, getattr(log, key) if key in ("user", "scope") else None)
    if value is None:
        raise InputError(f"Conversation {log.identity} has no {key!r} to group by. Put it in its metadata.")
    return str(value)


def turns_in(log: Transcript, only_calls: bool) -> list[Turn]:
    """The agent's answers to a user or to a tool."""
    turns = []
    awaits_answer = False
    for position, message in enumerate(log.messages):
        if message.role in ("user", "tool"):
            awaits_answer = True
        elif message.role == "assistant" and (message.tool_calls or message.content.strip()):
            if awaits_answer and (message.tool_calls or not only_calls):
                turns.append(Turn(log, position))
            # An agent may announce a call in one message and make it in the next.
            awaits_answer = awaits_answer and only_calls and not message.tool_calls
    return turns


def sample_turns(tested: Iterable[Transcript], settings: Settings) -> list[Turn]:
    """Take one turn from each successful conversation before a second from any.

    With the same seed, a larger sample begins with the smaller one.
    """
    pools = [turns_in(log, settings.only_calls) for log in tested if _succeeded(log)]
    if not any(pools):
        lacking = "successful conversation" + " with a tool call" * settings.only_calls
        raise InputError(f"No turn to test: the test part has no {lacking}. Supply outcomes or more logs.")
    generator = random.Random(settings.seed)
    for pool in pools:
        generator.shuffle(pool)
    generator.shuffle(pools)
    rounds = range(max(map(len, pools)))
    return [pool[number] for number in rounds for pool in pools if number < len(pool)][: settings.turns]


def _succeeded(log: Transcript) -> bool:
    if log.outcome:
        return log.outcome == "success"
    signal = read_signals(log.messages, 1, len(log.messages))
    return signal is not None and signal.outcome == "success"
