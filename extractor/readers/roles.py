"""The words that sources use for who is speaking."""

from extractor.readers.values import snake_case
from extractor.records import Role

_WORDS: dict[Role, str] = {
    "user": """user human customer client caller visitor end_user enduser requester lead contact guest
        consumer buyer shopper member subscriber patient student learner passenger cust usr prompter
        inbound incoming me you question
        kunde kundin cliente klant utilisateur usuario benutzer nutzer 用户 客户""",
    "assistant": """assistant ai agent bot chatbot model gpt chatgpt claude gemini bard bing copilot llm
        support operator admin staff expert advisor adviser representative rep csr teammate team helpdesk
        supervisor manager specialist associate consultant receptionist tutor teacher wizard seller
        technician doctor ivr outbound outgoing answer customer_service customer_support customer_care
        agente assistent asistente berater conseiller mitarbeiter 助手 客服""",
    "tool": "tool function observation ipython tool_result tool_response function_response function_result",
    "system": "system action developer note internal_note private_note",
}
ROLES: dict[str, Role] = {word: role for role, words in _WORDS.items() for word in words.split()}

# Inside a longer label these say too little: "Team Rocket", "A. Smith", "Lead engineer".
_ONLY_ALONE = frozenset(
    {"me", "you", "team", "lead", "note", "model", "member", "contact", "action", "claude", "bing"}
)


def role_named(label: str) -> Role | None:
    """The role that `label` is a word for, in any letter case."""
    return ROLES.get(label.lower()) or ROLES.get(snake_case(label))


def role_within(label: str) -> Role | None:
    """The role in a speaker's label, such as `Agent (Sam)`, `Customer 2` or `Customer service agent`."""
    if role := role_named(label):
        return role
    words = [word.rstrip("0123456789") for word in snake_case(label).split("_")]
    found = {ROLES[word] for word in words if word in ROLES and word not in _ONLY_ALONE}
    if "user" in found and ("assistant" in found or not {"service", "care", "success"}.isdisjoint(words)):
        return "assistant"
    return found.pop() if len(found) == 1 else None
