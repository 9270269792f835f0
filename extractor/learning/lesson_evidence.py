from extractor.learning.lifecycle import follow_episodes as follow_episodes  # MOVED  # fmt: skip  # isort: skip
from extractor.learning.lifecycle import revise_lessons_citing as revise_lessons_citing  # MOVED  # fmt: skip  # isort: skip
