from extractor.storage.index_search import APPROVED_ONLY as APPROVED_ONLY  # MOVED  # noqa  # fmt: skip  # isort: skip
