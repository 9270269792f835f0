from extractor.transfer.exports import Importer as Importer  # MOVED  # noqa  # fmt: skip  # isort: skip
