from extractor.pipeline.judge import with_outcome as with_outcome  # MOVED  # fmt: skip  # isort: skip
from extractor.pipeline.judge import edited_fields_of as edited_fields_of  # MOVED  # fmt: skip  # isort: skip
from extractor.pipeline.judge import general_advice as general_advice  # MOVED  # fmt: skip  # isort: skip
