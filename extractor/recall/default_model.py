"""The default embedding model, run without fastembed, whose import would be a third of a cold recall."""

import os
import platform
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

NAME = "Xenova/all-MiniLM-L6-v2"
WEIGHTS = "onnx/model_quantized.onnx"
MAX_TOKENS = 512


class DefaultModel:
    """The default model, loaded. It gives the same vectors as fastembed would."""

    def __init__(self, snapshot: Path) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(snapshot / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._session = _session(snapshot)

    def embed(self, documents: list[str], batch_size: int) -> Iterable[NDArray[Any]]:
        for text in documents:
            ids = np.array([self._tokenizer.encode(text).ids], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            token_vectors = self._session.run(None, inputs)[0][0]
            yield token_vectors.mean(axis=0)


def downloaded_snapshot() -> Path | None:
    """Its folder in the Hugging Face cache, found as `huggingface_hub` would, which is slow to import."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    names = ("FASTEMBED_CACHE_PATH", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
    cache = next(filter(None, map(os.environ.get, names)), Path(home) / "hub")
    repo = Path(cache).expanduser() / f"models--{NAME.replace('/', '--')}"
    if not (repo / "refs/main").is_file():
        return None
    snapshot = repo / "snapshots" / (repo / "refs/main").read_text().strip()
    return snapshot if (snapshot / WEIGHTS).is_file() else None


def _session(snapshot: Path) -> Any:
    """Optimising the model takes five times as long as loading it, so the result is kept in the cache."""
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    # One thread runs on the caller's, so that concurrent calls neither queue nor spin.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    levels = onnxruntime.GraphOptimizationLevel
    providers = ["CPUExecutionProvider"]
    repo = snapshot.parent.parent
    optimised = repo / f"{snapshot.name}-{onnxruntime.__version__}-{platform.machine()}.ort"
    if optimised.is_file():
        options.graph_optimization_level = levels.ORT_DISABLE_ALL
        # Mapping the file loads it in a third of the time. Older versions ignore these two settings.
        options.add_session_config_entry("session.use_memory_mapped_ort_model", "1")
        options.add_session_config_entry("session.use_ort_model_bytes_for_initializers", "1")
        return onnxruntime.InferenceSession(str(optimised), options, providers)
    # The level above this one suits only the processor at hand, and gains nothing on this model.
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
    if os.access(repo, os.W_OK):
        try:
            with tempfile.TemporaryDirectory(dir=repo) as folder:
                options.optimized_model_filepath = str(Path(folder, optimised.name))
                session = onnxruntime.InferenceSession(str(snapshot / WEIGHTS), options, providers)
                Path(folder, optimised.name).replace(optimised)
            return session
        except (OSError, onnxruntime.capi.onnxruntime_pybind11_state.Fail):
            options.optimized_model_filepath = ""  # The disk is full, and the copy only saves time.
    return onnxruntime.InferenceSession(str(snapshot / WEIGHTS), options, providers)
