"""Have LangMem write the text of a lesson from a few of a group's cases."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field

from extractor.errors import ModelError
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.prompt_files import prompt
from extractor.records import Message, StoredEpisode
from extractor.sharing import Sharer
from extractor.text.compact import one_line
from extractor.text.grounding import Facts
from extractor.text.strings import shorten

if TYPE_CHECKING:
    from langchain_core.runnables import Runnable

SHOWN_PER_SIDE = 3
TRIES = 2

_TALLY = re.compile(r"\b\d+ (?:out )?of \d+\b")
_LABELS = {"example": "Success", "limit": "Rightly refused", "warning": "Failure"}


class WrittenLesson(BaseModel):
    """What the cases teach."""

    # Asked for as required but read leniently: LangMem would log an invalid answer whole.
    model_config = ConfigDict(json_schema_extra={"required": ["applies_when", "do", "avoid"]})

    applies_when: str = Field("", description="The kind of situation")
    do: str = Field("", description="What worked")
    avoid: str = Field("", description="What did not")


class LessonWriter:
    """Writes a lesson's text. It is for every user of the scope, so the model sees no user's details."""

    def __init__(self, model: Model, sharer: Sharer) -> None:
        self._model = model
        self._sharer = sharer

    def write(self, cases: Sequence[StoredEpisode], meter: Meter) -> dict[str, str]:
        newest = self._depersonalised(sorted(cases, key=lambda case: case.occurred_at, reverse=True))
        if not newest:
            raise ModelError(
                "Its episodes say too little without their owners' details to draw a lesson from."
            )
        sides = {
            "do": [case for case in newest if case.purpose != "warning"][:SHOWN_PER_SIDE],
            "avoid": [case for case in newest if case.purpose == "warning"][:SHOWN_PER_SIDE],
        }
        shown = "\n".join(_describe(case) for side in sides.values() for case in side)
        facts = Facts([Message(role="user", content=shown)], "")
        problem = None
        for _ in range(TRIES):
            try:
                fields = self._ask(shown, problem, meter)
            except UnusableReplyError as error:
                problem = str(error)
                continue
            # With no case on one side, whatever the model says of that side is invented.
            fields |= {name: "" for name, side in sides.items() if not side}
            problem = _flaw(fields, facts)
            if problem is None:
                return fields
        raise ModelError(f"{self._model.name} wrote no usable lesson: {problem}.")

    def _depersonalised(self, cases: Sequence[StoredEpisode]) -> list[StoredEpisode]:
        # A case without a user is given an owner, so that its ids and amounts are masked too.
        owned = [case.model_copy(update={"user": case.user or case.conversation_id}) for case in cases]
        return list(filter(None, self._sharer.show(None, owned, sharing="depersonalised").episodes))

    def _ask(self, shown: str, problem: str | None, meter: Meter) -> dict[str, str]:
        from langchain_core.messages import HumanMessage

        from extractor.llm.langmem_adapter import run_langmem

        note = prompt("lesson_request")
        if problem:
            note += "\n" + prompt("correction", problem=problem)
        answers = run_langmem(self._manager, {"messages": [HumanMessage(shown)]}, meter, note=note)
        return {name: shorten(text, 400) for name, text in answers[0].content} if answers else {}

    @functools.cached_property
    def _manager(self) -> "Runnable[Any, Any]":
        import langmem

        from extractor.llm.langmem_adapter import StructuredModel

        manager: Runnable[Any, Any] = langmem.create_memory_manager(
            StructuredModel(model=self._model), schemas=[WrittenLesson], instructions=prompt("lesson")
        )
        return manager


def _flaw(fields: dict[str, str], facts: Facts) -> str | None:
    if not (fields.get("applies_when") and (fields["do"] or fields["avoid"])):
        return "a field was empty"
    if tally := _TALLY.search(" ".join(fields.values())):
        return f"'{tally[0]}' counts the cases, which code does"
    return facts.flaw(fields, had_example=False)


def _describe(case: StoredEpisode) -> str:
    account = [
        text
        for name, text in case.content.items()
        if isinstance(text, str) and name not in ("thoughts", "takeaway", "avoid") and text != case.situation
    ]
    parts = [case.situation, *account[:4], case.avoid, case.takeaway and f"Takeaway: {case.takeaway}"]
    return f"{_LABELS[case.purpose]}: {one_line(' '.join(shorten(part, 260) for part in parts if part))}"
