"""Write a file that belongs to the user, and that another program may be reading."""

import os
import shutil
from pathlib import Path

from extractor.errors import InputError


def replace_file(path: Path, data: bytes) -> None:
    """Whole or not at all, with its permissions, and through a link: CLAUDE.md is often one to AGENTS.md."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        try:
            if target.exists():
                shutil.copymode(target, draft)
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
