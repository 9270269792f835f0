"""Put guidance into a LangChain model request, and check that it reaches the model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.tracers.context import register_configure_hook

from extractor.agents.guidance import Guidance, with_note
from extractor.text.injected import MARKERS

# These providers cache by content block. Elsewhere blocks gain nothing, and some servers refuse them.
_CLIENTS_WITH_BLOCKS = ("anthropic", "bedrock_converse")

log = logging.getLogger(__name__)


def with_guidance(request: ModelRequest[Any], guidance: Guidance) -> ModelRequest[Any]:
    if guidance.system:
        request = request.override(system_message=_system_message(request, guidance))
    if guidance.notes:
        # An earlier middleware may have trimmed the request, so a note finds its message by id.
        history = request.state["messages"]
        notes = {history[at].id: note for at, note in guidance.notes.items() if history[at].id}
        noted = [with_note(m, notes[m.id]) if m.id in notes else m for m in request.messages]
        request = request.override(messages=noted)
    return request


def _system_message(request: ModelRequest[Any], guidance: Guidance) -> SystemMessage:
    own = request.system_message or SystemMessage("")
    client = str(getattr(request.model, "_llm_type", ""))
    block = {"type": "text", "text": guidance.system}
    content: Any
    if not isinstance(own.content, str):
        content = [*own.content, block]
    elif own.content and any(name in client for name in _CLIENTS_WITH_BLOCKS):
        content = [{"type": "text", "text": own.content}, block]
    else:
        content = guidance.added_to(own.content)
    return own.model_copy(update={"content": content})


class _Witness(BaseCallbackHandler):
    """Sees the messages as the model gets them, after every middleware."""

    run_inline = True

    def __init__(self) -> None:
        self.had_block: list[bool] = []

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **details: Any
    ) -> None:
        first = (message.text for prompt in messages for message in prompt[:2])
        self.had_block.append(any(marker in text for text in first for marker, _ in MARKERS.values()))


_witness: ContextVar[_Witness | None] = ContextVar("episodes_witness", default=None)
register_configure_hook(_witness, inheritable=True)


class DeliveryCheck:
    """Reports once if a later middleware has replaced the system prompt, and the block with it."""

    def __init__(self) -> None:
        self._has_reported = False

    @contextmanager
    def of(self, guidance: Guidance) -> Iterator[None]:
        witness = _Witness() if guidance.system and not self._has_reported else None
        token = _witness.set(witness)
        try:
            yield
        finally:
            _witness.reset(token)
        if witness and witness.had_block and not any(witness.had_block):
            self._has_reported = True
            log.error(
                "The recalled episodes did not reach the model, because a later middleware replaced the "
                "system prompt. Put EpisodeMiddleware after it in middleware=[...], or have it extend "
                "request.system_message."
            )
