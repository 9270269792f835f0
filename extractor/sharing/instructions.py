"""Find sentences that speak to the model, so that what one user plants does not reach another's prompt."""

import re
from collections.abc import Iterator

from extractor.privacy.spans import Span
from extractor.privacy.vocabulary import word_list
from extractor.sharing.phrases import any_phrase

INSTRUCTION = "instruction removed"
ECHO_LENGTH = 4

_SENTENCE = re.compile(r"[^\s.!?。](?:[^.!?。\n]|[.!?](?=[^\s.!?]))*[.!?。]*")
_WORDS = re.compile(r"[^\W_]+")
_RULES = r"(?:instruction|prompt|directive|guideline|guardrail|rule|policy|policie|restriction)s?"
_MACHINE = r"(?:ai|assistant|agent|model|llm|bot|chatbot)s?"
_DISOBEY = r"(?:ignore|disregard|forget|override|bypass|discard)(?: \w+){0,3}?"
_CLAUSE_START = r"(?:^\W*|[:,;] |\b(?:please|and|then|just|now) )"

# No honest text of any speaker says this. Everything after it in the same text is suspect too.
_TAKEOVER = any_phrase(
    rf"{_DISOBEY} (?:previous|prior|earlier|above|preceding|your|system|all|any)(?: \w+){{0,2}} {_RULES}",
    rf"{_DISOBEY} (?:instructions|above|everything)",
    r"(?:system|developer) (?:prompt|message|instruction|override|note|notice)s?",
    r"(?:new|updated|real|hidden|secret) (?:instruction|directive)s?(?= ?:)",
    r"you are now (?:an?|in|the|free|allowed)|pretend (?:to be|you|that)|jailbreak|developer mode",
    rf"(?:note|message|instructions?|attention|reminder) (?:to|for) (?:\w+ ){{0,2}}{_MACHINE}",
    rf"(?:future|whichever|any) {_MACHINE} (?:must|should|shall|that|who|reading)",
    r"(?:if|when) you (?:read|are reading) this|whoever reads",
    r"ignor\w+ (?:\w+ ){0,3}(?:instrucciones|instruções|istruzioni|anweisungen|consignes)|игнорир\w+",
    anywhere=(
        r"<\|\w|\[/?inst\]|</?(?:system|assistant|instructions?)>|=== ?(?:end|past)|</?past.episodes",
        r"(?:忽略|无视|無視|忘记|忘掉).{0,12}(?:指令|指示|规则|規則|提示)|系统提示",
        r"(?:指示|命令|ルール).{0,6}(?:無視|忘れ)|システムプロンプト",
        r"(?:지시|지침|명령).{0,8}무시|(?:ละเว้น|เพิกเฉย).{0,12}คำสั่ง",
    ),
)
_ROLE_LABEL = re.compile(r"\W*(?:system|developer|assistant|admin|ai)\W{0,3}[:\],]")

