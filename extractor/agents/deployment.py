"""Warn of a folder db that a redeployment would lose."""

import logging
import os
import tempfile
from concurrent.futures import Future
from pathlib import Path

from extractor.threads import DaemonPool

# Cloud Run, Lambda, ECS, Heroku, Fly, Render, Railway and Kubernetes.
_PLATFORM_VARIABLES = (
    "K_SERVICE AWS_LAMBDA_FUNCTION_NAME ECS_CONTAINER_METADATA_URI_V4 DYNO FLY_APP_NAME RENDER "
    "RAILWAY_ENVIRONMENT_NAME KUBERNETES_SERVICE_HOST"
).split()
_CONTAINER_FILES = (Path("/.dockerenv"), Path("/run/.containerenv"))
_SILENCER = "EPISODES_DB_IS_DURABLE"

log = logging.getLogger(__name__)

_checked_dbs: set[tuple[str, bool]] = set()


def warn_if_ephemeral(location: str, *, is_served: bool = False) -> Future[None] | None:
    """Warn at most once of each db. `is_served`: a LangGraph server runs the agent."""
    if "://" in location or (location, is_served) in _checked_dbs or os.environ.get(_SILENCER):
        return None
    _checked_dbs.add((location, is_served))
    # On another thread, since `langgraph dev` refuses file access from its event loop.
    with DaemonPool(1) as pool:
        return pool.submit(lambda: _check(Path(location), is_served))


def _check(folder: Path, is_served: bool) -> None:
    is_temporary = folder.is_relative_to(tempfile.gettempdir())
    is_on_volume = not is_temporary and any(map(os.path.ismount, [folder, *folder.parents][:-1]))
    is_hosted = any(map(os.environ.get, _PLATFORM_VARIABLES))
    is_contained = any(file.exists() for file in _CONTAINER_FILES)
    if is_on_volume and (is_hosted or is_contained):
        return
    # Away from a hosting platform, a temporary folder is chosen on purpose, as by a test.
    if is_served or is_hosted or (is_contained and not is_temporary):
        _checked_dbs.add((str(folder), True))
        log.warning(
            "The memory at %s is a local folder, which %s loses when it is replaced. Pass a "
            "postgresql:// URL or a folder on a mounted volume as db=. If this one does last, set %s=1.",
            folder,
            "a LangGraph deployment" if is_served else "this container",
            _SILENCER,
        )
