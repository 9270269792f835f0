from extractor.llm.schemas import list_answer as list_answer  # MOVED  # noqa  # fmt: skip  # isort: skip
