from extractor.pipeline.replacement import replaced as replaced  # MOVED  # fmt: skip  # isort: skip
from extractor.pipeline.replacement import successor as successor  # MOVED  # fmt: skip  # isort: skip
