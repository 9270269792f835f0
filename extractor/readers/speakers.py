"""Who is speaking: the words that sources use for roles, and a guess where they give only names."""

from collections.abc import Callable, Mapping, Sequence

from extractor.readers.values import as_word, snake_case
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

PRIVATE_NOTE = "Private note: "
GUESSED_ROLES = (
    "the speakers' roles are not stated, so they were guessed; "
    "check them with `episodes read`, and name the agent with --agent"
)
_AGENT_NOT_FOUND = "none of this conversation's speakers is named by --agent, so all were read as users"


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


def is_named_agent(agents: Sequence[str], *labels: str | None) -> bool:
    return bool(agents) and not {as_word(agent) for agent in agents}.isdisjoint(map(as_word, labels))


def cast_speakers(
    stated: Mapping[str, Role | None],
    agents: Sequence[str],
    is_regular: Callable[[str], bool] = lambda speaker: False,
) -> tuple[dict[str, Role], str | None]:
    """The role of each speaker, and a warning if that is a guess. `stated` lists them as they appear.

    `is_regular` tells whether a speaker takes part in other conversations too, as agents do.
    """
    roles = {speaker: role for speaker, role in stated.items() if role}
    unknown = [speaker for speaker in stated if speaker not in roles]
    has_agent = "assistant" in roles.values()
    if agents or not unknown:
        is_missing = len(unknown) > 1 and not has_agent
        return roles | dict.fromkeys(unknown, "user"), _AGENT_NOT_FOUND if is_missing else None
    has_user = "user" in roles.values()
    roles |= dict.fromkeys(unknown, "assistant")
    if not has_user:
        roles[next((speaker for speaker in unknown if not is_regular(speaker)), unknown[0])] = "user"
    # One name beside one stated side can only be the other side.
    is_guess = len(unknown) > 1 or has_user == has_agent
    return roles, GUESSED_ROLES if is_guess else None
