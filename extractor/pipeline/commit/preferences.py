from extractor.pipeline.replacement import replace_preferences as replace_preferences  # MOVED  # fmt: skip  # isort: skip
