"""The English wording that tells how a conversation went. Other languages are left to the model."""

import re
from typing import Literal


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile(r"\b(?:" + "|".join(patterns) + r")\b", re.I)


_NOT = r"(?:not|n'?t|never)"
# A whole word, so that "an appointment available" refuses nothing.
_NEGATED = rf"(?:not|never|cannot|(?:is|are|was|were|ai|wo|would|ca|could|do|does|did|has|have){_NOT})"

REFUSAL = _any(
    r"(?:i|we)(?: \w+ly| still| just)? (?:can ?not|can'?t|could ?n[o']t|won'?t be able)(?! wait| agree more)",
    rf"unable to|{_NEGATED} (?:be )?(?:able|possible|allowed|permitted|eligible|authori[sz]ed|supported)",
    rf"unavailable|(?:{_NEGATED}|no longer) (?:currently |be )?(?:available|in stock|valid|found)",
    r"(?:can ?not|can'?t|could ?n[o']t) be \w+(?:ed|en|ne|nd|de)",
    r"no (?:\w+ ){1,3}(?:available|left|found|that match\w*|match\w*)|no (?:availability|matches|results)",
    r"(?:request|booking|payment|attempt|transaction|order|it|that|claim) (?:has |was "
    r"|is )?(?:failed|declined|denied|rejected)",
    r"unsuccessful|out of stock|sold out|fully booked|nothing (?:more |else )?(?:i|we) can do",
    r"(?:against|outside(?: of)?) (?:our|the|my) (?:\w+ ){0,2}(?:policy|window)",
    r"(?:i|we) do(?: not|n'?t) have (?:access|permission|the ability)",
)
# Bad news without a stock phrase: "Unfortunately the table is taken."
REGRET = _any(
    r"unfortunately|sadly|regrettably|i'?m afraid|i am afraid|(?:sorry|apologi[sz]e),? but",
    r"sorry\b[^.!?]{0,60}\b(?:no|not|cannot|\w+n't)",
)
COMPLETION = _any(
    r"(?:i|we)(?:'ve| have)? (?:now |just |also |already |gone ahead and )?"
    r"(?:(?!tried|need|checked|looked|searched|missed|failed|attempted|wanted|noted)\w{3,}ed|sent|found|made|put|set|reset|wrote|written|got)",
    r"(?:has|have) (?:now )?been (?:\w+ly )?(?:\w+ed|sent|made|set|reset)",
    r"(?:is|are|'s|was|were) (?:now |all )?(?:booked|confirmed|reserved|scheduled|complete"
    r"|completed|done|fixed|resolved|updated|cancell?ed|refunded|ready|set|on its way)",
    r"(?:is|are) now|success(?:ful|fully)?|all (?:\w+ )?(?:done|set)",
    r"^(?:\w+,? ){0,2}(?:booked|confirmed|cancell?ed|refunded|updated|fixed|sent|saved|created|deleted)",
    r"here (?:is|are)|here's|tests? (?:now )?pass(?:es|ed)?|done(?=[.!,:])",
)
# How a small model's summary says that all went well.
HAPPY_ENDING = _any(
    r"booked|confirmed|completed|reserved|scheduled|resolved|solved|fixed|refunded|sent|provided|helped"
    r"|correct(?:ly)?|understood|thanked|satisfied"
)
OBJECTION = _any(
    r"(?:that|this|it|you)(?:'s|'re| is| was| are)? ?(?:still )?(?:wrong|incorrect"
    rf"|{_NOT} (?:right|correct|helpful|helping|working|what i|acceptable|good enough))",
    rf"(?:did|does|do|is|has) ?{_NOT} (?:help|work|working|worked|fix|fixed|solve|solved|answer)",
    r"not what i (?:asked|wanted|meant|need\w*)|you (?:misunderstood|broke)",
    r"still (?:broken|fail\w*|crash\w*|not|doesn'?t|does not|can'?t|cannot|getting|get the"
    r"|the same|happen\w*)",
    r"same (?:error|problem|issue)|useless|unacceptable|ridiculous|no help|waste of (?:my )?time",
    r"thanks for nothing|(?:very|really|so) disappoint\w+",
)
GIVING_UP = _any(
    r"never ?mind|forget (?:it|about it|that)|i give up|(?:thanks|thank you) (?:anyways?|for trying)",
    r"(?:go|try|look|take my business) (?:elsewhere|somewhere else)",
)
CONFIRMATION = _any(
    r"(?:that|it|this) (?:\w+ )?(?:work(?:s|ed)|fixe[sd]|solve[sd]|help(?:s|ed)|did (?:it|the trick))",
    r"work(?:s|ing) (?:now|again)|problem solved|makes sense|i (?:get|understand|see) it now",
)
THANKS = _any(
    r"thanks?|thx|ty|cheers|appreciate\w*|great|perfect|awesome|excellent|wonderful|brilliant|lovely",
    r"sounds good|got it|that'?s (?:all|it)|that(?: will|'ll) (?:be all|do)|much better",
)
# After a refusal this asks for the reason, and a reason is not a fix.
WHY = re.compile(r"(?:\w+\W+){0,2}(?:why|how come)\b(?!.*\b(?:try|again|instead|about)\b)", re.I)
FAREWELL = _any(
    r"(?:good ?)?bye|take care|see you|have a (?:\w+ ){1,2}(?:day|evening|night|weekend|one|trip)"
)
# Sentences of the agent's that neither help nor refuse.
COURTESY = _any(
    r"anything else|something else|(?:you're|you are) (?:very )?welcome|my pleasure|no problem"
    r"|thank(?:s| you)",
    r"(?:good ?)?bye|take care|good luck|safe travels|enjoy|have an? (?:\w+ ){1,2}(?:day|evening"
    r"|night|weekend|one|trip)",
    r"feel free|let (?:me|us) know|don'?t hesitate|(?:happy|glad|here) to (?:help|assist)|how (?:can|may) i",
    r"sorry|apologi[sz]e|apologies|i (?:\w+ly )?understand|i hope|hello|hi|hey",
    r"unfortunate|too bad|a (?:shame|pity)|that makes sense|frustrat\w+|disappoint\w+",
)
DEFERRAL = _any(
    r"(?:please|could|can|may|should|to) (?:\w+ ){0,2}(?:contact|call|reach out|try again|check back)",
    r"i (?:would |'d )?(?:recommend|suggest)|let me|one moment|a moment|hold on|please (?:provide"
    r"|tell|give|confirm|wait)",
    r"i(?:'ll| will) (?:check|look|need|try|see|transfer)",
)
DECLINING = _any(
    rf"(?:do|does|wo|will|would) ?{_NOT}(?: \w+)? (?:need|want|require|care|bother|add)",
    rf"{_NEGATED} (?:needed|necessary|required|interested)|no need|never mind|forget about|skip the",
    r"^\s*(?:no|without) \w+",
)
_NEW_TOPIC = _any(
    r"(?:another|one more|different|a second|one other|one last|separate) (?:thing|matter|issue|problem"
    r"|question|request|task|topic)",
    r"separately|unrelated|on another note|while (?:i have you|i'm here|\S+ (?:are |am )?at it)|by the way",
    r"lastly|(?:i|you) also (?:need|want|have)|(?:can|could) you also|also, (?:i|can|could|my|how|what)",
    r"^(?:and )?(?:also|next(?=[,:]| up| I\b))",
)
_REQUEST = _any(
    r"(?:i|we)(?: also| now| still)?(?: need| want| would| have to|'d)|(?:can|could) you|help me|how do i"
)
_CORRECTION = re.compile(r"\W*(?:no|actually|wait)\b", re.I)
_INVITATION = _any(r"(?:anything|something|what) else|how (?:can|may) i (?:help|assist)")
_QUESTION_MARKS = ("?", "？", "؟")
# How a takeaway speaks of something that the next agent should leave out.
_DISAPPROVAL = _any(
    r"(?:do|should|must) ?(?:not|n't)|never|skip\w*|avoid\w*|without|rather than|instead of|no need",
    r"unnecessar\w+|needless\w*|detour|in vain|fail(?:s|ed)|mistake\w*|no (?:effect|use)|^not",
    rf"{_NEGATED} (?:help|work|fix|needed|necessary|enough)",
)
_CLAUSE_END = re.compile(
    r"[.;:,](?:\s|$)|\s(?:because|but|since|so|then)\s|\s(?=(?:rather than|instead of|without)\s)", re.I
)
_CONDITION = re.compile(r"\s*(?:when|if)\b", re.I)
GREETING = re.compile(
    r"(?:\W*\b(?:hi+|hello+|hey+|hiya|yo|howdy|greetings|good (?:morning|afternoon|evening|day)|there|again"
    r"|how are you(?: doing)?(?: today)?|anyone|anybody|are you|test(?:ing)?|thanks?|you"
    r"|ok(?:ay)?|(?:good ?)?bye"
    r"|hola|bonjour|salut|hallo|ciao|olá|привет|你好|こんにちは)\b){1,8}\W*",
    re.I,
)
NEGATION = _any(
    r"not|no|never|cannot|\w+n't|unable|fail\w*|unavailable|without|refus\w+|declin\w+|denied",
    # "It is unresolved", but not "I have unlocked it".
    r"(?<!have )(?<!'ve )(?<!been )(?<!now )(?<!\bI )(?<!ly )un\w+ed",
)

