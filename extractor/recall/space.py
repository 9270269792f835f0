from extractor.recall.embedding import EmbeddingSpace as Space  # MOVED  # noqa  # fmt: skip  # isort: skip
