from extractor.storage.index import entries as entries  # MOVED  # fmt: skip  # isort: skip
from extractor.storage.index import trails as trails  # MOVED  # fmt: skip  # isort: skip
