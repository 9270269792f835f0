"""Tell which words of an edited text are the reviewer's own."""

import re
from itertools import groupby

from extractor.privacy.scripts import UNSPACED


def added_passages(old: str, new: str) -> list[str]:
    """What a person wrote in changing `old` to `new`, for `StoredEpisode.written_in_review`.

    A word that the old text had anywhere is still the writer's, even if it was moved.
    """
    word = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
    before = {found.lower() for found in word.findall(old)}
    runs = groupby(word.finditer(new), key=lambda match: match[0].lower() not in before)
    added = [list(matches) for is_new, matches in runs if is_new]
    return [new[matches[0].start() : matches[-1].end()] for matches in added]
