"""Split logs into a memory and a test part, and choose the turns to test."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from extractor.errors import InputError
from extractor.evaluation.moves import Move, moves_in
from extractor.records import DEFAULT_SCOPE, Message, Transcript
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
