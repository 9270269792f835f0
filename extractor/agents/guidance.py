"""What memory adds to one model call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from extractor.errors import InputError


@dataclass(frozen=True)
class Guidance:
    """What memory adds to one model call. It extends the last call's, so the prompt cache stays valid."""

    system: str = ""
    """The block for the end of the system prompt. It is the same on every call of a conversation."""
    notes: Mapping[int, str] = field(default_factory=dict)
    """What came later, by the index of the message that it follows."""

    def added_to(self, system_prompt: str | None) -> str:
        """Your system prompt, with the block after it."""
        return "\n\n".join(filter(None, (system_prompt, self.system)))

    def with_notes(self, messages: Iterable[Any]) -> list[Any]:
        """A copy of the history to send to the model. Keep the original as your own."""
        noted = list(messages)
        for at, note in self.notes.items():
            noted[at] = with_note(noted[at], note)
        return noted


def with_note(message: Any, note: str) -> Any:
    """A copy that ends with the note. A turn of its own would be refused where roles must alternate."""
    if isinstance(message, Mapping):
        key = "output" if "output" in message else "content"
        return {**message, key: _extended(message.get(key), note)}
    if isinstance(message, tuple | list):
        role, content = message
        return role, _extended(content, note)
    if hasattr(message, "content") and hasattr(message, "model_copy"):
        return message.model_copy(update={"content": _extended(message.content, note)})
    raise InputError(
        f"A note cannot be added to a {type(message).__name__}. Place `guidance.notes` yourself."
    )


def _extended(content: Any, note: str) -> Any:
    if content is None or isinstance(content, str):
        return f"{content}\n\n{note}" if content else note
    if not isinstance(content, list):
        return content  # A screenshot from a computer tool has no place for text.
    kinds = [str(part.get("type")) for part in content if isinstance(part, Mapping)]
    # OpenAI's Responses API calls its parts `input_text`, `input_image` and so on.
    is_responses_api = any(kind.startswith("input_") and kind != "input_audio" for kind in kinds)
    return [*content, {"type": "input_text" if is_responses_api else "text", "text": note}]
