from extractor.records.episode import joined_steps as joined_steps  # MOVED  # fmt: skip  # isort: skip
