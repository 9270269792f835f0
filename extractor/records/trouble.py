"""Why extraction is held up."""

from typing import Literal

from extractor.records.base import Moment, Record


class Trouble(Record):
    """The latest setback of any process. It is gone once an extraction that began after it has worked."""

    kind: Literal["retrying", "daily_limit", "halted"]
    """`halted` needs someone to mend the key, the account or the set-up. The others pass by themselves."""
    model: str
    cause: str
    since: Moment
    next_try_at: Moment | None = None
    """None when no worker is going to try by itself."""
