"""Write a file that belongs to the user, and that another program may be reading."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from extractor.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft, which takes the file's place once it is whole. It goes through a link."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as folder:
        yield (draft := Path(folder, target.name))
        with draft.open("ab") as written:
            os.fsync(written)
        draft.replace(target)


def replace_file(path: Path, data: bytes) -> None:
    """Whole or not at all, with its permissions, and through a link: CLAUDE.md is often one to AGENTS.md."""
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(data)
            if path.exists():
                shutil.copymode(path, draft)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
