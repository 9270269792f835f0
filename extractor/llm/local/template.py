from extractor.llm.local.chat import CHAT_WITHOUT_THINKING as CHAT_WITHOUT_THINKING  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.llm.local.chat import template_for as template_for  # MOVED  # noqa  # fmt: skip  # isort: skip
