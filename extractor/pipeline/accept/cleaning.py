from extractor.pipeline.accept.revisions import as_said as as_said  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.pipeline.accept.revisions import redacted as redacted  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.pipeline.accept.acceptor import identified as identified  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.pipeline.accept.acceptor import key_of as key_of  # MOVED  # noqa  # fmt: skip  # isort: skip
