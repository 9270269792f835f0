"""What one user's episodes and lessons show to another.

`Sharer.show` is the way in. `copies` builds the depersonalised copy from `owner` (what the episode tells of
its user), `crowd` (the words that many users have) and `wording` (the rules, for one text at a time).
"""

from extractor.sharing.review import added_passages
from extractor.sharing.sharer import DEFAULT_SHARING, Sharer, Sharing, Shown
from extractor.sharing.strict import WITHHELD
from extractor.sharing.strict import strict_copy as stored_copy

__all__ = ["DEFAULT_SHARING", "WITHHELD", "Sharer", "Sharing", "Shown", "added_passages", "stored_copy"]
