"""Split logs into a memory and a test part, and choose the turns to replay."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from extractor.errors import InputError
from extractor.records import Message, Transcript
from extractor.transcripts.signals import read_signals


@dataclass(frozen=True)
class Turn:
    """The agent's message at `position`, to be predicted from those before it."""

    transcript: Transcript
    position: int

    @property
    def before(self) -> list[Message]:
        return self.transcript.messages[: self.position]

    @property
    def actual(self) -> Message:
        return self.transcript.messages[self.position]


def split(
    logs: Sequence[Transcript], test_share: float, group_by: str | None, seed: int
) -> tuple[list[Transcript], list[Transcript]]:
    """By time (by order in the file, unless all are dated), or at random by whole groups."""
    if group_by:
        groups: dict[str, list[Transcript]] = {}
        for transcript in logs:
            groups.setdefault(_group(transcript, group_by), []).append(transcript)
        units = [groups[name] for name in sorted(groups)]
        random.Random(seed).shuffle(units)
    else:
        is_dated = all(transcript.ended_at for transcript in logs)
        units = [[t] for t in (sorted(logs, key=lambda t: t.ended_at or 0) if is_dated else logs)]
    if len(units) < 2:
        raise InputError(f"An evaluation needs at least two {'groups' if group_by else 'conversations'}.")
    cut = min(max(round(len(units) * (1 - test_share)), 1), len(units) - 1)
    return [t for unit in units[:cut] for t in unit], [t for unit in units[cut:] for t in unit]


def sample_turns(tested: Sequence[Transcript], count: int, seed: int) -> list[Turn]:
    """One from each successful conversation before a second from any. A larger count extends a smaller."""
    generator, pools = random.Random(seed), []
    for transcript in filter(_succeeded, tested):
        messages = transcript.messages
        turns = [
            Turn(transcript, at)
            for at in range(1, len(messages))
            if messages[at].role == "assistant"
            and (messages[at].content.strip() or messages[at].tool_calls)
            and messages[at - 1].role in ("user", "tool")
        ]
        generator.shuffle(turns)
        pools.append(turns)
    generator.shuffle(pools)
    rounds = range(max(map(len, pools), default=0))
    return [pool[number] for number in rounds for pool in pools if number < len(pool)][:count]


def _succeeded(transcript: Transcript) -> bool:
    if transcript.outcome:
        return transcript.outcome == "success"
    signal = read_signals(transcript.messages, 1, len(transcript.messages))
    return signal is not None and signal.outcome == "success"


def _group(transcript: Transcript, key: str) -> str:
    value = transcript.metadata.get(key, getattr(transcript, key) if key in ("user", "scope") else None)
    if value is None:
        raise InputError(
            f"Conversation {transcript.identity} has no {key!r} to group by, in its metadata or as user."
        )
    return str(value)
