"""Slack's workspace export and API pages."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from extractor.readers.accounting import Doubt, Item, Origin, holds_speech, reported, unknown_kind
from extractor.readers.content import with_files
from extractor.readers.conversation import assemble, posted
from extractor.readers.formats import JsonReader, JsonRecord, Spool
from extractor.readers.options import ReadOptions
from extractor.readers.speakers import cast_speakers, is_named_agent
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_text, objects, pick, updated
from extractor.records import Message, Role

_STAMP = re.compile(r"\d{9,11}\.\d{1,6}")
_POSTS = frozenset({"", "bot_message", "thread_broadcast", "reply_broadcast", "file_share", "me_message"})
_NOTICES = (
    *("channel_", "group_", "message_", "bot_", "app_", "huddle_", "reminder_", "assistant_app_thread"),
    *("pinned_item", "unpinned_item", "tombstone", "joiner_notification", "slackbot_response"),
)
_ESCAPED = re.compile("&(?:amp|lt|gt);")


class _Post(NamedTuple):
    origin: Origin
    author: str
    is_bot: bool
    message: Message


class SlackReader(JsonReader):
    """Each thread is a conversation, across files. A file's messages outside threads make one more."""

    name = "slack"
    takes_messages = True

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._posts = Spool[_Post]()

    def recognises(self, fields: Fields) -> bool:
        post = next(iter(objects(fields.get("messages"))), fields)
        has_author = any(key in post for key in ("user", "bot_id", "subtype"))
        return has_author and isinstance(post.get("ts"), str) and bool(_STAMP.fullmatch(post["ts"]))

    def add(self, record: JsonRecord) -> Iterable[Item]:
        for post in objects(record.fields.get("messages")) or [record.fields]:
            subtype = as_text(post.get("subtype"))
            if subtype in _POSTS:
                self._add_post(post, record)
            elif not subtype.startswith(_NOTICES) and holds_speech(post):
                record.doubt(unknown_kind("message", subtype))
        return ()

    def finish(self) -> Iterator[Item]:
        for key, post in self._posts.groups():
            yield from reported(post.origin, self._conversation, key)

    def _add_post(self, post: Fields, record: JsonRecord) -> None:
        # An app may say everything in its blocks or attachments.
        in_blocks = _texts_in([post.get("blocks"), post.get("attachments")])
        text = (as_text(post.get("text")) or "\n".join(in_blocks)).strip()
        text = with_files(
            _ESCAPED.sub(lambda found: html.unescape(found[0]), text), post.get("files"), "name", "title"
        )
        author = as_name(pick(post, "user", "bot_id", "username")) or ""
        name = pick(post.get("user_profile"), "real_name", "name") or post.get("username")
        name = name or pick(post, "bot_profile.name") or author
        # The real role is set once the whole thread is known.
        message = posted("user", text, name, post.get("ts"), record.dates.parse(post.get("ts")))
        record.account_for(post, [message], "text", "blocks", "root", "user_profile", "bot_profile")
        is_bot = bool(post.get("bot_id")) or post.get("subtype") == "bot_message"
        if message.content:
            key = as_name(post.get("thread_ts")) or f"file {record.origin.file}"
            self._posts.add(key, _Post(record.origin, author, is_bot, message))

    def _conversation(self, key: str) -> Iterator[Item]:
        by_stamp = {post.message.id or "": post for post in self._posts.all(key)}
        posts = [by_stamp[stamp] for stamp in sorted(by_stamp)]
        stated = {post.author: self._stated_role(post) for post in posts}
        if "assistant" in stated.values():
            stated = {author: role or "user" for author, role in stated.items()}
        casting = cast_speakers(stated, self.options.agents)
        if casting.warning:
            yield Doubt(posts[0].origin, casting.warning)
        yield assemble(
            [updated(post.message, role=casting.roles[post.author]) for post in posts],
            id=posts[0].message.id if key.startswith("file ") else key,
            user=next((author for author, role in casting.roles.items() if role == "user"), None),
        )

    def _stated_role(self, post: _Post) -> Role | None:
        agents = self.options.agents
        is_agent = is_named_agent(agents, post.author, post.message.name) if agents else post.is_bot
        return "assistant" if is_agent else None


def _texts_in(value: object) -> Iterator[str]:
    for member in as_list(value):
        yield from _texts_in(member)
    for key, member in as_fields(value).items():
        if key in ("pretext", "title", "text", "value") and isinstance(member, str):
            yield member
        elif key != "accessory":
            yield from _texts_in(member)
