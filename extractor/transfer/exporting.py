from extractor.transfer.exports import export_file as export_file  # MOVED  # noqa  # fmt: skip  # isort: skip
