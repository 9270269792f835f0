"""Embedding models that run in this process: the default one directly, and others through fastembed."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from extractor.errors import SetupError
from extractor.forking import ForkSafeLock
from extractor.recall import default_model
from extractor.text.strings import first_line

DEFAULT_MODEL = default_model.NAME
WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
SETTINGS = ["config.json", "tokenizer*.json", "special_tokens_map.json", "1_Pooling/config.json"]


class LoadedModel(Protocol):
    """What the embedder needs of a model."""

    def embed(self, documents: list[str], batch_size: int) -> Iterable[NDArray[Any]]: ...


_loaded: dict[str, LoadedModel] = {}
_loading = ForkSafeLock()


def load(name: str) -> LoadedModel:
    """The process's one instance of a fastembed model, a hub repo with ONNX weights, or a folder."""
    with _loading:
        if name not in _loaded:
            try:
                _loaded[name] = _open(name)
            except SetupError:
                raise
            except Exception as error:  # The hub, fastembed and onnxruntime share no base class.
                cause = first_line(error)
                raise SetupError(
                    f"Cannot load the embedding model {name} ({type(error).__name__}: {cause}). "
                    "Check the name, and that the model hub can be reached for the first download."
                ) from error
        return _loaded[name]


def _open(name: str) -> LoadedModel:
    # onnxruntime would report usage from a thread, which a forked child then waits for in vain at its exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if name == DEFAULT_MODEL and (snapshot := default_model.downloaded_snapshot()):
        return default_model.DefaultModel(snapshot)
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub.constants import HF_HUB_CACHE

    # fastembed's own default is the temp folder, which a reboot empties.
    cache = os.environ.get("FASTEMBED_CACHE_PATH", HF_HUB_CACHE)
    # One thread runs on the caller's, so that concurrent calls neither queue nor spin.
    if any(name.lower() == known["model"].lower() for known in TextEmbedding.list_supported_models()):
        return TextEmbedding(name, cache_dir=cache, threads=1)
    folder = Path(name) if Path(name).is_dir() else _download(name, cache)
    weights = _weights_in(folder)
    if weights is None:
        raise SetupError(
            f"The embedding model {name} has no ONNX weights (looked for {', '.join(WEIGHTS)}). "
            "Name an ONNX export of it, or pass it as a LangChain Embeddings object."
        )
    pooling = folder / "1_Pooling/config.json"
    first_token = pooling.is_file() and json.loads(pooling.read_bytes()).get("pooling_mode_cls_token")
    # fastembed refuses a second registration, which a retry after a failed load would be.
    alias = f"{name}#{len(TextEmbedding.list_supported_models())}"
    TextEmbedding.add_custom_model(
        alias,
        pooling=PoolingType.CLS if first_token else PoolingType.MEAN,
        normalization=True,
        sources=ModelSource(hf=name),
        dim=json.loads((folder / "config.json").read_bytes()).get("hidden_size", 0),
        model_file=weights,
    )
    return TextEmbedding(alias, cache_dir=cache, threads=1, specific_model_path=str(folder))


def _weights_in(folder: Path) -> str | None:
    return next((file for file in WEIGHTS if (folder / file).is_file()), None)


def _download(repo: str, cache: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    for file in WEIGHTS:
        if isinstance(found := try_to_load_from_cache(repo, file, cache_dir=cache), str):
            return Path(found.removesuffix(str(Path(file))))
    # The weights come last, so that finding them in the cache means that the rest is there.
    folder = Path(snapshot_download(repo, cache_dir=cache, allow_patterns=SETTINGS))
    for file in WEIGHTS:
        snapshot_download(repo, cache_dir=cache, allow_patterns=[file, f"{file}_data"])
        if _weights_in(folder):
            break
    return folder
