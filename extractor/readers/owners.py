from extractor.readers.conversation import owner_warnings as owner_warnings  # MOVED  # noqa  # fmt: skip  # isort: skip
