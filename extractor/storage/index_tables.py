from extractor.storage.index import entries as entries  # MOVED  # fmt: skip  # isort: skip
