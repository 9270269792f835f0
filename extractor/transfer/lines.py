"""The export format: a header, then one line for each record, each with a `type`."""

from extractor.pipeline.configuration import SCHEMA_SETTING
from extractor.records import Record, StoredEpisode, Transcript
from extractor.records.conversation import Conversation
from extractor.storage.standing import APPROVED_ONLY
from extractor.storage.term_owners import SHARING

FORMAT = 2
SETTINGS = (SCHEMA_SETTING, APPROVED_ONLY, SHARING)


class ConversationLine(Record):
    """A conversation with its transcript, unless that was pruned, and its episodes."""

    conversation: Conversation
    transcript: Transcript | None
    episodes: list[StoredEpisode]
