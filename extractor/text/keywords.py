"""The words of a short text that carry its meaning."""

import re

_COMMON = frozenset(
    """about after again agent always and any are ask because been before but can case could customer did
    does for from had has have how into its made make mistake need never not only our should that the their
    them then there they this user want was were what when which while who will with would you your""".split()
)


def keywords(text: str) -> set[str]:
    """Lower-case words that carry meaning, without a plural's s."""
    found = {
        word.removesuffix("s") if len(word) > 3 else word for word in re.findall(r"[^\W_]{3,}", text.lower())
    }
    return {word for word in found if word not in _COMMON and f"{word}s" not in _COMMON}
