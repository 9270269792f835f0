"""Give a dropped file or a paste to the readers, as `episodes read` would."""

import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from extractor.errors import TooLargeError
from extractor.readers import ReadOptions, ReadProblem, read
from extractor.records import Transcript

# A small archive can unpack to far more than a request should hold in memory.
MAX_CONVERSATIONS = 10_000
MAX_CHARACTERS = 50_000_000


@dataclass(frozen=True)
class Upload:
    """What the readers made of a file or a paste."""

    conversations: list[Transcript] = field(default_factory=list)
    problems: list[ReadProblem] = field(default_factory=list)


def read_upload(name: str, content: bytes, options: ReadOptions) -> Upload:
    """The readers take paths, so the content lies in a temporary folder while they read it."""
    upload = Upload()
    characters = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, re.sub(r"[^\w .-]", "_", name)[-60:].lstrip(".") or "upload")
        path.write_bytes(content)
        for item in read([path], options):
            if isinstance(item, ReadProblem):
                place, cause = (text.replace(str(path), path.name) for text in (item.place, item.cause))
                upload.problems.append(replace(item, place=place, cause=cause))
            else:
                upload.conversations.append(item)
                characters += len(item.model_dump_json())
            records = len(upload.conversations) + len(upload.problems)
            if records > MAX_CONVERSATIONS or characters > MAX_CHARACTERS:
                raise TooLargeError(
                    f"The page takes up to {MAX_CONVERSATIONS:,} conversations and "
                    f"{MAX_CHARACTERS // 10**6} MB of text at once. Use the command line for more."
                )
    return upload
