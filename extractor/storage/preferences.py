from extractor.storage.learning import PREFERENCES as PREFERENCES  # MOVED  # fmt: skip  # isort: skip
from extractor.storage.learning import PreferenceRows as PreferenceRows  # MOVED  # fmt: skip  # isort: skip
from extractor.storage.learning import source_key as source_key  # MOVED  # fmt: skip  # isort: skip
