"""The usual way for a request to travel: one call, now."""

from typing import Any

from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.request import Request, Send


def direct(model: Model, meter: Meter) -> Send:
    def send(request: Request) -> dict[str, Any]:
        # Importing LangMem takes over a second, which `verbatim` should not pay.
        from extractor.llm.langmem_adapter import send_now

        return send_now(model, meter, request)

    return send
