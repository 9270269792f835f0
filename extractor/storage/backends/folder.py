from extractor.storage.folder import FolderDatabase as FolderDatabase  # MOVED  # noqa  # fmt: skip  # isort: skip
