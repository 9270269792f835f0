"""Going: call `model.ask`."""

from collections.abc import Callable
from typing import Any

from extractor.llm.model import Request

Send = Callable[[Request], dict[str, Any]]
