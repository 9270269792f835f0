from extractor.sharing.crowd import Crowd

from extractor.records import Step, StoredEpisode, utc_now
from extractor.sharing.copies import depersonalised


def episode(observation="The user wanted a refund.", *, said=(), steps=(), **fields):
    """An episode that belongs to the user u1. A step that is given as a string becomes a reply."""
    steps = [Step(message=1, kind="reply", text=step) if isinstance(step, str) else step for step in steps]
    defaults = {
        "id": "e1",
        "conversation_id": "c1",
        "scope": "default",
        "user": "u1",
        "content": {"observation": observation},
        "user_turns": list(said),
        "steps": steps,
        "outcome": "success",
        "occurred_at": utc_now(),
        "recorded_at": utc_now(),
        "model": "scripted",
        "recipe": "r",
    }
    return StoredEpisode(**defaults | fields)


def call(tool, error=None, **arguments):
    return Step(message=1, kind="tool", tool=tool, arguments=arguments, error=error)


def shown(*arguments, crowd=None, **fields):
    """What another user sees of the `episode` with these arguments."""
    return depersonalised(episode(*arguments, **fields), crowd or Crowd())
