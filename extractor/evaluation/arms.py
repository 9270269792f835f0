"""What each arm is shown at a turn. All of it comes from `recall`, asked as the agent would ask it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from langchain_core.messages import BaseMessage

from extractor.evaluation.sampling import Turn, turns_in
from extractor.evaluation.settings import Arm, Settings
from extractor.llm.prices import estimate_tokens
from extractor.manager import EpisodeManager
from extractor.recall.result import Recall
from extractor.records import Transcript
from extractor.records.moments import NextStep

# A random draw serves this many turns in a row, so that its prompt prefix is cached.
TURNS_PER_DRAW = 5


@dataclass(frozen=True)
class Shown:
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

    def shown(self, turn: Turn, number: int) -> dict[Arm, Shown]:
        """What each arm adds to the request for `turn`, whose place in the sample is `number`."""
        moments = {"none": None, "random": self._random_moment(turn, number), "recalled": turn}
        return {arm: self._recalled_at(moments[arm], turn) for arm in self._settings.arms}

    def _random_moment(self, turn: Turn, number: int) -> Turn | None:
        generator = random.Random(f"{self._settings.seed} {number // TURNS_PER_DRAW}")
        pool = self._moments.get(turn.scope)
        return generator.choice(pool) if pool else None

    def _recalled_at(self, moment: Turn | None, turn: Turn) -> Shown:
        if moment is None:
            return Shown()
        found = self._memory.recall(
            moment.before,
            scope=turn.scope,
            user=turn.transcript.user,
            k=self._settings.k,
            conversation_id=moment.transcript.id,
            record=False,
        )
        return self._styled(found)

    def _styled(self, found: Recall) -> Shown:
        style = self._settings.style
        max_steps = self._settings.max_steps
        if style == "note":
            return Shown(after_history=found.as_note(), next_steps=found.next_steps)
        if style == "messages" and (messages := found.as_messages(max_steps=max_steps)):
            return Shown(messages[0].text, messages[1:], next_steps=found.next_steps)
        block = found.as_prompt(max_steps=max_steps, format="xml" if style == "xml" else "text")
        return Shown(block, next_steps=found.next_steps)
