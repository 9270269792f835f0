"""Read the items that another program, such as the LangMem recipe, keeps in a LangGraph store."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from extractor.errors import InputError, StorageError
from extractor.text.strings import first_line

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore, Item

ITEMS_PER_READ = 500

_ANY = "*"
_MEANINGS = {"{user}": "user", "{user_id}": "user", "{langgraph_user_id}": "user", "{scope}": "scope"}


@dataclass(frozen=True)
class NamespacePattern:
    """A namespace prefix in which `{user}` and `{scope}` name a label, and `*` stands for any."""

    labels: tuple[str, ...]

    @classmethod
    def of(cls, namespace: Sequence[str]) -> "NamespacePattern":
        if (
            isinstance(namespace, str)
            or not namespace
            or not all(isinstance(x, str) and x for x in namespace)
        ):
            raise InputError(
                'namespace must be a tuple of labels, such as ("memories", "{user}", "episodes").'
            )
        for label in namespace:
            if label.startswith("{") and label not in _MEANINGS:
                raise InputError(f"namespace: {label} means nothing here. Write {{user}}, {{scope}} or *.")
        return cls(tuple(namespace))

    def match(self, namespace: Sequence[str]) -> dict[str, str] | None:
        """The `user` and `scope` that a namespace names, or None if it does not fit."""
        pairs = list(zip(self.labels, namespace, strict=False))
        if len(pairs) < len(self.labels) or any(
            _is_fixed(wanted) and wanted != label for wanted, label in pairs
        ):
            return None
        return {_MEANINGS[wanted]: label for wanted, label in pairs if wanted in _MEANINGS}

    def items_in(self, store: "BaseStore") -> Iterator["Item"]:
        prefix = tuple(itertools.takewhile(_is_fixed, self.labels))
        for offset in itertools.count(0, ITEMS_PER_READ):
            try:
                page = store.search(prefix, limit=ITEMS_PER_READ, offset=offset, refresh_ttl=False)
            except Exception as error:  # A user's store may raise anything.
                raise StorageError(
                    f"The store cannot be read ({type(error).__name__}: {first_line(error)}). "
                    "Nothing was adopted; run again once it can be read."
                ) from error
            yield from (item for item in page if self.match(item.namespace) is not None)
            if len(page) < ITEMS_PER_READ:
                return


def _is_fixed(label: str) -> bool:
    return label != _ANY and label not in _MEANINGS
