from extractor.learning.edits import step_text as step_text  # MOVED  # fmt: skip  # isort: skip
