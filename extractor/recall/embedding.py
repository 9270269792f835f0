"""Text to vectors: loading a model, calling it, and what its cosines mean."""

import json
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from extractor.errors import ExtractorError, InputError, ModelError, SetupError
from extractor.forking import ForkSafeLock
from extractor.recent import Recent
from extractor.records import Record
from extractor.storage.index import CODE_BITS
from extractor.text.strings import first_line
from extractor.text.words import is_english

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

log = logging.getLogger(__name__)

Vectors = NDArray[np.float32]
Choice: TypeAlias = "Embeddings | str"
Model = Callable[[list[str]], Iterable[Any]]
"""Gives a vector for each text."""

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
"""Pinned, so that every process of a db embeds with the same weights whatever happens to the repo."""
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
POOLING = "1_Pooling/config.json"
MAX_TOKENS = 512
CACHED_TEXTS = 1024
NAMING_ATTRIBUTES = ("model", "model_name", "model_id", "dimensions", "size")

_ENGLISH_MODEL = re.compile(r"(?:^|[/(])all-(?:minilm|mpnet|distilroberta)|[-_]en(?:glish)?(?![a-z])", re.I)


def unit(vectors: NDArray[np.generic]) -> Vectors:
    """Scaled to length 1 along the last axis."""
    scaled = vectors.astype(np.float32)
    scaled /= np.sqrt(np.maximum(np.vecdot(scaled, scaled), 1e-24))[..., None]
    return scaled


def dot_products(some: Vectors, others: Vectors) -> Vectors:
    """Of each with each. A plain product would wake BLAS's threads, which on a busy machine takes 10 ms."""
    return (others @ some[:, :, None])[:, :, 0]


class Embedder:
    """Turns texts into unit vectors, with a named model or a LangChain `Embeddings` object."""

    def __init__(self, embeddings: Choice) -> None:
        if not isinstance(embeddings, str) and not hasattr(embeddings, "embed_documents"):
            raise InputError("embeddings must be a model's name or a LangChain Embeddings object.")
        self.name = _name_of(embeddings)
        self.is_object = not isinstance(embeddings, str)
        self._model = None if isinstance(embeddings, str) else embeddings.embed_documents
        self._most_accepted = 1
        self._most_at_once: int | None = None
        self._cache: Recent[Vectors] = Recent(CACHED_TEXTS)
        self._warns_of_languages = bool(_ENGLISH_MODEL.search(self.name))

    def embed(self, texts: Sequence[str]) -> Vectors:
        """In as few requests as the model allows. Queries and episodes are both a user's words."""
        self._watch_language(texts)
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

    def embed_cached(self, texts: Sequence[str]) -> Vectors:
        """As `embed`, but a recent text is embedded only once, as a turn is that is searched again."""
        known = {text: vector for text in texts if (vector := self._cache.get(text)) is not None}
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            for text, vector in zip(new, self.embed(new), strict=True):
                known[text] = self._cache.put(text, vector)
        return np.array([known[text] for text in texts])

    def _request(self, texts: list[str]) -> Vectors:
        try:
            found = np.array(list((self._model or load(self.name))(texts)), np.float32)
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

    def _watch_language(self, texts: Sequence[str]) -> None:
        if self._warns_of_languages and not all(map(is_english, texts)):
            self._warns_of_languages = False
            log.warning(
                "The embedding model %s knows only English and was given another language, so recall will "
                "miss similar cases. Run `episodes reindex %s`, or give a new db that model as embeddings=.",
                self.name,
                MULTILINGUAL_MODEL,
            )


def embedder_for(embeddings: Choice = DEFAULT_MODEL) -> Embedder:
    """A named model has one in each process."""
    return _named(_name_of(embeddings)) if isinstance(embeddings, str) else Embedder(embeddings)


_named = cache(Embedder)


def _name_of(embeddings: Choice) -> str:
    if isinstance(embeddings, str):
        # Another process may start in another folder.
        return str(Path(embeddings).absolute()) if embeddings.startswith(".") else embeddings
    values = (getattr(embeddings, attribute, None) for attribute in NAMING_ATTRIBUTES)
    details = dict.fromkeys(str(value) for value in values if isinstance(value, str | int))
    # Without its module, which is `__main__` in one process and an import path in the next.
    return f"{type(embeddings).__name__}({', '.join(details)})"


# Loading a named model

_loading = ForkSafeLock()


def load(name: str) -> Model:
    """The process's one instance of a folder's model, a hub repo's (`repo@revision`), or fastembed's."""
    try:
        with _loading:
            return _open(name)
    except Exception as error:  # The hub, fastembed and onnxruntime share no base class.
        raise SetupError(
            f"Cannot load the embedding model {name} ({type(error).__name__}: {first_line(error)}). "
            "Check that it is an ONNX export, and that the model hub can be reached for the first download."
        ) from error


@cache
def _open(name: str) -> Model:
    # onnxruntime would report usage from a thread, which a forked child then waits for in vain at its exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if Path(name).is_dir():
        return _OnnxModel(Path(name))
    from huggingface_hub.constants import HF_HUB_CACHE

    # fastembed's own default is the temp folder, which a reboot empties.
    cache_dir = os.environ.get("FASTEMBED_CACHE_PATH", HF_HUB_CACHE)
    repo, _, revision = (f"{name}@{DEFAULT_REVISION}" if name == DEFAULT_MODEL else name).partition("@")
    if not revision:
        from fastembed import TextEmbedding

        if name.lower() in (known["model"].lower() for known in TextEmbedding.list_supported_models()):
            model = TextEmbedding(name, cache_dir=cache_dir, threads=1)
            return lambda texts: model.embed(texts, batch_size=1)
    return _OnnxModel(_download(repo, revision or "main", cache_dir))