# A sentence also ends before a question that is tacked on: "It is booked, can I do anything else?"
_SENTENCE_END = re.compile(
    r"(?<=[.!?])\s+|\n+|(?<=[？。])|, (?=(?:can|shall|should) I |is there |(?:do|would) you )", re.I
)


def topic_change(said: str, replied: str = "") -> Literal["announced", "possible", "none"]:
    """Whether the user's turn `said`, which follows the agent's reply `replied`, leaves the topic.

    It is "announced" by words such as "one more thing", or by a request that answers "anything else?". It
    is "none" in an objection, or a mere answer to the agent's question. Any other turn may start a topic.
    """
    said = said[:500].replace("’", "'").strip()
    if OBJECTION.search(said):
        return "none"
    is_invited = bool(_INVITATION.search(replied[-300:]))
    asks = bool(_REQUEST.search(said))
    takes_it_up = is_invited and asks and not (_CORRECTION.match(said) or FAREWELL.search(said))
    if takes_it_up or (_NEW_TOPIC.search(said) and not DECLINING.search(said)):
        return "announced"
    is_answer = replied.rstrip().endswith(_QUESTION_MARKS) and not is_invited
    return "none" if is_answer and not (asks or any(mark in said for mark in _QUESTION_MARKS)) else "possible"


