from extractor.pipeline.replacement import replaced as replaced  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.pipeline.replacement import successor as successor  # MOVED  # noqa  # fmt: skip  # isort: skip
