"""What an evaluation finds."""

from typing import Literal

from pydantic import Field

from extractor.evaluation.settings import Arm, Settings
from extractor.records import Record, Usage

StepKind = Literal["reply", "call"]


class TurnResult(Record):
    """One tested turn."""

    conversation_id: str
    message: int
    group: str
    """Turns of one group are not independent of each other."""
    kind: StepKind
    asked: str
    actual: str
    answers: dict[Arm, str]
    """What the model wrote or, without a model, the first step that recall suggested."""
    scores: dict[Arm, float]
    tokens: dict[Arm, int]
    """What each arm's block added to the request."""
    suggestions_right: list[bool] = Field(default_factory=list)
    """For each of recall's next steps, whether it was the real one. Empty in a replay."""

    @property
    def gain(self) -> float:
        return self.scores["recalled"] - self.scores.get("none", 0.0)


class Interval(Record):
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float


class KindScores(Record):
    """The mean scores of the replies, or of the tool calls."""

    turns: int
    scores: dict[Arm, float]


class Suggestions(Record):
    """How recall's next steps did. Each figure is a share of all turns."""

    offered: float
    first_right: float
    any_right: float


class Judgements(Record):
    """Outcomes as extracted, against labels."""

    conversations: int
    successes_kept: float
    failures_caught: float
    failures_stored_as_successes: float
    balanced_accuracy: float


class Evaluation(Record):
    """The whole result. Without a model, an arm's score is the share of blocks that held the real step."""

    model: str
    memory_model: str
    settings: Settings
    remembered: int
    turns: int = 0
    turns_with_recall: int = 0
    turns_with_user: int = 0
    left_out: dict[str, int] = Field(default_factory=dict)
    """For each reason, the number of turns that the model did not answer. No arm counts them."""
    none: float | None = None
    random: float | None = None
    recalled: float | None = None
    intervals: dict[str, Interval] = Field(default_factory=dict)
    """For each arm, and for `recalled_minus_none` and `recalled_minus_random`, paired by turn."""
    scores: dict[Arm, list[float]] = Field(default_factory=dict)
    """Turn by turn, in an order that depends only on the logs and the seed, so that two runs pair up."""
    tokens_added: dict[Arm, float] = Field(default_factory=dict)
    by_kind: dict[StepKind, KindScores] = Field(default_factory=dict)
    suggestions: Suggestions | None = None
    verdict: str = ""
    helped: list[TurnResult] = Field(default_factory=list)
    hurt: list[TurnResult] = Field(default_factory=list)
    missed: list[TurnResult] = Field(default_factory=list)
    """A few turns whose block did not hold the real step. Empty in a replay."""
    outcomes: Judgements | None = None
    usage: Usage = Usage()
