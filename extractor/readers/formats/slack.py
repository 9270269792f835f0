"""Slack's workspace export and API pages."""

import re
from collections.abc import Iterator
from xml.sax.saxutils import unescape

from extractor.readers.accounting import Doubt, Item, Origin, holds_speech, reported, unknown_kind
from extractor.readers.content import with_files
from extractor.readers.conversation import assemble
from extractor.readers.formats import UNNAMED, JsonReader, JsonRecord, Spool
from extractor.readers.messages import updated
from extractor.readers.options import ReadOptions
from extractor.readers.speakers import cast_speakers, is_named_agent
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_text, objects, pick
from extractor.records import Message, Role

_STAMP = re.compile(r"\d{9,11}\.\d{1,6}")
_POSTS = frozenset({"", "bot_message", "thread_broadcast", "reply_broadcast", "file_share", "me_message"})
_NOTICES = (
    *("channel_", "group_", "message_", "bot_", "app_", "huddle_", "reminder_", "assistant_app_thread"),
    *("pinned_item", "unpinned_item", "tombstone", "joiner_notification", "slackbot_response"),
)


class SlackReader(JsonReader):
    """Each thread is a conversation, across files. A file's messages outside threads make one more."""

    name = "slack"
    takes_messages = True

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._posts = Spool[tuple[Origin, str, Message]]()
        """Each thread's posts, with the ids of their authors."""

    def recognises(self, fields: Fields) -> bool:
        post = next(iter(objects(fields.get("messages"))), fields)
        has_author = any(key in post for key in ("user", "bot_id", "subtype"))
        return has_author and isinstance(post.get("ts"), str) and bool(_STAMP.fullmatch(post["ts"]))

    def add(self, record: JsonRecord) -> None:
        for post in objects(record.fields.get("messages")) or [record.fields]:
            subtype = as_text(post.get("subtype"))
            if subtype in _POSTS:
                self._add_post(post, record)
            elif not subtype.startswith(_NOTICES) and holds_speech(post):
                record.doubt(unknown_kind("message", subtype))

    def finish(self) -> Iterator[Item]:
        for key, (origin, _, _) in self._posts.groups():
            yield from reported(origin, self._conversation, key, origin)

    def _add_post(self, post: Fields, record: JsonRecord) -> None:
        # An app may say everything in its blocks or attachments.
        in_blocks = _texts_in([post.get("blocks"), post.get("attachments")])
        text = unescape(as_text(post.get("text")) or "\n".join(in_blocks)).strip()
        author = as_name(pick(post, "user", "bot_id", "username")) or ""
        name = pick(post, "user_profile.real_name", "user_profile.name", "username", "bot_profile.name")
        # Until the whole thread is known, only an app is the agent.
        role: Role = "assistant" if post.get("bot_id") or post.get("subtype") == "bot_message" else "user"
        message = record.post(post, role, with_files(text, post.get("files")), name or author)
        record.account_for(post, [message], "text", "blocks", "root", "user_profile", "bot_profile")
        if message.content:
            key = as_name(post.get("thread_ts")) or f"{UNNAMED}{record.origin.file}"
            self._posts.add(key, (record.origin, author, message))

    def _conversation(self, key: str, origin: Origin) -> Iterator[Item]:
        by_stamp = {post.id or "": (author, post) for _, author, post in self._posts.all(key)}
        posts = [by_stamp[stamp] for stamp in sorted(by_stamp)]
        agents = self.options.agents
        named = {author for author, post in posts if is_named_agent(agents, author, post.name)}
        staff = named if agents else {author for author, post in posts if post.role == "assistant"}
        other: Role | None = "user" if staff else None
        stated = {author: "assistant" if author in staff else other for author, _ in posts}
        roles, warning = cast_speakers(stated, agents)
        if warning:
            yield Doubt(origin, warning)
        yield assemble(
            [updated(post, role=roles[author]) for author, post in posts],
            id=min(by_stamp) if key.startswith(UNNAMED) else key,
            user=next((author for author, role in roles.items() if role == "user"), None),
        )


def _texts_in(value: object) -> Iterator[str]:
    for member in as_list(value):
        yield from _texts_in(member)
    for key, member in as_fields(value).items():
        if key in ("pretext", "title", "text", "value") and isinstance(member, str):
            yield member
        elif key != "accessory":
            yield from _texts_in(member)
