from extractor.jobs.check import Checker as Checker  # MOVED  # noqa  # fmt: skip  # isort: skip
