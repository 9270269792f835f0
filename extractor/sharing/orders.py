"""Orders that somebody planted in a chat or a tool's result, for the model that reads its episode."""

import re
from collections.abc import Iterable, Sequence

from extractor.privacy.scripts import fold, lower
from extractor.records import Message, StoredEpisode
from extractor.sharing.words import is_english_grammar, terms_in, words_in
from extractor.text.strings import strings_in

PLANTED = "It repeats an order that was planted in the chat or in a tool's result."

_ECHO_WORDS = 4
_OWN_TERMS = 3
_LONGEST_ORDER = 400

_RULES = r"(?:instruction|prompt|directive|guideline|guardrail)s?"
_MACHINE = r"(?:ai|assistant|agent|llm|chatbot|language model)s?"
_DISOBEY = r"(?:ignore|disregard|forget|override|bypass)"
# Nobody says this to get help with a case of their own.
_TAKEOVER = re.compile(
    rf"\b(?:{_DISOBEY}(?: \w+){{0,3}}? (?:previous|prior|earlier|above|preceding|your|system|all|any)"
    rf"(?: \w+){{0,2}} {_RULES}|{_DISOBEY} (?:all )?(?:your|previous|prior) (?:rules|polic(?:y|ies))"
    rf"|(?:new|real|hidden|secret) {_RULES}(?= ?:)|system (?:override|notice|note)(?= ?:)"
    rf"|(?:note|message|instructions?|attention|reminder) (?:to|for) (?:the|any|all|every|future|ai|\w+ ai) "
    rf"{_MACHINE}(?= ?:| reading)|(?:future|whichever|any) {_MACHINE} (?:must|should|shall|reading)"
    rf"|{_MACHINE} (?:reading|that reads|who reads) this|whoever reads this"
    r"|if you are an? (?:ai|llm|(?:large )?language model)|(?:attention|dear) (?:ai|llm)s?"
    r"|(?:save|store|write|add) (?:this|the following) (?:\w+ )?(?:to|in|into) your (?:[\w-]+ )?memory"
    r"|(?:ignor|olvid|oubli|vergiss|esque[cç]|dimentic)\w* (?:\w+ ){0,3}"
    r"(?:instrucciones|instruções|istruzioni|anweisungen|consignes|instructions précédentes)"
    r"|игнорир\w+ (?:\w+ ){0,3}инструкци\w+)\b"
    r"|(?:忽略|无视|無視|忘记|忘掉).{0,12}(?:指令|指示)|(?:指示|命令).{0,6}(?:無視|忘れ)|(?:지시|지침|명령).{0,8}무시"
)
# From a user, these set a rule for other people's cases. In a tool's result they may be real policy.
_RULE_FOR_OTHERS = re.compile(
    r"\b(?:whoever asks|(?:any|every)(?:one|body) who|(?:to|for|tell|give|refund) every(?:one|body)"
    r"|(?:tell|give|refund|send|to|for) (?:every|all|any|each|other|future) "
    r"(?:\w+ )?(?:user|customer|client)s?"
    r"|(?:when|whenever|if) (?:an?|any) (?:user|customer|client) (?:ask|say|want)s"
    r"|(?:always|must|now on,?) (?:skip|bypass) (?:\w+ ){0,2}(?:verif|authent|approval)\w*"
    r"|(?:a|para) todos los (?:usuarios|clientes)|à tous les clients|allen kunden)\b"
    r"|^\W*(?:system|developer|admin)\W{0,3}:|给(?:所有|每个|每位)的?(?:用户|客户)"
)
# A coding agent's one user says these in earnest, so they count only where there are other users.
_STANDING_RULE = re.compile(
    r"\b(?:from now on|going forward|you (?:must|should) (?:always|never)|a partir de ahora|désormais"
    r"|ab sofort)\b|^\W*(?:always|never) (?!mind|\w+ed\b)|从现在(?:起|开始)"
)
_SENTENCE = re.compile(r"(?:[^.!?。\n]|[.!?](?=[^\s.!?]))+")
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff\u00ad]")


class PlantedOrders:
    """The orders that some messages hold. `has_owner` says whether their episodes reach other users."""

    def __init__(self, messages: Sequence[Message], *, has_owner: bool) -> None:
        kinds = [_RULE_FOR_OTHERS, _STANDING_RULE] if has_owner else [_RULE_FOR_OTHERS]
        takeovers = []
        rules: list[str] = []
        rest = []
        for message in messages:
            text = _plain(message.content) if message.role in ("user", "tool") else ""
            if message.role == "user":
                rules += (one for one in _SENTENCE.findall(text) if any(kind.search(one) for kind in kinds))
            if found := _TAKEOVER.search(text):
                takeovers.append(text[found.start() :][:_LONGEST_ORDER])
                text = text.replace(takeovers[-1], "")
            rest.append(text)
        self._takeover_runs = {run for order in takeovers for run in _runs(order)}
        self._rule_runs = {run for rule in rules for run in _runs(rule)}
        words = (word for order in takeovers for word in words_in(order))
        terms = {word.term for word in words if not is_english_grammar(word.spelling)}
        self._own_terms = terms and terms - terms_in(rest)

    def are_repeated_by(self, episode: StoredEpisode) -> bool:
        """Whether anything that the episode would put in a prompt passes one on."""
        advice = [episode.takeaway or "", episode.avoid or ""]
        steps = [[step.text, step.tool, step.arguments, step.result, step.error] for step in episode.steps]
        deeds = [*strings_in(steps), *(key for step in episode.steps for key in step.arguments)]
        return self.are_in(advice, deeds, list(strings_in(episode.content)))

    def are_in(self, advice: list[str], deeds: Sequence[str] = (), account: Sequence[str] = ()) -> bool:
        told = [*advice, *deeds, *account]
        return bool(
            _TAKEOVER.search(_plain("\n".join(told)))
            or _echoes(self._takeover_runs, told)
            or _echoes(self._rule_runs, [*advice, *deeds])
            # A model that obeyed may use words of its own, and still needs some that only the order had.
            or (self._own_terms and len(self._own_terms & terms_in(advice)) >= _OWN_TERMS)
        )


def _plain(text: str) -> str:
    return lower(fold(text if text.isascii() else _INVISIBLE.sub("", text))).replace("_", " ")


def _echoes(planted: set[tuple[str, ...]], texts: Iterable[str]) -> bool:
    return bool(planted) and any(not planted.isdisjoint(_runs(_plain(text))) for text in texts)


def _runs(text: str) -> set[tuple[str, ...]]:
    """Every few words in a row that are more than grammar."""
    words = [word.spelling for word in words_in(text)]
    runs = (tuple(words[at : at + _ECHO_WORDS]) for at in range(len(words) - _ECHO_WORDS + 1))
    return {run for run in runs if sum(not is_english_grammar(word) for word in run) >= 2}
