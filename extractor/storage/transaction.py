from extractor.storage.catalog import Transaction as Transaction  # MOVED  # noqa  # fmt: skip  # isort: skip
