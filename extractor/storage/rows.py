from extractor.storage.database import PAGE as PAGE  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.database import Rows as Rows  # MOVED  # noqa  # fmt: skip  # isort: skip
