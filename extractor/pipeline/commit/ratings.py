"""An episode's usefulness: how the conversations that showed it went."""

from collections.abc import Sequence

from extractor.records import StoredEpisode
from extractor.records.conversation import Conversation

# Two imagined neutral uses keep a single verdict from deciding.
PRIOR_USES = 2
RETIRE_AFTER_FAILURES = 5
RETIRE_BELOW = -0.5


def verdict_of(conversation: Conversation, episodes: Sequence[StoredEpisode]) -> bool | None:
    """Whether what was shown in a conversation helped, going by how it ended. None if that is mixed."""
    outcomes = {conversation.outcome} if conversation.outcome else {e.outcome for e in episodes} - {"unknown"}
    if outcomes == {"success"}:
        return True
    # A refusal that the rules required says nothing against the examples that came before it.
    is_limit = bool(episodes) and all(episode.purpose == "limit" for episode in episodes)
    return False if outcomes == {"failure"} and not is_limit else None


def recounted(episode: StoredEpisode, good: int, bad: int, pardoned: int) -> StoredEpisode:
    usefulness = (good - bad) / (good + bad + PRIOR_USES)
    if usefulness == episode.usefulness:
        return episode
    values: dict[str, object] = {"usefulness": usefulness}
    keeps_failing = bad - pardoned >= RETIRE_AFTER_FAILURES and usefulness <= RETIRE_BELOW
    if episode.state == "active" and keeps_failing:
        reason = f"It came before a failure in {bad} of the {good + bad} conversations that showed it."
        values |= {"state": "retired", "state_reason": reason}
    return episode.model_copy(update=values)
