"""Embed texts in the same way with a named ONNX model and with a LangChain `Embeddings` object."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from extractor.errors import ExtractorError, ModelError
from extractor.recall import onnx
from extractor.recent import Recent

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

Vectors = NDArray[np.float32]

NAMING_ATTRIBUTES = ("model", "model_name", "model_id", "dimensions", "size")
REMEMBERED_TURNS = 1024


def unit(vectors: NDArray[np.generic]) -> Vectors:
    scaled = vectors.astype(np.float32)
    scaled /= np.sqrt(np.einsum("...i,...i", scaled, scaled)).clip(1e-12)[..., None]
    return scaled


class Embedder:
    """Turns texts into unit vectors, in as few requests as the model allows."""

    def __init__(self, embeddings: "Embeddings | str") -> None:
        self._object = None if isinstance(embeddings, str) else embeddings
        self.name = _name_of(embeddings)
        self._most_accepted = 1
        self._most_at_once: int | None = None
        self._turns: Recent[Vectors] = Recent(REMEMBERED_TURNS)

    @property
    def is_object(self) -> bool:
        return self._object is not None

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Queries and episodes are both what a user said, so they are embedded alike."""
        waiting = [text or "-" for text in texts]  # Hosted models refuse an empty text.
        parts = []
        while waiting:
            part = waiting[: self._most_at_once]
            try:
                parts.append(self._request(part))
            except ModelError:
                if len(part) <= self._most_accepted:
                    raise
                # Some services take only a few texts a request. If a single text fails too, this raises.
                self._request(part[:1])
                self._most_at_once = max(len(part) // 2, self._most_accepted)
            else:
                self._most_accepted = max(self._most_accepted, len(part))
                del waiting[: len(part)]
        return np.concatenate(parts)

    def embed_turns(self, texts: Sequence[str]) -> Vectors:
        """As `embed`, but a turn is embedded once, however often its conversation is searched."""
        known = {text: vector for text in texts if (vector := self._turns.get(text)) is not None}
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            for text, vector in zip(new, self.embed(new), strict=True):
                known[text] = self._turns.put(text, vector)
        return np.array([known[text] for text in texts])

    def _request(self, texts: list[str]) -> Vectors:
        try:
            if self._object is not None:
                found = np.array(self._object.embed_documents(texts), np.float32)
            else:
                # A quantized model's vector depends on what else is in its batch.
                found = np.array(list(onnx.load(self.name).embed(texts, batch_size=1)), np.float32)
        except ExtractorError:
            raise
        except Exception as error:  # A user's model may raise anything, and may quote the text.
            raise ModelError(
                f"The embedding model {self.name} failed with {type(error).__name__}. "
                "Check that it can be reached and that its key is valid."
            ) from error
        if found.ndim != 2 or len(found) != len(texts) or not found.size or not np.isfinite(found).all():
            raise ModelError(
                f"The embedding model {self.name} did not return one finite vector for each text. "
                "Check its embed_documents method."
            )
        return unit(found)


def _name_of(embeddings: "Embeddings | str") -> str:
    if isinstance(embeddings, str):
        # Another process may start in another folder.
        return str(Path(embeddings).absolute()) if embeddings.startswith(".") else embeddings
    values = (getattr(embeddings, attribute, None) for attribute in NAMING_ATTRIBUTES)
    details = dict.fromkeys(str(value) for value in values if isinstance(value, str | int))
    # Without its module, which is `__main__` in one process and an import path in the next.
    return f"{type(embeddings).__name__}({', '.join(details)})"
