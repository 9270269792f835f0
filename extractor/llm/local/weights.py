"""Find the GGUF file for `local:<source>`: a path, a hub repo's file, or SmolLM2 converted once."""

import logging
import os
from pathlib import Path

from filelock import FileLock

from extractor.errors import SetupError, needs_extra
from extractor.text import first_line

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

log = logging.getLogger(__name__)


def gguf_path(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    owner, _, rest = source.partition("/")
    name, _, file = rest.partition("/")
    if not (owner and name) or owner[0] in ".~" or (source.endswith(".gguf") and not file):
        raise SetupError(f"local:{source} is neither a GGUF file nor a hub repo such as {DEFAULT_REPO}.")
    import httpx2
    from huggingface_hub.errors import HFValidationError

    try:
        if name.startswith("SmolLM2-") and name.endswith("-Instruct") and not file:
            return _converted(source)
        return _published(f"{owner}/{name}", file)
    except (OSError, httpx2.HTTPError, HFValidationError) as error:
        cause = first_line(error)
        raise SetupError(f"Cannot get the local model {source}: {cause}") from error


def _published(repo: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    if not file:
        files = sorted(name for name in list_repo_files(repo) if name.endswith(".gguf"))
        if not files:
            raise SetupError(
                f"{repo} has no GGUF file. Name a GGUF repo or file, or a SmolLM2 Instruct model."
            )
        file = next((name for name in files if "q4_k_m" in name.lower()), files[0])
    cached = try_to_load_from_cache(repo, file)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repo, file))


def _converted(repo: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "episode-extractor"
    target = cache / f"{repo.replace('/', '--')}.q4_0.gguf"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            from huggingface_hub import snapshot_download

            with needs_extra("local", "The local model"):
                from extractor.llm.local.convert import SOURCE_FILES, convert

            log.info("Downloading %s (first run only).", repo)
            source = snapshot_download(repo, allow_patterns=SOURCE_FILES)
            log.info("Converting it for llama.cpp, which takes up to a minute.")
            # Renamed when whole, so an interrupted conversion is never taken for the model.
            partial = target.with_suffix(".partial")
            convert(Path(source), partial)
            partial.replace(target)
    return target
