from extractor.recall.embedding import unit as unit  # MOVED  # noqa  # fmt: skip  # isort: skip
