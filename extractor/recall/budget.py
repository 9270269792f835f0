"""Fit records into a number of tokens. Steps give way first, then prose, and a takeaway last of all."""

from collections.abc import Callable, Sequence
from typing import get_args

from extractor.llm.prices import estimate_tokens
from extractor.recall.blocks import FULL_LENGTH, Block, Form, Kind

FEW_STEPS = 3
SHORTER_LENGTHS = (240, 140, 100, 0)

Shaper = Callable[[Form], Block | None]
"""Gives one record in a form, or None if it cannot be shown so."""
Formatter = Callable[[Sequence[Block]], str]


def fitted(
    shapers: Sequence[Shaper], formatter: Formatter, max_tokens: int, max_steps: int
) -> dict[int, Block]:
    """`shapers` come by importance. Gives the places and blocks of those that fit, in a prompt's order."""

    def fits(blocks: dict[int, Block]) -> bool:
        return estimate_tokens(formatter(list(_in_order(blocks).values()))) <= max_tokens

    whole = {at: block for at, shape in enumerate(shapers) if (block := shape(Form(max_steps, FULL_LENGTH)))}
    if fits(whole):
        return _in_order(whole)
    blocks: dict[int, Block] = {}

    def take_first_that_fits(at: int, forms: Sequence[Form]) -> None:
        for form in forms:
            if (block := shapers[at](form)) and fits(blocks | {at: block}):
                blocks[at] = block
                return

    few = min(FEW_STEPS, max_steps)
    lean = [Form(few, FULL_LENGTH), Form(min(few, 1), FULL_LENGTH), Form(0, FULL_LENGTH)]
    for at in whole:
        take_first_that_fits(at, [*lean, *(Form(0, length) for length in SHORTER_LENGTHS)])
    # Only when every record has had its turn does the room that is left go to more steps.
    counts = sorted({max_steps, max_steps * 2 // 3, max_steps // 2}, reverse=True)
    for at in [at for at in blocks if blocks[at] != whole[at]]:
        take_first_that_fits(at, [Form(count, FULL_LENGTH) for count in counts if count > few])
    return _in_order(blocks)


def _in_order(blocks: dict[int, Block]) -> dict[int, Block]:
    kinds = get_args(Kind)
    return dict(sorted(blocks.items(), key=lambda pair: (kinds.index(pair[1].kind), pair[0])))
