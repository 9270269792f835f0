"""Everything that decides what is written for a transcript."""

from collections.abc import Callable, Mapping

from extractor.errors import SetupError
from extractor.llm.model import Model
from extractor.pipeline.extract.first_release import first_release_ids
from extractor.pipeline.extract.requests import RequestMaker
from extractor.pipeline.extract.schema import Schema
from extractor.prompt_files import prompt_text
from extractor.records import StoredEpisode, Transcript
from extractor.records.base import digest

MetadataFns = Mapping[str, Callable[[StoredEpisode, Transcript], object]]

# Raise it when code alone writes better episodes than before, so that `reprocess` offers them.
_REVISION = 2


class Recipe:
    """A model, a schema and a prompt. A conversation is extracted again only when its recipe changes."""

    def __init__(
        self,
        model: Model,
        schema: Schema,
        instructions: str | None,
        keep_system: bool,
        metadata_fns: MetadataFns,
        reads_preferences: bool,
    ) -> None:
        writes_prose = model.profile.writes_prose
        if not writes_prose and not schema.is_default:
            raise SetupError(f"verbatim cannot fill the schema {schema.name}. Use a language model.")
        self.model = model
        self.schema = schema
        self.instructions = instructions
        self.metadata_fns = dict(metadata_fns)
        self.reads_preferences = reads_preferences
        self.requests = RequestMaker(model, schema, instructions, keep_system) if writes_prose else None
        also = prompt_text("preferences") if reads_preferences else ""
        parts = (schema.definition, self.requests.system, keep_system, also) if self.requests else ()
        self.id = digest(model.name, _REVISION, *parts)[:12]
        self.earlier_ids = first_release_ids(model.name, schema, instructions, keep_system, reads_preferences)
        """What earlier releases called these settings. Only `reprocess` replaces what they wrote."""
