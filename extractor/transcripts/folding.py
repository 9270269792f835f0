"""Shorten a JSON result by its structure: short fields stay, and long lists are folded."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from extractor.text import elide, strings_in, unquoted
from extractor.transcripts.logs import excerpt

# How many items of a list are kept, from the most generous try to the least.
_ITEM_COUNTS = (20, 4, 2, 1)
_MOST_USED_ITEMS = 4
# Short fields may overrun the limit by this factor, since any one of them may have decided the case.
_OVERRUN = 4


def fold_json(value: object, limit: int, used: Set[str]) -> str:
    """`used` holds what the agent passed to its tools. A list keeps the items that those values pick out."""
    for count in _ITEM_COUNTS:
        text = _Folder(count, limit, used).text(value)
        if len(text) <= limit:
            break
    return elide(text, limit * _OVERRUN)


@dataclass(frozen=True)
class _Folder:
    item_count: int
    text_limit: int
    used: Set[str]

    def text(self, value: object) -> str:
        if isinstance(value, str):
            return excerpt(value, self.text_limit)
        if isinstance(value, list):
            return f"[{self._items([''] * len(value), value)}]"
        if not isinstance(value, dict):
            return unquoted(value)
        if _is_table(value):
            return "{" + self._items([f"{key}: " for key in value], list(value.values())) + "}"
        return "{" + ", ".join(f"{key}: {self.text(item)}" for key, item in value.items()) + "}"

    def _items(self, labels: list[str], items: Sequence[object]) -> str:
        is_short = len(items) <= _ITEM_COUNTS[1] and not any(isinstance(i, dict | list) for i in items)
        kept = list(range(len(items))) if is_short or len(items) <= self.item_count else self._chosen(items)
        shown = [labels[at] + self.text(items[at]) for at in kept]
        left_out = len(items) - len(kept)
        return ", ".join([*shown, f"…{left_out} more"] if left_out else shown)

    def _chosen(self, items: Sequence[object]) -> list[int]:
        values = [self.used & set(strings_in(item)) for item in items]
        holders = Counter(value for held in values for value in held)
        picked = [at for at, held in enumerate(values) if any(holders[value] == 1 for value in held)]
        picked = picked[:_MOST_USED_ITEMS]
        others = [at for at in range(self.item_count) if at not in picked]
        return sorted(picked + others[: max(self.item_count - len(picked), 0)])


def _is_table(fields: dict[str, object]) -> bool:
    """A list in all but form: like records, each under its own id."""
    records = [item for item in fields.values() if isinstance(item, dict)]
    is_keyed_by_id = all(any(character.isdigit() for character in key) for key in fields)
    return len(records) == len(fields) > 1 and is_keyed_by_id
