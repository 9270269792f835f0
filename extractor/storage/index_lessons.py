from extractor.storage.index import LessonIndexRows as LessonIndexRows  # MOVED  # fmt: skip  # isort: skip
