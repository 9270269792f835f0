from extractor.text.words import keywords as keywords  # MOVED  # fmt: skip  # isort: skip
