"""What an evaluation is asked, and what it finds."""

import json
from typing import Literal

from pydantic import Field

from extractor.recall.result import MAX_STEPS
from extractor.records import Record, Usage
from extractor.records.base import JsonObject, Text

Arm = Literal["none", "random", "recalled"]
ARMS: tuple[Arm, ...] = ("none", "random", "recalled")


class Settings(Record):
    turns: int = Field(default=100, ge=0)
    test_share: float = Field(default=0.3, gt=0, lt=1)
    group_by: str | None = None
    k: int = Field(default=2, ge=1)
    max_steps: int = Field(default=MAX_STEPS, ge=0)
    style: Literal["text", "xml", "messages"] = "text"
    seed: int = 0


class Move(Record):
    """A reply or a tool call."""

    reply: Text = ""
    tool: Text | None = None
    arguments: JsonObject = Field(default_factory=dict)

    @property
    def text(self) -> str:
        return json.dumps({"tool": self.tool, "arguments": self.arguments}) if self.tool else self.reply


class TurnResult(Record):
    conversation_id: str
    message: int
    asked: str
    actual: str
    answers: dict[Arm, str]
    scores: dict[Arm, float]
    tokens: dict[Arm, int]

    @property
    def gain(self) -> float:
        return self.scores["recalled"] - self.scores["none"]


class Interval(Record):
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float


class Judgements(Record):
    """Outcomes as extracted, against labels."""

    conversations: int
    successes_kept: float
    failures_caught: float
    failures_stored_as_successes: float
    balanced_accuracy: float


class Evaluation(Record):
    model: str
    memory_model: str
    settings: Settings
    remembered: int
    turns: int = 0
    turns_with_recall: int = 0
    none: float | None = None
    random: float | None = None
    recalled: float | None = None
    intervals: dict[str, Interval] = Field(default_factory=dict)
    """For each arm, and for `recalled_minus_none` and `recalled_minus_random`, paired by turn."""
    scores: dict[Arm, list[float]] = Field(default_factory=dict)
    """Turn by turn, in an order that depends only on the logs and the seed, so that two runs pair up."""
    tokens_added: dict[Arm, float] = Field(default_factory=dict)
    verdict: str = ""
    helped: list[TurnResult] = Field(default_factory=list)
    hurt: list[TurnResult] = Field(default_factory=list)
    outcomes: Judgements | None = None
    usage: Usage = Usage()
