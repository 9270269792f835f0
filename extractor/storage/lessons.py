from extractor.storage.learning import LESSONS as LESSONS  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.learning import FiledLesson as FiledLesson  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.storage.learning import LessonRows as LessonRows  # MOVED  # noqa  # fmt: skip  # isort: skip
