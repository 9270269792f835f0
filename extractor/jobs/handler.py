from extractor.jobs.attempt import MAX_CRASHES as MAX_CRASHES  # MOVED  # noqa  # fmt: skip  # isort: skip
