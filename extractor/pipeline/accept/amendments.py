"""Follow a running agent's history where it departs from the stored transcript."""

from collections.abc import Callable, Sequence

from extractor.pipeline.accept.alignment import Alignment, IsSame
from extractor.records import Message

Redact = Callable[[list[Message]], list[Message]]


def own_messages(incoming: Sequence[Message], alignment: Alignment, own_from: int) -> list[Message]:
    """The new messages, less the earlier turns that were never stored here and may be another user's."""
    new = {id(message) for message in alignment.new}
    stored = {id(message) for _, message in alignment.twins}
    own = []
    is_own_turn = False
    for at, message in enumerate(incoming):
        if at >= own_from or (id(message) in stored and message.role != "system"):
            is_own_turn = True
        elif message.role == "user":
            is_own_turn = False
        if is_own_turn and id(message) in new:
            own.append(message)
    return own


def amended(
    stored: list[Message], incoming: Sequence[Message], alignment: Alignment, is_same: IsSame, redact: Redact
) -> list[Message]:
    """The stored messages that still stand, each as it now reads. Only message ids can show a change."""
    named = [
        (old, raw) for old, raw in alignment.twins if old.id and old.id == raw.id and old.role != "system"
    ]
    if not named:
        return stored
    standing = stored[: _end_of_branch(stored, incoming, alignment)]
    # Calls and results stay as they were first seen: a history only ever shortens or clears those.
    reworded = {
        id(old): redact([raw])[0]
        for old, raw in named
        if old.role != "tool" and not old.tool_calls and not is_same(old, raw)
    }
    return [reworded.get(id(message), message) for message in standing] if reworded else standing


def _end_of_branch(stored: Sequence[Message], incoming: Sequence[Message], alignment: Alignment) -> int:
    """An edit or a regeneration leaves the stored messages after the last one that the history shares."""
    last_shared, its_twin = next(pair for pair in reversed(alignment.twins) if pair[0].role != "system")
    end = next(at for at in reversed(range(len(stored))) if stored[at] is last_shared) + 1
    sent = next(at for at in reversed(range(len(incoming))) if incoming[at] is its_twin) + 1
    left = [message.role for message in stored[end:] if message.role != "system"]
    instead = [message.role for message in incoming[sent:] if message.role != "system"]
    is_asked_again = not instead and its_twin.role != "assistant"
    # Anything else is a history that was trimmed to its first message and its latest ones.
    is_replaced = instead[-1:] == ["user"] and instead[:1] == left[:1]
    return end if left and (is_asked_again or is_replaced) else len(stored)
