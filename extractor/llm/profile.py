from extractor.llm.providers import DEFAULT_MODEL as DEFAULT_MODEL  # MOVED  # noqa  # fmt: skip  # isort: skip
