"""An episode without a model: the conversation in its own words."""

from collections.abc import Sequence

from extractor.pipeline.extract.draft import Draft
from extractor.records import Message
from extractor.records.episode import joined_steps
from extractor.text import facts, phrases
from extractor.text.strings import shorten


def verbatim_draft(messages: Sequence[Message]) -> Draft:
    last = len(messages)
    said = [turn for turn in facts.user_turns(messages, 1, last) if not phrases.GREETING.fullmatch(turn)]
    opening: list[str] = []
    while said and len(" ".join(opening).split()) < 12:
        opening.append(said.pop(0))
    ending = [
        f"{m.role}: {shorten(m.content, 160)}"
        for m in messages[-6:]
        if m.role != "system" and m.content.strip()
    ]
    content = {
        "observation": shorten(" ".join(opening), 600) or "(no request was recorded)",
        "action": joined_steps(facts.steps(messages, 1, last)) or "(the agent did not answer)",
        "result": " / ".join(ending[-3:]),
    }
    return Draft(1, last, content)
