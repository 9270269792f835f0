from extractor.storage.database import Lease as Lease  # MOVED  # noqa  # fmt: skip  # isort: skip
