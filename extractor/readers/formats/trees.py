"""A chat that keeps every edit and retry is a tree of messages. Only its last branch was the conversation."""

from collections import defaultdict
from typing import Any

from extractor.readers.envelopes import is_message, message_fields, speaker_label, stated_role
from extractor.readers.values import Fields, as_fields, as_list, as_name, dig, first

_ID_KEYS = ("id", "messageId", "message_id", "uuid")
_PARENT_KEYS = (
    *("parentMessageId", "parent_message_id", "parent_message_uuid"),
    *("parentId", "parent_id", "parentUuid", "parent"),
)
_LEAF_KEYS = ("current_node", "current_id", "current_message_id", "current_leaf_message_uuid", "head_id")


def last_branch(items: list[Any], conversation: Fields) -> list[Any]:
    """The messages that lead to the stated or the last one. A list that is no tree is returned as it is."""
    if any(_nested_in(item) for item in items):
        return _last_nested_branch(items)
    if not any(key in as_fields(item) for item in items[:3] for key in _PARENT_KEYS):
        return items
    nodes = {as_name(first(as_fields(item), *_ID_KEYS)): item for item in items}
    parents = {key: as_name(first(as_fields(item), *_PARENT_KEYS)) for key, item in nodes.items()}
    if None in nodes or len(nodes) < len(items) or not _has_alternatives(nodes, parents):
        return items
    stated = as_name(first(conversation, *_LEAF_KEYS))
    inner = set(parents.values())
    current = stated if stated in nodes else next((key for key in reversed(nodes) if key not in inner), None)
    branch: dict[str | None, Any] = {}
    while current in nodes and current not in branch:
        branch[current] = nodes[current]
        current = parents[current]
    # The results of parallel calls are siblings without being alternatives.
    results = defaultdict(list)
    for key, item in nodes.items():
        if key not in branch and _side(item) == "tool":
            results[parents[key]].append(item)
    return [item for key in reversed(branch) for item in (branch[key], *results[key])] or items


def _has_alternatives(nodes: dict[str | None, Any], parents: dict[str | None, str | None]) -> bool:
    """Replies to one message by both sides are a thread, as in a forum, and all of them were said."""
    siblings = defaultdict(list)
    for key, parent in parents.items():
        if (side := _side(nodes[key])) != "tool":
            siblings[parent].append(side)
    roots = siblings.keys() - nodes.keys()
    is_linked = len(roots) == 1 and len(siblings) > 1
    is_one_sided = all(len(set(sides)) == 1 for sides in siblings.values())
    return is_linked and is_one_sided and any(len(sides) > 1 for sides in siblings.values())


def _side(item: object) -> str | None:
    fields = message_fields(item)
    return stated_role(fields) or speaker_label(fields)


def _nested_in(item: object) -> list[Any]:
    children = as_list(dig(item, "children"))
    return children if children and isinstance(children[-1], dict) and _is_node(children[-1]) else []


def _is_node(child: Fields) -> bool:
    return is_message(child) or "children" in child


def _last_nested_branch(roots: list[Any]) -> list[Any]:
    """Each message lists its replies in `children`. Top-level messages by one side are alternatives too."""
    branch = []
    for root in roots[-1:] if len(set(map(_side, roots))) == 1 else roots:
        level = [root]
        while level:
            branch.append({**level[-1], "children": None} if _nested_in(level[-1]) else level[-1])
            level = _nested_in(level[-1])
    return branch
