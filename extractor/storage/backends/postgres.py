from extractor.storage.postgres import PostgresDatabase as PostgresDatabase  # MOVED  # noqa  # fmt: skip  # isort: skip
