"""Build the regular expressions of this package from lists that read one phrase to a line."""

import re


def any_of(*alternatives: str) -> re.Pattern[str]:
    """Alternatives that may begin anywhere."""
    return re.compile("|".join(alternatives))


def any_phrase(*phrases: str, anywhere: tuple[str, ...] = ()) -> re.Pattern[str]:
    """Phrases that begin and end with a word, and others for which word boundaries make no sense."""
    return any_of(rf"\b(?:{'|'.join(phrases)})\b", *anywhere)
