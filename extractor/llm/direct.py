"""Going: call `model.ask`."""

import functools

from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.request import Send


def direct(model: Model, meter: Meter) -> Send:
    return functools.partial(model.ask, meter=meter)
