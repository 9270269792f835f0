from extractor.readers.options import BUILT_IN as BUILT_IN  # MOVED  # noqa  # fmt: skip  # isort: skip
