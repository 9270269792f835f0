"""What every way of sharing starts from: an episode without its owner and without any of its texts."""

from typing import Any, TypeVar

from extractor.records import StoredEpisode
from extractor.records.episode import Account

AnyEpisode = TypeVar("AnyEpisode", bound=StoredEpisode)

# Every other field of a copy has its default, so a field that is added later cannot leak by being overlooked.
_IMPERSONAL_FIELDS = """
id conversation_id scope kind outcome outcome_source conduct unaided_outcome told_outcome thoughts_source
first_message last_message state approved edited edited_fields usefulness occurred_at recorded_at model recipe
score why
""".split()


def copy_with(episode: AnyEpisode, **texts: Any) -> AnyEpisode:
    """The episode with these texts and no others. It has no owner, so it may be shown to anybody."""
    fields = vars(episode)
    kept = {name: fields[name] for name in _IMPERSONAL_FIELDS if name in fields}
    if episode.overruled:
        kept["overruled"] = Account(outcome=episode.overruled.outcome, conduct=episode.overruled.conduct)
    return type(episode)(**kept, **texts)
