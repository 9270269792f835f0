"""After an action, the next page names what was done and offers to undo it.

The address carries only keys and an id, and the record must really be in that state. So a link cannot put
its own words on the page, and a notice cannot claim what did not happen.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from extractor.errors import NotFoundError
from extractor.records import StoredEpisode
from extractor.records.base import digest, storable
from extractor.records.knowledge import Lesson
from extractor.web.caller import Caller
from extractor.web.rendering import link

_GENERAL = {
    "forgotten": "The conversation is forgotten, with its episodes.",
    "gone": "That episode is gone already.",
    "retried": "Trying again now.",
    "limited": "Recall now uses only what is approved.",
    "opened": "Recall now uses every active episode.",
    "shared": "The way of sharing is saved.",
}
_MASKED = "Personal details in it were masked, as in [EMAIL_1]."


@dataclass(frozen=True)
class Notice:
    """A line such as: Retired “My parcel is late.” It is out of recall."""

    done: str
    subject: str = ""
    remark: str = ""
    undo: str | None = None
    """The address to post to in order to undo the action."""


def fingerprint(episode: StoredEpisode) -> str:
    """A hash of what the page shows. A form sends it, so that nobody approves what they have not seen."""
    seen = {"content", "takeaway", "avoid", "steps", "outcome", "tags"}
    return digest(episode.model_dump(mode="json", include=seen))


def notice_for(caller: Caller, query: Mapping[str, str]) -> Notice | None:
    done = query.get("done", "")
    name = storable(query.get("of", ""))
    if not name:
        return Notice(_GENERAL[done]) if done in _GENERAL else None
    try:
        if name.startswith("l-"):
            return _of_lesson(done, caller.lesson(name))
        return _of_episode(done, caller.episode(name), is_masked="masked" in query)
    except NotFoundError:
        return None


def _of_episode(done: str, episode: StoredEpisode, *, is_masked: bool) -> Notice | None:
    def notice(verb: str, remark: str = "", undo: str | None = None) -> Notice:
        return Notice(verb, episode.situation, remark, undo and link("episodes", episode.id, undo))

    match done, episode.state:
        case "approved", "active" if episode.approved:
            return notice("Approved", undo="unapprove")
        case "unapproved", _ if not episode.approved:
            return notice("Took back the approval of")
        case "retired", "retired":
            return notice("Retired", "It is out of recall.", undo="restore")
        case "restored", "active":
            return notice("Restored", undo="retire")
        case "restored", "flagged":
            return notice("Restored", "It is flagged as before, and waits for review.", undo="retire")
        case "corrected", _:
            return notice(f"Set the outcome to {episode.outcome} for")
        case "edited", _:
            return notice("Saved", _MASKED if is_masked else "")
    return None


def _of_lesson(done: str, lesson: Lesson) -> Notice | None:
    def notice(verb: str, remark: str = "", undo: str | None = None) -> Notice:
        return Notice(verb, lesson.applies_when, remark, undo and link("lessons", lesson.id, undo))

    if done == "verified" and lesson.state == "verified":
        return notice("Verified the lesson", undo="unverify")
    if done == "unverified" and lesson.awaits_review:
        return notice("Took back the verification of")
    if done == "withdrawn" and lesson.is_withdrawn_by_person:
        return notice("Withdrew the lesson", "It is out of recall.", undo="restore")
    if done == "restored" and not lesson.is_withdrawn_by_person:
        return notice("Restored the lesson", lesson.state_reason or "")
    return None
