from extractor.recall.embedding import Embedder as Embedder  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.recall.embedding import unit as unit  # MOVED  # noqa  # fmt: skip  # isort: skip
from extractor.recall.embedding import Vectors as Vectors  # MOVED  # noqa  # fmt: skip  # isort: skip
