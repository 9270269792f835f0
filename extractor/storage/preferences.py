from extractor.storage.learning import PREFERENCES as PREFERENCES  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.learning import PreferenceRows as PreferenceRows  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.learning import source_key as source_key  # MOVED  # noqa  # fmt: skip  # isort: skip
