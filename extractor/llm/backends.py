from extractor.llm.providers import profile_of as profile_of  # MOVED  # noqa  # fmt: skip  # isort: skip
