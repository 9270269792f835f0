from extractor.web.app import Background as Background  # MOVED  # noqa  # fmt: skip  # isort: skip
