from extractor.recall.recaller import Question as Question  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.recall.recaller import MAX_K as MAX_K  # MOVED  # noqa  # fmt: skip  # isort: skip
