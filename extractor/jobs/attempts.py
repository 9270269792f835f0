from extractor.jobs.attempt import Attempts as Attempts  # MOVED  # noqa  # fmt: skip  # isort: skip
