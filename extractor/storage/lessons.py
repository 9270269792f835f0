from extractor.storage.learning import LESSONS as LESSONS  # MOVED  # fmt: skip  # isort: skip
from extractor.storage.learning import FiledLesson as FiledLesson  # MOVED  # fmt: skip  # isort: skip
from extractor.storage.learning import LessonRows as LessonRows  # MOVED  # fmt: skip  # isort: skip
