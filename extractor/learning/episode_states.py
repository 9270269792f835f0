"""Approve, flag, retire and restore an episode, so that each of them can be undone exactly."""

import re
from collections.abc import Callable, Sequence

from extractor.pipeline.commit.replacement import state_reason_of_person
from extractor.records import EpisodeState, Message, StoredEpisode
from extractor.text.grounding import Facts
from extractor.text.strings import strings_in

MENDED = "A person has corrected the text that was not grounded. It waits for approval."

_UNGROUNDED = re.compile(r"Not grounded: '(.+?)' ")


def with_state(episode: StoredEpisode, wanted: EpisodeState | None, approved: bool | None) -> StoredEpisode:
    """The episode with the state and the approval that a person asked for.

    An approval or a retirement sets a flag aside in `lifted_flag`, so undoing it brings the flag back.
    Making a flagged episode `active` clears the flag for good.
    """
    if wanted is None and approved is None:
        return episode
    flag = episode.state_reason if episode.state == "flagged" else episode.lifted_flag
    is_flagged = episode.state == "flagged" or (flag is not None and not episode.approved)
    is_approved = episode.approved and not is_flagged
    if wanted == "flagged":
        flag = flag if is_flagged else state_reason_of_person("flagged")
        is_approved = False
    elif wanted == "active" and episode.state == "flagged":
        flag = None
    if approved is not None:
        is_approved = approved

    state: EpisodeState
    if (wanted or episode.state) == "retired":
        state = "retired"
        reason = episode.state_reason if episode.state == "retired" else state_reason_of_person("retired")
    elif wanted == "flagged" or (flag and not is_approved):
        state = "flagged"
        reason = flag
    else:
        state = "active"
        reason = None
    lifted_flag = None if state == "flagged" else flag
    return episode.model_copy(
        update={"state": state, "state_reason": reason, "approved": is_approved, "lifted_flag": lifted_flag}
    )


def is_retired_by_ratings(episode: StoredEpisode) -> bool:
    return episode.state == "retired" and episode.state_reason != state_reason_of_person("retired")


def with_flag_rechecked(
    episode: StoredEpisode, read_messages: Callable[[], Sequence[Message] | None]
) -> StoredEpisode:
    """After an edit, a flag for invented text names what is still invented, or says that nothing is."""
    field = "state_reason" if episode.state == "flagged" else "lifted_flag"
    invented = _UNGROUNDED.match(getattr(episode, field) or "")
    if invented is None:
        return episode
    prose = [episode.content, episode.takeaway, episode.avoid]
    if re.search(rf"(?<![^\W_]){re.escape(invented[1])}(?!\d)", "\n".join(strings_in(prose)), re.IGNORECASE):
        return episode
    flaw = None
    if messages := read_messages():
        # What a person adds needs no support in the transcript.
        flaw = Facts(messages, " ".join(episode.written_in_review)).flaw(prose, had_example=False)
    return episode.model_copy(update={field: f"Not grounded: {flaw}." if flaw else MENDED})
