from extractor.llm.meter import price as price  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.llm.meter import estimate_tokens as estimate_tokens  # MOVED  # noqa  # fmt: skip  # isort: skip
