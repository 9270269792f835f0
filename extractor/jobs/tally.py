from extractor.jobs.run import OnReport as OnReport  # MOVED  # noqa  # fmt: skip  # isort: skip
