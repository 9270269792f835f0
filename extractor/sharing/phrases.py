"""Look for phrases. The package's regular expressions are built from lists that read a line at a time."""

import re


def any_of(*alternatives: str) -> re.Pattern[str]:
    """Alternatives that may begin anywhere."""
    return re.compile("|".join(alternatives))


def any_phrase(*phrases: str, anywhere: tuple[str, ...] = ()) -> re.Pattern[str]:
    """Phrases that begin and end with a word, and others for which word boundaries make no sense."""
    return any_of(rf"\b(?:{'|'.join(phrases)})\b", *anywhere)


_GERMAN = any_phrase("ich|und|nicht|ist|der|das|bitte|wurde|habe|ihre?|meine?")


def is_german(text: str) -> bool:
    """In German every noun has a capital, so a capital does not mark a name."""
    return len(set(_GERMAN.findall(text.lower()))) > 1
