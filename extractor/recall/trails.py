"""An episode's steps as a small array, so that hundreds of moments can be compared without reading any.

A move is one thing that the agent did, with a sketch of what it had just heard and of what it did.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from extractor.recall.embedder import unit
from extractor.recall.words import SKETCH_BITS, error_key, sketch
from extractor.records import Step, StoredEpisode
from extractor.text.shell import command_of, only_reads, program_of

# The kinds of move. An action is a step of a recorded task, and a look is a command that only reads.
REPLY, CALL, ACTION, COMMAND, LOOK = range(5)

# Stored as it is. After a change, a migration must mark the index as outdated.
MOVE = np.dtype(
    [
        ("heard", "<u8", SKETCH_BITS // 64),
        ("did", "<u8", SKETCH_BITS // 64),
        # The place among the episode's steps.
        ("step", "<u4"),
        # A hash of the tool's name, with the program for a command. It is 0 for replies and actions.
        ("tool", "<u4"),
        # The key of the error, or 0.
        ("error", "<i4"),
        ("kind", "<u2"),
        ("failed", "<u2"),
    ]
)

Trail = NDArray[np.void]

RARITY_PRIOR = 30
"""It keeps a word from counting for nothing just because the few sketches at hand all have it."""

_GAP = re.compile(r"\d+ more steps, \d+ of them failed")


def standing_steps(episode: StoredEpisode) -> list[Step]:
    """None of them once a person has rewritten the action and left the steps that it corrects."""
    edited = episode.edited_fields
    return [] if "action" in edited and "steps" not in edited else episode.steps


def trail_of(episode: StoredEpisode) -> Trail:
    return moves(standing_steps(episode), _turns_before_steps(episode))


def moves(steps: Sequence[Step], said_before: Mapping[int, str]) -> Trail:
    """`said_before` has what the user said just before the message with each number."""
    with_calls = {step.message for step in steps if step.kind == "tool"}
    said_before = dict(said_before)
    rows = []
    error = ""
    for place, step in enumerate(steps):
        is_narration = step.kind == "reply" and step.message in with_calls
        if is_narration or (step.kind == "action" and _GAP.fullmatch(step.text)):
            continue
        kind, tool, deed = _described(step)
        heard = said_before.pop(step.message, error)
        error = step.error or ""
        rows.append(
            (_bits(heard), _bits(deed), place, tool, error_key(error) if error else 0, kind, bool(error))
        )
    return np.array(rows, _PACKED_MOVE).view(MOVE)


def likeness(sketches: NDArray[np.uint64], other: NDArray[np.uint64]) -> NDArray[np.float32]:
    """The cosine of sets of words, from 0 to 1. The last axis holds a sketch, and the others broadcast."""
    scale = np.sqrt(word_count(sketches) * word_count(other)).clip(1)
    return np.asarray(word_count(sketches & other) / scale, np.float32)


def likeness_among(sketches: NDArray[np.uint64]) -> NDArray[np.float32]:
    """Of each with each. A word counts for less the more of them have it."""
    words = np.unpackbits(np.ascontiguousarray(sketches).view(np.uint8), axis=1).astype(np.float32)
    words = unit(words * np.log((len(words) + RARITY_PRIOR) / (words.sum(axis=0) + 0.5)))
    return words @ words.T


_PACKED_MOVE = np.dtype(
    [(name, f"S{SKETCH_BITS // 8}" if MOVE[name].shape else MOVE[name]) for name in MOVE.names or ()]
)
_ONES = np.ones(SKETCH_BITS // 64, np.float32)


def word_count(sketches: NDArray[np.uint64]) -> NDArray[np.float32]:
    return np.asarray(np.bitwise_count(sketches).astype(np.float32) @ _ONES)


def _bits(text: str) -> bytes:
    return sketch(text).to_bytes(SKETCH_BITS // 8, "little")


def _described(step: Step) -> tuple[int, int, str]:
    """The kind of move, the hash of its tool, and the words of what it did."""
    if step.kind != "tool":
        return REPLY if step.kind == "reply" else ACTION, 0, step.text
    tool = step.tool or ""
    if command := command_of(tool, step.arguments):
        kind = LOOK if only_reads(tool, step.arguments) else COMMAND
        return kind, zlib.crc32(f"{tool} {program_of(command)}".encode()), command
    return CALL, zlib.crc32(tool.encode()), tool


def _turns_before_steps(episode: StoredEpisode) -> dict[int, str]:
    """The user's turns have no numbers, so they are dealt into the gaps between the steps' messages."""
    gaps: dict[int, int] = {}
    free_from = episode.first_message
    for number, group in groupby(episode.steps, key=lambda step: step.message):
        steps = list(group)
        gaps[number] = max(number - free_from, 0)
        results = sum(step.repeats for step in steps if step.kind == "tool")
        free_from = number + max(step.repeats for step in steps) + results
    # Any surplus of gaps is most likely the system messages at the start.
    surplus = sum(gaps.values()) + max(episode.last_message + 1 - free_from, 0) - len(episode.user_turns)
    said: dict[int, str] = {}
    taken = 0
    for number, gap in gaps.items():
        if gap > 1 and not taken:
            gap = max(gap - max(surplus, 0), 1)
        if turns := episode.user_turns[taken : taken + gap]:
            said[number] = " ".join(turns)
        taken += gap
    return said
