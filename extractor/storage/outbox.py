from extractor.storage.store import PublishedRows as PublishedRows  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.store import IS_DUE as IS_DUE  # MOVED  # noqa  # fmt: skip  # isort: skip
