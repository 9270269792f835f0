"""The recaller's present way in, until it calls `Precedents` itself."""

from typing import Any

from extractor.recall.next_steps import Precedents
from extractor.recall.trails import Present as Present


class Alignment(list[Any]):
    def __init__(self, present: Present, trails: Any, scores: Any, with_error: Any = ()) -> None:
        stored = {name: trail.tobytes() for name, trail in trails.items()}
        self.precedents = Precedents(present, stored, scores, with_error)

    def reached(self, hit: Any) -> int:
        return self.precedents.reached(hit.id)
