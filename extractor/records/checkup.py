from extractor.records.report import Checkup as Checkup  # MOVED  # noqa  # fmt: skip  # isort: skip
