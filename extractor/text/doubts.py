from extractor.text.signals import doubt_about_success as doubt_about_success  # MOVED  # fmt: skip  # isort: skip
