"""Hold on to a task through side remarks, and notice when the user really begins another."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from extractor.records import Message, StoredEpisode
from extractor.text.words import keywords

SAME_TASK = 0.27
"""The share of words above which two episodes are nearly always about one kind of task."""

_CLAUSE = re.compile(r"[^.,;!?\n]+?(?=\s+(?:but|and|just|so)\b|[.,;!?\n]|$)", re.I)
_DECLINES = re.compile(
    r"\b(?:do|does|wo|will|would)\s?n[o'’]?t(?: \w+)? (?:need|want|require|care|bother|add)\b"
    r"|(?:\bnot|n['’]t) (?:needed|necessary|required|interested)\b"
    r"|\b(?:no need|never mind|forget about|skip the)\b|^\s*(?:no|without) \w",
    re.I,
)
_TURNS_AWAY = re.compile(
    r"^\W*(?:and )?(?:also|next|separately)\b|\bby the way\b|\bwhile \S+ (?:are |am )?at it\b"
    r"|\b(?:another|one more|different|separate|unrelated) (?:thing|question|issue|problem|matter|task)\b",
    re.I,
)
_ASKS = re.compile(
    r"[?？؟]|\b(?:can|could) you\b|\bhelp me\b"
    r"|\b(?:i|we)(?: also| now| still)?(?: need| want| would| have to|['’]d)\b",
    re.I,
)
_INVITES = re.compile(r"\b(?:anything|something|what) else\b|\bhow (?:can|may) i (?:help|assist)\b", re.I)


@dataclass(frozen=True)
class Task:
    """What the conversation is about, told by the episodes that were shown for it."""

    vocabularies: tuple[frozenset[str], ...] = ()
    is_in_doubt: bool = False
    """At the user's last turn, recall found something else."""

    @classmethod
    def of(cls, episodes: Sequence[StoredEpisode]) -> "Task":
        return cls(tuple(map(_vocabulary, episodes)))

    def covers(self, episodes: Sequence[StoredEpisode]) -> bool:
        """Whether the best of the episodes is a case of this task. With no episodes, the task still holds."""
        if not episodes:
            return True
        words = _vocabulary(episodes[0])
        return any(
            len(words & held) >= SAME_TASK * math.sqrt(len(words) * len(held)) for held in self.vocabularies
        )

    def gives_way_to(self, episode: StoredEpisode, messages: Sequence[Message]) -> bool:
        """Whether the user has moved on to the task of `episode`.

        A request can do that at once. An answer to the agent's question can only if the turn before it
        strayed too.
        """
        said, prompt = _last_exchange(messages)
        is_answer = prompt.rstrip().endswith(("?", "？", "؟")) and not _INVITES.search(prompt)
        if not is_answer or _ASKS.search(said) or _TURNS_AWAY.search(said):
            words = keywords(said)
        elif self.is_in_doubt:
            words = keywords(f"{prompt} {said}")
        else:
            return False
        return len(words & _vocabulary(episode)) > max(len(words & held) for held in self.vocabularies)


def announces_another_task(messages: Sequence[Message]) -> bool:
    """Whether the user says something like "one more thing", which parts even two very similar tasks."""
    said, _ = _last_exchange(messages)
    return bool(_TURNS_AWAY.search(said)) and not _DECLINES.search(said)


def without_refusals(messages: Sequence[Message]) -> list[Message]:
    """The messages without clauses such as "I don't need insurance", which name what the task is not."""

    def kept(clause: re.Match[str]) -> str:
        return "" if _DECLINES.search(clause[0]) else clause[0]

    turns = [at for at, message in enumerate(messages) if message.role == "user"]
    cleaned = list(messages)
    for at in turns[1:][-3:]:
        text = messages[at].content
        if len(text) < 2000:  # A longer turn was pasted, not typed.
            cleaned[at] = messages[at].model_copy(update={"content": _CLAUSE.sub(kept, text)})
    return cleaned


def _last_exchange(messages: Sequence[Message]) -> tuple[str, str]:
    """The user's last turn, and the agent's reply before it."""
    latest = {message.role: message.content for message in messages}
    return latest.get("user", ""), latest.get("assistant", "")


def _vocabulary(episode: StoredEpisode) -> frozenset[str]:
    steps = (step.tool or step.text for step in episode.steps)
    return frozenset(keywords(" ".join([episode.situation, *episode.user_turns, *steps])))
