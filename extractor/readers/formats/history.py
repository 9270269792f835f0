"""Model calls as one conversation. Each call repeats some or all of the history before it."""

from collections.abc import Hashable, Sequence

from extractor.records import Message
from extractor.records.base import digest


def signature(message: Message) -> Hashable:
    """What stays the same when a message is sent back as history: not its id, reasoning or spacing."""
    if message.tool_calls:
        return "calls", digest([(call.name, call.arguments) for call in message.tool_calls])
    return message.role, message.tool_call_id or hash("".join(message.content.split()))


class History:
    """The messages of a series of model calls, each kept once."""

    def __init__(self) -> None:
        self.system: list[Message] = []
        self.messages: list[Message] = []
        self._signatures: list[Hashable] = []

    def is_continued_by(self, sent: Sequence[Message]) -> bool:
        """Whether a call belongs here, and is not a judge or a router with a prompt of its own."""
        turns = _turns(sent)
        call_ids = {call.id for message in self.messages for call in message.tool_calls} - {None}
        if any(message.tool_call_id in call_ids for message in turns):
            return True
        known = set(self._signatures)
        if any(message.role != "user" and signature(message) in known for message in turns):
            return True
        if _system_text(sent) != _system_text(self.system):
            return False
        return bool(self.system) or not turns or signature(turns[0]) in known

    def add(self, sent: Sequence[Message], produced: Sequence[Message], *, is_new_turn: bool = False) -> None:
        """Append what is new in `sent`, then `produced`.

        With `is_new_turn`, a lone "yes" is taken as said again, not as the history's earlier "yes".
        """
        self.system = self.system or [message for message in sent if message.role == "system"]
        turns = _turns(sent)
        signatures = [signature(message) for message in turns]
        known, matched = self._align(signatures)
        if is_new_turn and known < len(self.messages) and self._is_only_new_prompts(turns):
            # Leading user messages may be context that is sent with every turn.
            known = len(self.messages)
            matched = min(matched, max(len(turns) - 1, 0))
        elif matched and matched == len(turns) and produced:
            produced = self._after_repeated_input(known, produced)
        new = turns[matched:]
        # Parallel calls may come back with each result after its own call, between messages already known.
        present = set(self._signatures)
        results = [m for m in turns[:matched] if m.tool_call_id and signature(m) not in present]
        if matched and new and self._is_reworded_answer(new[0], known):
            new = new[1:]
        added = [*results, *new, *produced]
        self.messages += added
        self._signatures += map(signature, added)

    def _is_only_new_prompts(self, turns: Sequence[Message]) -> bool:
        if any(message.role != "user" for message in turns):
            return False
        return not (turns and turns[-1].id and any(message.id == turns[-1].id for message in self.messages))

    def _align(self, signatures: Sequence[Hashable]) -> tuple[int, int]:
        """Where the last message that both have ends: in the history, and then in `signatures`."""
        count = len(self._signatures)
        for overlap in range(min(count, len(signatures)), 0, -1):  # the whole history, or its last turns
            if self._signatures[count - overlap] == signatures[0] and (
                self._signatures[count - overlap :] == signatures[:overlap]
            ):
                return count, overlap
        known = 0
        matched = 0
        present = set(self._signatures)
        for position, wanted in enumerate(signatures, 1):
            if wanted in present and wanted in self._signatures[known:]:
                known = self._signatures.index(wanted, known) + 1
                matched = position
        return known, matched

    def _after_repeated_input(self, known: int, produced: Sequence[Message]) -> Sequence[Message]:
        """The new part of `produced` when a call repeats an input. A retry replaces the earlier answer."""
        repeated = self._signatures[known:]
        if [signature(message) for message in produced[: len(repeated)]] == repeated:
            return produced[len(repeated) :]
        if all(message.role == "assistant" for message in self.messages[known:]):
            del self.messages[known:]
            del self._signatures[known:]
        return produced

    def _is_reworded_answer(self, message: Message, known: int) -> bool:
        """Applications trim or decorate an answer before they put it in the history."""
        if known == len(self.messages):
            return False
        return all(m.role == "assistant" and not m.tool_calls for m in (message, self.messages[-1]))


def _turns(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message.role != "system"]


def _system_text(messages: Sequence[Message]) -> list[str]:
    return [message.content for message in messages if message.role == "system"]
