from extractor.storage.catalog import database_at as database_at  # MOVED  # noqa  # fmt: skip  # isort: skip
