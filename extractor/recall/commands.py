from extractor.recall.steps import command_of as command_of  # MOVED  # noqa  # fmt: skip  # isort: skip
