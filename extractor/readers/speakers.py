"""Deciding which speakers are the user when the source gives only names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from extractor.readers.values import as_word
from extractor.records import Role

PRIVATE_NOTE = "Private note: "
GUESSED_ROLES = (
    "the speakers' roles are not stated, so they were guessed; "
    "check them with `episodes read`, and name the agent with --agent"
)
_AGENT_NOT_FOUND = "none of this conversation's speakers is named by --agent, so all were read as users"


@dataclass(frozen=True)
class Casting:
    """The role of each speaker, and a warning if that is a guess."""

    roles: dict[str, Role]
    warning: str | None


def is_named_agent(agents: Sequence[str], *labels: str | None) -> bool:
    return bool(agents) and not {as_word(agent) for agent in agents}.isdisjoint(map(as_word, labels))


def cast_speakers(
    stated: Mapping[str, Role | None],
    agents: Sequence[str],
    is_regular: Callable[[str], bool] = lambda speaker: False,
) -> Casting:
    """Give every speaker of one conversation a role. `stated` lists them in order of first appearance.

    `is_regular` tells whether a speaker takes part in other conversations too, as agents do.
    """
    roles = {speaker: role for speaker, role in stated.items() if role}
    unknown = [speaker for speaker in stated if speaker not in roles]
    has_agent = "assistant" in roles.values()
    if agents or not unknown:
        users = unknown
        is_guess = False
    elif "user" in roles.values():
        users = []
        is_guess = has_agent or len(unknown) > 1
    else:
        users = [next((speaker for speaker in unknown if not is_regular(speaker)), unknown[0])]
        is_guess = not has_agent or len(unknown) > 1
    for speaker in unknown:
        roles[speaker] = "user" if speaker in users else "assistant"
    if agents and len(unknown) > 1 and not has_agent:
        return Casting(roles, _AGENT_NOT_FOUND)
    return Casting(roles, GUESSED_ROLES if is_guess else None)
