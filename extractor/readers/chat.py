"""Records that hold a list of messages."""

from collections.abc import Mapping

from pydantic import ValidationError

from extractor.errors import InputError, describe_invalid
from extractor.readers.messages import decode_messages
from extractor.readers.times import Dates
from extractor.readers.values import as_name
from extractor.records import Transcript


def decode_conversation(record: Mapping[str, object]) -> Transcript:
    messages = decode_messages(record.get("messages"))  # type: ignore[arg-type]
    times = [m.at for m in messages if m.at]
    try:
        return Transcript.model_validate(
            {
                "messages": messages,
                **{key: as_name(record.get(key)) for key in ("id", "scope", "user")},
                "ended_at": Dates().parse(record.get("ended_at")) or (times[-1] if times else None),
                "outcome": record.get("outcome"),
                "metadata": record.get("metadata") or {},
            }
        )
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from None
