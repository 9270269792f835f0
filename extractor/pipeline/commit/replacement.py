from extractor.pipeline.replacement import replaced as replaced  # MOVED  # fmt: skip  # isort: skip
