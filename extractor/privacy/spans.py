from extractor.privacy.scripts import Span as Span  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.privacy.scripts import blanked as blanked  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.privacy.scripts import spliced as spliced  # MOVED  # noqa  # fmt: skip  # isort: skip
