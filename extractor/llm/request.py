"""A request to the model, which may be sent directly or in a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class Request:
    """Instructions and a numbered conversation, to be answered in the shape of `answer`."""

    system: str
    text: str
    answer: type[BaseModel]
    note: str = ""
    """The last thing that the model reads, such as what was wrong with its previous reply."""
    room: int | None = None
    """The output allowance in tokens. None takes the model's usual one."""


Send = Callable[[Request], dict[str, Any]]
"""Gets a request answered, and returns the answer's fields. It raises the errors of `llm.failures`."""