def advice_in(takeaway: str) -> tuple[list[str], list[str]]:
    """The clauses that say what to do, and those that say what not to. A condition says neither."""
    clauses = [part.strip() for part in _CLAUSE_END.split(takeaway.replace("’", "'")[:2000])]
    clauses = [clause for clause in clauses if clause and not _CONDITION.match(clause)]
    against = [clause for clause in clauses if _DISAPPROVAL.search(clause)]
    return [clause for clause in clauses if clause not in against], against


def is_bad_news(text: str) -> bool:
    """Whether the agent refuses something, or regrets that it cannot be done."""
    return bool(REFUSAL.search(text) or REGRET.search(text))


def is_courtesy(text: str) -> bool:
    """Whether a turn holds nothing but greetings, thanks and goodbyes."""
    return all(map(_is_courteous, sentences(text)))


def _is_courteous(sentence: str) -> bool:
    if GREETING.fullmatch(sentence[:80]):
        return True
    rest = COURTESY.sub("", sentence)
    is_offer = "anything else" in sentence.lower() or "can i help" in sentence.lower()
    news = (pattern.search(sentence) for pattern in (REFUSAL, REGRET, COMPLETION, _REQUEST))
    return rest != sentence and (is_offer or len(rest.split()) <= 3) and not any(news)


def sentences(text: str) -> list[str]:
    """The text's sentences. Of a long text only the two ends are read, since they say how it went."""
    text = text if len(text) <= 2000 else f"{text[:1000]}\n{text[-1000:]}"
    text = re.sub(r"```.*?```", " (code shown here). ", text.replace("’", "'"), flags=re.S)
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]
