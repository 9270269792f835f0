from extractor.learning.edits import step_text as step_text  # MOVED  # noqa  # fmt: skip  # isort: skip
