"""Names that `recall` has yet to import from the package."""

from extractor.sharing.copies import WITHHELD
from extractor.sharing.sharer import stored_copy as strict_copy

WITHHELD_SITUATION = ""

__all__ = ["WITHHELD", "WITHHELD_SITUATION", "strict_copy"]
