"""Find the GGUF file for `local:<source>`: a path, a hub repo's file, or a SmolLM model converted once."""

import logging
import os
import re
from pathlib import Path

from filelock import FileLock

from extractor.errors import SetupError, needs_extra
from extractor.text.strings import first_line

DEFAULT_REPO = "HuggingFaceTB/SmolLM3-3B"
READY_REPO = "ggml-org/SmolLM3-3B-GGUF"

REVISIONS = {
    DEFAULT_REPO: "fcdab600285a1a9288ed2b08a38e2499bb9cca79",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "31b70e2e869a7173562077fd711b654946d38674",
}
"""The commits to download, so that a change on the hub cannot break the converter."""

_CONVERTIBLE = re.compile(r"SmolLM2-.*-Instruct|SmolLM3-3B")

log = logging.getLogger(__name__)


def gguf_path(source: str) -> Path:
    """An empty `source` means the default model. A model that was fetched before needs no network."""
    if not source:
        return _default()
    path = Path(source).expanduser()
    if path.is_file():
        return path
    owner, _, rest = source.partition("/")
    name, _, file = rest.partition("/")
    if not (owner and name) or owner[0] in ".~" or (source.endswith(".gguf") and not file):
        raise SetupError(f"local:{source} is neither a GGUF file nor a hub repo such as {READY_REPO}.")
    import httpx2
    from huggingface_hub.errors import HFValidationError

    try:
        if _CONVERTIBLE.fullmatch(name) and not file:
            return _converted(source)
        return _published(f"{owner}/{name}", file)
    except (OSError, httpx2.HTTPError, HFValidationError) as error:
        raise SetupError(f"Cannot get the local model {source}: {first_line(error)}") from error


def _default() -> Path:
    if (converted := _converted_path(DEFAULT_REPO)).exists():
        return converted
    try:
        return gguf_path(READY_REPO)
    except SetupError as error:
        log.info("%s Trying the original weights instead.", error)
    return gguf_path(DEFAULT_REPO)


def _published(repo: str, file: str) -> Path:
    from huggingface_hub import constants, hf_hub_download, list_repo_files

    # What was fetched once stays in use, so the model does not change when its repo does.
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    if cached := [str(path) for path in snapshots.glob(f"*/{file or '**/*.gguf'}")]:
        return Path(_preferred(cached))
    files = [file] if file else [name for name in list_repo_files(repo) if name.endswith(".gguf")]
    if not files:
        raise SetupError(f"{repo} has no GGUF file. Name a GGUF repo or file, or a SmolLM model.")
    file = _preferred(files)
    log.info("Downloading %s from %s (first run only).", file, repo)
    return Path(hf_hub_download(repo, file))


def _preferred(files: list[str]) -> str:
    """Four bits a weight is the usual balance of size and quality."""
    return min(files, key=lambda name: ("q4_k_m" not in name.lower(), name))


def _converted_path(repo: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "episode-extractor"
    return cache / f"{repo.replace('/', '--')}.q4_0.gguf"


def _converted(repo: str) -> Path:
    target = _converted_path(repo)
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            with needs_extra("local", "The local model"):
                from extractor.llm.local.convert import SOURCE_FILES, convert

            log.info("Downloading %s (first run only).", repo)
            source = _download(repo, SOURCE_FILES)
            log.info("Converting it for llama.cpp, which takes about a minute.")
            # Renamed when whole, so an interrupted conversion is never taken for the model.
            partial = target.with_suffix(".partial")
            convert(source, partial)
            partial.replace(target)
    return target


def _download(repo: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        return Path(snapshot_download(repo, revision=REVISIONS.get(repo), allow_patterns=patterns))
    except RevisionNotFoundError:
        # A mirror of the hub may hold only the main branch.
        log.warning("This hub does not have the tested version of %s, so its latest is used.", repo)
        return Path(snapshot_download(repo, allow_patterns=patterns))
