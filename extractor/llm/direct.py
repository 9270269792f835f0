"""Send a request to the model at once, and wait for the reply."""

import functools
from typing import Any

from extractor.llm.asking import ask
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.request import Request, Send


def direct(model: Model, meter: Meter) -> Send:
    def send(request: Request) -> dict[str, Any]:
        # Importing LangMem takes over a second, which `verbatim` should not pay.
        from extractor.llm.langmem_adapter import write_with_langmem

        return write_with_langmem(model, request, functools.partial(ask, meter=meter))

    return send
