from extractor.learning.lifecycle import revise_lessons_citing as revise_lessons_citing  # MOVED  # fmt: skip  # isort: skip
