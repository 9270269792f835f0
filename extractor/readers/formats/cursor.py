"""Cursor's agent transcripts."""

from pathlib import PurePath

from extractor.readers.formats import JsonRecord
from extractor.readers.formats.sessions import Log, SessionReader
from extractor.readers.formats.text_calls import with_text_calls
from extractor.readers.values import Fields, as_list, pick


class CursorReader(SessionReader[Log]):
    """A line holds a role and a message, and no results. Cursor names the file after its session."""

    name = "cursor"
    bookkeeping = "turn_ended"

    def recognises(self, fields: Fields) -> bool:
        return fields.keys() == {"role", "message"} and bool(as_list(pick(fields, "message.content")))

    def take(self, record: JsonRecord) -> bool:
        if not {"role", "message"} <= record.fields.keys():
            return False
        path = PurePath(record.origin.file)
        log = self.log_for(Log(record.origin, path.stem if "agent-transcripts" in path.parts else None))
        log.entries[object()] = with_text_calls(record.decode([record.fields]))
        return True
