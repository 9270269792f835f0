"""What one user's episodes and lessons show to another.

At commit, `masking` works out what to hide of each text, from who said each word first (`words`) and from
labels and shapes (`details`). At recall, `sharer` applies the db's setting and `copies` puts in the slots.
"""

from extractor.sharing.copies import WITHHELD
from extractor.sharing.masking import with_shared_copies
from extractor.sharing.sharer import DEFAULT_SHARING, Sharer, Sharing, count_terms, stored_copy
from extractor.sharing.words import added_passages

__all__ = [
    "DEFAULT_SHARING",
    "WITHHELD",
    "Sharer",
    "Sharing",
    "added_passages",
    "count_terms",
    "stored_copy",
    "with_shared_copies",
]