def _download(repo: str, revision: str, cache_dir: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    for file in WEIGHTS:
        if isinstance(found := try_to_load_from_cache(repo, file, cache_dir, revision), str):
            return Path(found.removesuffix(str(Path(file))))
    # The weights come last, so that finding them in the cache means that the rest is there.
    for files in (["tokenizer.json", POOLING], *([file, f"{file}_data"] for file in WEIGHTS)):
        folder = Path(snapshot_download(repo, revision=revision, cache_dir=cache_dir, allow_patterns=files))
        if _weights_in(folder):
            break
    return folder


def _weights_in(folder: Path) -> Path | None:
    return next((folder / file for file in WEIGHTS if (folder / file).is_file()), None)


class _OnnxModel:
    """A sentence encoder. It takes one text at a time, since a quantized vector varies with its batch."""

    def __init__(self, folder: Path) -> None:
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer

        if (weights := _weights_in(folder)) is None:
            raise FileNotFoundError(f"it has no ONNX weights, such as {WEIGHTS[1]}")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        # One thread runs on the caller's, so that concurrent calls neither queue nor spin.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(weights), options, ["CPUExecutionProvider"])
        self._inputs = [wanted.name for wanted in self._session.get_inputs()]
        pooling = json.loads((folder / POOLING).read_bytes()) if (folder / POOLING).is_file() else {}
        self._pooled = slice(1 if pooling.get("pooling_mode_cls_token") else None)

    def __call__(self, texts: list[str]) -> Iterable[Any]:
        for text in texts:
            ids = np.array([self._tokenizer.encode(text).ids], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            output = self._session.run(None, {name: inputs[name] for name in self._inputs})[0][0]
            yield np.atleast_2d(output)[self._pooled].mean(axis=0)


# What a model's cosines mean

# Each pair is one case in other words, and no two pairs are the same case.
PAIRS = (
    ("I can't sign in to my account", "The login page keeps rejecting my password"),
    ("You charged me twice this month", "There is a duplicate payment on my bill"),
    ("The shoes are too small, can I swap them?", "I'd like to exchange these trainers for a bigger size"),
    ("How do I stop my subscription?", "Please end my membership before it renews"),
    ("The wifi drops every few minutes", "My internet connection keeps cutting out"),
    ("The build fails after upgrading the compiler", "Our project no longer compiles on the new toolchain"),
    ("This database query is far too slow", "Help me speed up a SQL statement"),
    ("I don't understand how to add fractions", "Can you explain one half plus one third?"),
    ("Check my essay for grammar mistakes", "Could you proofread what I wrote?"),
    ("What can I cook tonight without meat?", "Suggest a vegetarian recipe for dinner"),
    ("My radiators stay cold", "The heating in the house has stopped working"),
    ("Someone hit my car and I want to claim", "How do I report a road accident to my insurer?"),
    ("How many vacation days do I have left?", "I want to know my remaining annual leave"),
    ("My dog has not eaten since Monday", "Our puppy refuses his food"),
    ("The phone battery drains in two hours", "My mobile will not hold its charge"),
    ("I deleted a folder by mistake", "Is there a way to restore lost files?"),
)


class EmbeddingSpace(Record):
    """An embedding model as the db remembers it."""

    number: int
    """Marks the index rows that belong to this model. Random, so no cache outlives a db that is replaced."""
    model: str
    is_object: bool
    dimensions: int
    unrelated: float
    """The usual cosine of two unrelated requests."""
    gap: float
    """How much higher it is for the same request in other words."""
    centre: list[float]

    @classmethod
    def measure(cls, embedder: Embedder) -> "EmbeddingSpace":
        """Embeds the `PAIRS`, so that no cut-off has to be set for each model."""
        vectors = embedder.embed_cached([text for pair in PAIRS for text in pair])
        cosines = vectors[0::2] @ vectors[1::2].T
        unrelated = cosines[~np.eye(len(PAIRS), dtype=bool)]
        gap = cosines.diagonal().mean() - unrelated.mean()
        chance = max(unrelated.std(), 0.002)
        if gap < 2 * chance:
            # The model cannot tell a paraphrase from chance, so only a cosine far above chance counts.
            gap = 5 * chance
        return cls(
            number=secrets.randbits(31),
            model=embedder.name,
            is_object=embedder.is_object,
            dimensions=vectors.shape[1],
            unrelated=float(unrelated.mean()),
            gap=float(gap),
            centre=[round(value, 4) for value in vectors.mean(axis=0)[:CODE_BITS].tolist()],
        )

    def checked(self, vectors: Vectors) -> Vectors:
        if vectors.shape[1] != self.dimensions:
            raise SetupError(
                f"The embedding model {self.model} gives {vectors.shape[1]} dimensions, and the db was "
                f"indexed with {self.dimensions}. Set the model up as before, or run `episodes reindex`."
            )
        return vectors

    def closeness(self, cosines: NDArray[np.float32]) -> NDArray[np.float32]:
        """Cosines on a scale that every model shares: 0 is unrelated, 1 a paraphrase."""
        return (cosines - np.float32(self.unrelated)) / np.float32(self.gap)

    def cosine_at(self, share: float) -> float:
        """The cosine that lies this share of the way from unrelated to identical."""
        return self.unrelated + share * (1 - self.unrelated)

    def code(self, vector: Vectors) -> str:
        """A bit for each dimension. Some models keep all vectors on one side, so the centre is the zero."""
        bits = vector[:CODE_BITS] > np.array(self.centre, np.float32)
        return (bits.astype(np.uint8) + ord("0")).tobytes().decode().ljust(CODE_BITS, "0")
