"""Shorten a JSON result by its structure: short fields stay, and long lists are folded."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from extractor.text.logs import excerpt
from extractor.text.strings import elide, strings_in, unquoted, without_base64

# How many items of a long list are kept, from the most generous try to the least.
_ITEM_COUNTS = (20, 4, 2, 1)
_SHORT_LIST = 4
# Short fields may overrun the limit by this factor, since any one of them may have decided the case.
_OVERRUN = 4


def fold_json(value: object, limit: int, used: Set[str]) -> str:
    """Write a JSON value in about `limit` characters.

    `used` holds the values that the agent passed to its tools. A long list keeps the items that those pick
    out, such as the one product that the agent went on to order.
    """
    for count in _ITEM_COUNTS:
        text = _FoldingWriter(count, limit, used).text(value)
        if len(text) <= limit:
            break
    return elide(text, limit * _OVERRUN)


@dataclass(frozen=True)
class _FoldingWriter:
    item_count: int
    text_limit: int
    used: Set[str]

    def text(self, value: object, before: object = None) -> str:
        """A record with the same keys as the one `before` it is written without them, like a table's row."""
        if isinstance(value, str):
            return excerpt(without_base64(value), self.text_limit)
        if isinstance(value, list):
            return f"[{self._items([''] * len(value), value)}]"
        if not isinstance(value, dict):
            return unquoted(value)
        if _is_keyed_by_id(value):
            return "{" + self._items([f"{key}: " for key in value], list(value.values())) + "}"
        if isinstance(before, dict) and list(before) == list(value):
            return "{" + ", ".join(self.text(item, before[key]) for key, item in value.items()) + "}"
        return "{" + ", ".join(f"{key}: {self.text(item)}" for key, item in value.items()) + "}"

    def _items(self, labels: list[str], items: Sequence[object]) -> str:
        is_short = len(items) <= _SHORT_LIST and all(map(_is_flat, items))
        kept = range(len(items)) if is_short or len(items) <= self.item_count else self._chosen(items)
        shown = []
        before = None
        for at in kept:
            shown.append(labels[at] + self.text(items[at], before))
            before = items[at]
        left_out = len(items) - len(kept)
        return ", ".join([*shown, f"…{left_out} more"] if left_out else shown)

    def _chosen(self, items: Sequence[object]) -> list[int]:
        values = [{text for text in strings_in(item) if text in self.used} for item in items]
        holders = Counter(value for held in values for value in held)
        picked = [at for at, held in enumerate(values) if any(holders[value] == 1 for value in held)]
        picked = picked[:_SHORT_LIST]
        others = [at for at in range(self.item_count) if at not in picked]
        return sorted(picked + others[: max(self.item_count - len(picked), 0)])


def _is_flat(item: object) -> bool:
    parts = item.values() if isinstance(item, dict) else [item]
    return not any(isinstance(part, dict | list) for part in parts)


def _is_keyed_by_id(fields: dict[str, object]) -> bool:
    """A list in all but form: records, each under its own id."""
    return len(fields) > 1 and all(
        isinstance(item, dict) and any(map(str.isdigit, key)) for key, item in fields.items()
    )
