"""Store preferences. Of those with one subject and context, the latest holds."""

from collections.abc import Sequence

from extractor.records.base import Link
from extractor.records.conversation import Conversation
from extractor.records.knowledge import Preference
from extractor.storage.transaction import Transaction
from extractor.text.keywords import keywords


def add_preference(transaction: Transaction, new: Preference) -> Preference:
    """The one that was stated later holds, so that importing an old log does not undo a correction."""
    transaction.preferences.lock_user(new.scope, new.user)
    for other in transaction.preferences.of_owner(new.scope, new.user):
        if other.id == new.id or other.state != "current" or _topic(other) != _topic(new):
            continue
        if (new.stated_at, new.message or 0) >= (other.stated_at, other.message or 0):
            new, other = _superseding(new, other)
        else:
            other, new = _superseding(other, new)
        transaction.preferences.put(other)
    transaction.preferences.put(new)
    return new


def replace_preferences(
    transaction: Transaction, conversation: Conversation, stated: Sequence[Preference]
) -> None:
    """What a conversation gives when it is extracted again takes the place of what it gave before."""
    before = {p.id: p for p in transaction.preferences.of_conversations([conversation.key])}
    staying = {*conversation.sealed, *(preference.id for preference in stated)}
    transaction.preferences.remove([p for p in before.values() if p.id not in staying])
    for preference in stated:
        links = before[preference.id].links if preference.id in before else []
        own_links = [link for link in links if link.source == preference.id]
        add_preference(transaction, preference.model_copy(update={"links": own_links}))


def _superseding(later: Preference, earlier: Preference) -> tuple[Preference, Preference]:
    link = Link(source=later.id, kind="supersedes", target=earlier.id)
    return (
        later.model_copy(update={"links": [*dict.fromkeys([*later.links, link])]}),
        earlier.model_copy(update={"links": [*earlier.links, link], "state": "superseded"}),
    )


def _topic(preference: Preference) -> list[set[str]]:
    return [keywords(text) or {text.lower().strip()} for text in (preference.subject, preference.context)]
