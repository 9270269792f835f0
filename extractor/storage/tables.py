"""The catalog's tables. A change here needs a migration; a test compares the two."""

from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Float,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
)

metadata = MetaData()

# SQLite counts up only a column that is spelled INTEGER.
Serial = BigInteger().with_variant(Integer(), "sqlite")


class UtcTime(TypeDecorator[datetime]):
    """Stored without a zone, always as UTC, so that both databases sort and group it alike."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.astimezone(UTC).replace(tzinfo=None) if value else None

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value else None


settings = Table(
    "episode_settings",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)

conversations = Table(
    "episode_conversations",
    metadata,
    Column("key", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("user", Text),
    Column("status", Text, nullable=False),
    Column("reason", Text),
    # Changes with every new transcript; a commit for an older version is dropped.
    Column("version", Integer, nullable=False),
    Column("content_hash", Text, nullable=False),
    # The recipe of the last extraction that finished.
    Column("recipe", Text),
    Column("outcome", Text),
    Column("outcome_reason", Text),
    Column("attempts", Integer, nullable=False),
    # Times a worker took it and never came back.
    Column("crashes", Integer, nullable=False),
    Column("occurred_at", UtcTime, nullable=False),
    Column("submitted_at", UtcTime, nullable=False),
    Column("due_at", UtcTime, nullable=False),
    Column("prompt_version", Integer, nullable=False, server_default="1"),
    Column("redaction_version", Integer, nullable=False, server_default="1"),
    Column("sealed", JSON, nullable=False, server_default="[]"),
    # Its own key, or for a part that of the conversation which it is a part of.
    Column("thread_key", Text, nullable=False, server_default=""),
    Column("is_rewrite", Boolean, nullable=False, server_default=false()),
    Column("deleted_spans", JSON, nullable=False, server_default="[]"),
    Index("episode_conversations_thread", "thread_key"),
    Index("episode_conversations_queue", "status", "due_at"),
    Index("episode_conversations_scope", "scope", "occurred_at"),
    Index("episode_conversations_status", "scope", "status", "prompt_version"),
    Index("episode_conversations_user", "user"),
)

# Apart from their conversations, so that a change of status does not rewrite a megabyte.
transcripts = Table(
    "episode_transcripts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("record", Text, nullable=False),
)

# Messages added to a transcript afterwards, so that a turn does not rewrite all that came before it.
appendices = Table(
    "episode_appendices",
    metadata,
    Column("conversation_key", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("record", Text, nullable=False),
)

# Keyed hashes of a transcript's masked values, so that another process masks them too. Never exported.
fingerprints = Table(
    "episode_fingerprints",
    metadata,
    Column("conversation_key", Text, primary_key=True),
    Column("mask_key_id", Text, primary_key=True),
    Column("record", JSON, nullable=False),
)

episodes = Table(
    "episode_records",
    metadata,
    Column("id", Text, primary_key=True),
    Column("conversation_key", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("user", Text),
    Column("outcome", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("approved", Boolean, nullable=False),
    Column("usefulness", Float, nullable=False),
    Column("occurred_at", UtcTime, nullable=False),
    Column("labels", Text, nullable=False),
    # Whether the model's own verdict matched an outcome that was supplied afterwards.
    Column("model_agreed", Boolean),
    Column("record", Text, nullable=False),
    Index("episode_records_conversation", "conversation_key"),
    Index("episode_records_time", "scope", "occurred_at", "id"),
    Index("episode_records_outcome", "scope", "state", "outcome", "occurred_at"),
    Index("episode_records_user", "scope", "user", "occurred_at", "id"),
    Index("episode_records_usefulness", "scope", "usefulness"),
    Index("episode_records_agreement", "model_agreed", "scope"),
)

outbox = Table(
    "episode_outbox",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("collection", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("record_id", Text, nullable=False),
    # NULL deletes the record from the store.
    Column("value", Text),
    # Set when the store refused this row: it waits, and the others go on.
    Column("refusals", Integer, nullable=False, server_default="0"),
    Column("retry_at", UtcTime),
    Index("episode_outbox_record", "record_id"),
    sqlite_autoincrement=True,
)

tombstones = Table(
    "episode_tombstones",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("forgotten_at", UtcTime, nullable=False),
)

# What a `forget` or `prune` has yet to finish, so that another process can after a crash.
erasures = Table(
    "episode_erasures",
    metadata,
    Column("request", Text, primary_key=True),
    # A conversation to remove. Empty, the row says that the files have yet to be rewritten.
    Column("conversation_key", Text, primary_key=True),
)

usage = Table(
    "episode_usage",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("at", UtcTime, nullable=False),
    Column("scope_digest", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("calls", Integer, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cost", Float, nullable=False),
    Index("episode_usage_time", "at"),
)

# Which episode was shown in which conversation, and how that went.
uses = Table(
    "episode_uses",
    metadata,
    Column("episode_id", Text, primary_key=True),
    Column("conversation_key", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("conversation_id", Text),
    Column("user", Text),
    Column("shown_at", UtcTime, nullable=False),
    Column("helped", Boolean),
    Column("explicit", Boolean, nullable=False),
    # A person restored the episode in spite of this rating.
    Column("pardoned", Boolean),
    Index("episode_uses_conversation", "conversation_key"),
)
