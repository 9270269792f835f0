"""What an evaluation is asked to do."""

from typing import Literal

from pydantic import Field

from extractor.recall.result import MAX_STEPS
from extractor.records import Record
from extractor.sharing import Sharing

Mode = Literal["replay", "block"]
"""A model writes the next step, or code looks for it in the recalled block."""

Style = Literal["text", "xml", "messages", "note"]

Arm = Literal["none", "random", "recalled"]
"""What a turn is shown: nothing, what is recalled at an unrelated moment, or what is recalled for it."""

DEFAULT_TURNS: dict[Mode, int] = {"replay": 100, "block": 200}


class Settings(Record):
    """With the logs, these decide which turns are tested and what each is shown."""

    mode: Mode = "replay"
    turns: int = Field(default=DEFAULT_TURNS["replay"], ge=0)
    only_calls: bool = False
    test_share: float = Field(default=0.3, gt=0, lt=1)
    group_by: str | None = None
    seed: int = 0
    sharing: Sharing = "depersonalised"
    k: int = Field(default=2, ge=1)
    max_steps: int = Field(default=MAX_STEPS, ge=0)
    style: Style = "text"
    with_random: bool = True
    history_tokens: int | None = Field(default=None, ge=50)
    answer_tokens: int | None = Field(default=None, ge=8)

    @property
    def arms(self) -> list[Arm]:
        arms: list[Arm] = ["none"] if self.mode == "replay" else []
        if self.with_random:
            arms.append("random")
        return [*arms, "recalled"]
