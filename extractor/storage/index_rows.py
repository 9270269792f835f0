from extractor.storage.index import SPACE_SETTING as SPACE_SETTING  # MOVED  # fmt: skip  # isort: skip
