from extractor.pipeline.replacement import replace_preferences as replace_preferences  # MOVED  # fmt: skip  # isort: skip
from extractor.pipeline.replacement import add_preference as add_preference  # MOVED  # fmt: skip  # isort: skip
