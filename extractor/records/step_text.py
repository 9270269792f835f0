from extractor.learning.edits import step_text as step_text  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.learning.edits import corrected_steps as corrected_steps  # MOVED  # noqa  # fmt: skip  # isort: skip
