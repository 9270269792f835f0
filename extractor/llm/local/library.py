"""Load llama.cpp's Python binding."""

import importlib
import os
from typing import Any

from extractor.errors import SetupError, needs_extra


def import_llama_cpp() -> Any:
    # OpenMP reads this as it loads. Its default wait spins so long that one busy core stalls all threads.
    is_ours = "GOMP_SPINCOUNT" not in os.environ
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        with needs_extra("local", "The local model"):
            return importlib.import_module("xllamacpp")
    except ImportError as error:
        raise SetupError(f"llama.cpp cannot be loaded: {error}. On Debian, install libgomp1.") from error
    finally:
        if is_ours:
            os.environ.pop("GOMP_SPINCOUNT", None)
