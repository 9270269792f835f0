from extractor.storage.batches import enrolments as enrolments  # MOVED  # noqa  # fmt: skip  # isort: skip
