from extractor.storage.learning import lessons as lessons  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.learning import evidence as evidence  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.learning import preferences as preferences  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.learning import task_entries as task_entries  # MOVED  # noqa  # fmt: skip  # isort: skip
