from extractor.cli.output import Progress as Progress  # MOVED  # noqa  # fmt: skip  # isort: skip
