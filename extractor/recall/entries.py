from extractor.recall.index import Entry as Entry  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.index import STATES as STATES  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.index import VERDICTS as VERDICTS  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.index import key as key  # MOVED  # noqa  # fmt: skip  # isort: skip
