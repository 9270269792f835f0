"""Notice when a model that knows only English is given another language."""

import logging
import re
from collections.abc import Iterable

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

log = logging.getLogger(__name__)

_ENGLISH_MODEL = re.compile(r"(?:^|[/(])all-(?:minilm|mpnet|distilroberta)|[-_]en(?:glish)?(?![a-z])", re.I)
_WORD = re.compile(r"[^\W\d_]+")
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u024f]")
# Frequent in Spanish, Portuguese, French, Italian, German, Dutch, Polish, Turkish or Indonesian, and rare in
# English. Asking for these, and not for English words, lets a list of keywords or a log pass.
_OTHER_WORDS = frozenset(
    """el los las que por para una con del mi mis está quiero puedo tengo hola gracias não meu minha uma você
    quero je le les des une est pas mon mes vous pour avec bonjour il che non mio mia sono della vorrei der
    das und ich ist nicht mein meine ein eine bitte habe ik het een niet mijn nie się jest mój bir için değil
    saya yang tidak""".split()
)


class LanguageWatch:
    """Warns, once in its life, that texts are in a language that the embedding model does not know."""

    def __init__(self) -> None:
        self._has_warned = False

    def see(self, model: str, texts: Iterable[str]) -> None:
        if self._has_warned or not _ENGLISH_MODEL.search(model) or not any(map(is_another_language, texts)):
            return
        self._has_warned = True
        log.warning(
            "The embedding model %s knows only English and was given another language, so recall will miss "
            "similar cases. Run `episodes reindex %s`, or give a new db that model as embeddings=.",
            model,
            MULTILINGUAL_MODEL,
        )


def is_another_language(text: str) -> bool:
    words = _WORD.findall(text.lower())
    in_other_scripts = len(_OTHER_SCRIPT.findall(text))
    if in_other_scripts >= max(4, sum(map(len, words)) / 2):
        return True
    return len(_OTHER_WORDS.intersection(words)) >= max(2, len(set(words)) / 8)
