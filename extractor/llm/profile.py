from extractor.llm.providers import VERBATIM as VERBATIM  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.llm.providers import DEFAULT_MODEL as DEFAULT_MODEL  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.llm.providers import Profile as Profile  # MOVED  # noqa  # fmt: skip  # isort: skip
