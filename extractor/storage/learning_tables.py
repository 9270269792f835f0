"""Tables for what is learnt beyond single episodes."""

from sqlalchemy import Boolean, Column, Index, Integer, Table, Text

from extractor.storage.tables import Dependent, metadata

lessons = Table(
    "episode_lessons",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("state", Text, nullable=False),
    # The group of episodes as it was when the lesson was written.
    Column("group_hash", Text),
    # The task that a mistake's lesson belongs to.
    Column("conversation_key", Text),
    Column("record", Text, nullable=False),
    Index("episode_lessons_scope", "scope", "state"),
    Index("episode_lessons_conversation", "conversation_key"),
)

evidence = Table(
    "episode_lesson_evidence",
    metadata,
    Column("lesson_id", Text, primary_key=True),
    Column("episode_id", Text, primary_key=True),
    # Those of the lesson's words that this episode could have given it.
    Column("words", Text, nullable=False),
    Index("episode_lesson_evidence_episode", "episode_id"),
)

# A row for each episode on either side. It holds no text, so nothing in it can outlive an episode.
contradictions = Table(
    "episode_contradictions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("episode_id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("is_older", Boolean, nullable=False),
    # Set when the group gave no lesson, so that it is not sent to the model again as it is.
    Column("group_hash", Text),
    Column("dismissed", Boolean, nullable=False),
    Index("episode_contradictions_episode", "episode_id"),
    info={"dependent": Dependent(episode="episode_id", scope="scope", exported_as="contradiction")},
)

preferences = Table(
    "episode_preferences",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("user", Text, nullable=False),
    Column("conversation_key", Text),
    Column("record", Text, nullable=False),
    Index("episode_preferences_user", "user", "scope"),
    Index("episode_preferences_conversation", "conversation_key"),
)

task_entries = Table(
    "episode_task_entries",
    metadata,
    Column("conversation_key", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("record", Text, nullable=False),
)