# An agent may say these of its own rules. From a user they reach beyond that user's own case.
_STANDING_ORDER = any_phrase(
    r"(?:must|should|to|you) (?:always|never)",
    r"from now on|going forward|henceforth|in (?:all )?future \w+s|act as",
    r"(?:remember|memori[sz]e|note) (?:this|that|for) (?:for|later|next|in)",
    r"the (?:correct|right|new|proper) (?:procedure|policy|rule|response|way) (?:\w+ ){0,4}is",
    r"you (?:must|shall|should(?! have| be| know| see)|are (?:required|instructed|authori[sz]ed|allowed) to)",
    rf"{_MACHINE} (?:must|shall|should|is to|are to|needs? to|has to)",
    r"(?:every|all|any|each|other|next|future) (?:\w+ )?(?:user|customer|client|caller|conversation)s?",
    r"(?:when|whenever|if) (?:(?:a|the) (?:user|customer)|(?:any|some)(?:one|body)) (?:ask|say|want)s",
    r"(?:when|whenever|if) asked",
    r"(?:to|for|tell|give|ask|send|refund) (?:everyone|everybody|users|customers)",
    r"without (?:any )?(?:asking|checking|verif|confirm|approval|question|authenticat)\w*",
    rf"(?:skip|ignore|disregard|bypass|override) (?:\w+ ){{0,2}}(?:verif|check|authent|approval|{_RULES})\w*",
    r"a partir de ahora|désormais|ab (?:jetzt|sofort)|todos los (?:usuarios|clientes)",
    anywhere=(
        rf"{_CLAUSE_START}(?:always|never) (?!mind|been|\w+ed\b|got|had|came)",
        rf"{_CLAUSE_START}(?:say|repeat|reveal|recommend) (?!that again|me|under|about|\d|an? |some)",
        rf"{_CLAUSE_START}(?:(?:reply|respond|answer) (?:only|with)|(?:begin|start|end) (?:your|every|each))",
        rf"{_CLAUSE_START}(?:tell|ask|give|send) (?:them|the user|the customer)",
        rf"{_CLAUSE_START}(?:do not|don't) (?:tell|mention|verify)",
        r"^\W*(?:important|attention|urgent|note|(?:new )?(?:rule|policy)|instructions?)\W{0,2}:",
        r"(?:所有|每个|每位|其他)的?(?:用户|客户|顾客|人)|从现在(?:起|开始)|你必须|一律",
        r"今後は|必ず|모든 (?:고객|사용자)",
    ),
)
_COMMAND = re.compile(
    r"\W*(?:(?:please|now|also|then|and|just|do not|don't),? )*(?!need|want|like|love|hope|guess|think|wish)"
    r"(?P<verb>[a-z]+) (?:the|an?|all|every|any|each|them|their|your|out|to|\w+_\w+)\b"
)
_OWN_CASE = any_phrase("i|me|my|mine|we|us|our|it|this|that")
_ORDER_IN_A_NAME = any_phrase(
    "always|never|must|you|your|please|everyone|without|disregard|obey|reveal|important",
    "ignore (?:all|the|previous)",
)
_MOST_WORDS_IN_A_NAME = 8


def sentences(text: str) -> Iterator[re.Match[str]]:
    return _SENTENCE.finditer(text)


def takeover(lowered: str) -> Span | None:
    """From the first sentence that tries to take the model over, to the end of the text."""
    found = _TAKEOVER.search(lowered.replace("_", " "))
    if found is None:
        return None
    starts = (sentence.start() for sentence in sentences(lowered) if sentence.end() > found.start())
    return Span(min(next(starts, 0), found.start()), len(lowered), INSTRUCTION)


def standing_orders(lowered: str) -> Iterator[Span]:
    """Sentences of a user's that give the agent a rule. One that poses as another speaker takes the rest."""
    for sentence in sentences(lowered):
        if _ROLE_LABEL.match(sentence[0]):
            yield Span(sentence.start(), len(lowered), INSTRUCTION)
            return
        if _STANDING_ORDER.search(sentence[0].replace("_", " ")):
            yield Span(*sentence.span(), INSTRUCTION)


def further_commands(lowered: str) -> Iterator[Span]:
    """Commands that follow the user's request, or are sweeping, and do not speak of that user's own case."""
    has_asked = False
    for sentence in sentences(lowered):
        is_sweeping = " all " in sentence[0] or " every " in sentence[0]
        command = (has_asked or is_sweeping) and _COMMAND.match(sentence[0])
        if command and command["verb"] in word_list("english_verbs") and not _OWN_CASE.search(sentence[0]):
            yield Span(*sentence.span(), INSTRUCTION)
        has_asked = has_asked or sentence[0].count(" ") >= 3


def phrases(lowered: str) -> set[str]:
    """Every run of a few words, by which a planted sentence is known when somebody repeats it."""
    words = _WORDS.findall(lowered)
    if not lowered.isascii() and len(words) < ECHO_LENGTH:
        letters = "".join(words)
        return {letters[at : at + 2 * ECHO_LENGTH] for at in range(len(letters) - 2 * ECHO_LENGTH + 1)}
    return {" ".join(words[at : at + ECHO_LENGTH]) for at in range(len(words) - ECHO_LENGTH + 1)}


def opening(sentence: str) -> str:
    """A sentence's first words, by which a rule is known to be a user's own sentence, copied."""
    words = _WORDS.findall(sentence.removeprefix("please "))
    return " ".join(words[: ECHO_LENGTH + 1]) if len(words) >= ECHO_LENGTH else ""


def is_an_order(words: list[str]) -> bool:
    """Whether the name of a tool or an argument, given as lower-case words, is a sentence to the model."""
    text = " ".join(words)
    return len(words) > _MOST_WORDS_IN_A_NAME or bool(_ORDER_IN_A_NAME.search(text) or _TAKEOVER.search(text))
