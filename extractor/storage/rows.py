from extractor.storage.database import Rows as Rows  # MOVED  # noqa  # fmt: skip  # isort: skip
