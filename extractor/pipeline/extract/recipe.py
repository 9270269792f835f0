"""Everything that decides what is written for a transcript: the model, the prompt and the answer's shape."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from pydantic import BaseModel

from extractor.errors import SetupError
from extractor.llm.meter import estimate_tokens
from extractor.llm.model import Model
from extractor.llm.providers import profile_of
from extractor.llm.schemas import list_answer
from extractor.pipeline.extract.schema import Schema
from extractor.prompt_files import prompt
from extractor.records import Outcome, StoredEpisode, Transcript
from extractor.records.base import digest
from extractor.records.conversation import PROMPT_VERSION, Conversation
from extractor.records.episode import Conduct

MetadataFns = Mapping[str, Callable[[StoredEpisode, Transcript], object]]

SMALLEST_WINDOW = 150
# What a continuation, a correction and LangMem's own wrapping add to a request.
_EXTRAS = 500

_TEXT = {"type": "string"}
_LONGEST_TEXT = 300
_NUMBER = {"type": "integer"}
# A small model keeps the two speakers apart when each sentence is made to begin like this.
_OPENINGS = {
    "observation": "The user ",
    "thoughts": "I needed ",
    "action": "The agent ",
    "result": "In the end, the agent ",
    "takeaway": "Next time, ",
}
# The rest of one sentence: a full stop may stand inside a word or number, or after a title such as "Dr".
_REST = r'([^".\\\x00-\x1f]|\.[A-Za-z0-9]| [A-Z][a-z]{0,2}\. )+\.'


@dataclass(frozen=True)
class Recipe:
    """A model with the settings that it writes by. Raises SetupError if it cannot fill the schema."""

    model: Model
    schema: Schema
    instructions: str | None
    keep_system: bool
    metadata_fns: MetadataFns
    reads_preferences: bool

    def __post_init__(self) -> None:
        if not self.writes_prose and not self.schema.is_default:
            raise SetupError(f"verbatim cannot fill the schema {self.schema.name}. Use a language model.")

    @cached_property
    def id(self) -> str:
        """A hash of what the user chose. Our own prompt is no part of it, and has `PROMPT_VERSION`."""
        chosen = (self.schema.definition, self.instructions, self.keep_system, self.reads_preferences)
        return digest(self.model.name, *(chosen if self.writes_prose else ()))[:12]

    @property
    def writes_prose(self) -> bool:
        return self.model.profile.writes_prose

    @property
    def is_small(self) -> bool:
        return self.model.profile.is_small

    def is_content_with(self, conversation: Conversation, episodes: Sequence[StoredEpisode]) -> bool:
        """Whether what was written for a transcript stands, unless `reprocess` asks for it again."""
        if conversation.recipe == self.id or any(map(self.is_weaker_than, episodes)):
            return True
        # What an older prompt wrote may have another id for the very same settings.
        is_this_models = all(episode.model == self.model.name for episode in episodes)
        return conversation.prompt_version < PROMPT_VERSION and is_this_models

    def is_weaker_than(self, episode: StoredEpisode) -> bool:
        """A capable model is stronger than a small one, and that than `verbatim`."""
        ours, theirs = profile_of(self.model.name), profile_of(episode.model)
        return theirs.writes_prose and (not ours.writes_prose or (ours.is_small and not theirs.is_small))

    @property
    def has_example(self) -> bool:
        return self.is_small and self.schema.is_default

    @cached_property
    def system(self) -> str:
        schema = self.schema
        if self.is_small:
            # Constrained decoding does not show the schema to a small model, so its prompt lists the fields.
            fields = (f"- {name}: {field.get('description', name)}" for name, field in schema.fields.items())
            task = prompt("extract_small", fields="\n".join(fields))
        else:
            otherwise = "for a success what its description asks" if "avoid" in schema.fields else '""'
            names = {name: schema.answer_field(name) for name in ("conduct", "detours", "personal")}
            task = prompt("extract", otherwise=otherwise, **names)
        example = prompt("example") if self.has_example else None
        return "\n\n".join(filter(None, [task, self.instructions, example]))

    @cached_property
    def answer(self) -> type[BaseModel]:
        return _brief_answer(self.schema) if self.is_small else _full_answer(self.schema)

    @cached_property
    def fixed_tokens(self) -> int:
        """What every request holds, whatever its transcript."""
        shown_schema = "" if self.is_small else json.dumps(self.answer.model_json_schema())
        return estimate_tokens(self.system + shown_schema)

    @property
    def window_tokens(self) -> int:
        """How much transcript a request can hold. It shrinks once a per-minute limit is known."""
        free = self.model.largest_request - self.model.output_room - self.fixed_tokens - _EXTRAS
        return max(free, SMALLEST_WINDOW)


def _full_answer(schema: Schema) -> type[BaseModel]:
    """The answer of a capable model. It writes the account first, then its judgements, then the advice."""
    fields = _own_fields(schema)
    advice = {name: fields.pop(name, _TEXT) for name in ("avoid", "takeaway")}
    properties = {
        "first_message": _NUMBER,
        "last_message": _NUMBER,
        **fields,
        "outcome": {"type": "string", "enum": list(get_args(Outcome))},
        schema.answer_field("conduct"): {"type": "string", "enum": list(get_args(Conduct))},
        **advice,
        "evidence": {"type": "array", "items": _NUMBER},
        schema.answer_field("detours"): {"type": "array", "items": _NUMBER},
        schema.answer_field("personal"): {"type": "array", "items": _TEXT},
    }
    return _answer(schema, properties)


def _brief_answer(schema: Schema) -> type[BaseModel]:
    """The answer of a small model: one episode, in prose only.

    A small model miscounts messages, invents second episodes, and judges badly while it writes.
    """
    # Without a limit, it may repeat itself until its output runs out.
    properties = {
        name: {"maxLength": _LONGEST_TEXT} | field if field.get("type") == "string" else field
        for name, field in _own_fields(schema).items()
    }
    sentences = {name: _TEXT | {"pattern": f"^{opening}{_REST}$"} for name, opening in _OPENINGS.items()}
    properties.setdefault("takeaway", sentences["takeaway"])
    return _answer(schema, sentences if schema.is_default else properties, minItems=1, maxItems=1)


def _answer(schema: Schema, properties: dict[str, Any], **limits: int) -> type[BaseModel]:
    required = [name for name in properties if name in schema.required or name not in schema.fields]
    episode = {"type": "object", "properties": properties, "required": required}
    return list_answer("episodes", {"type": "array", "items": episode, **limits}, source=schema.definition)


def _own_fields(schema: Schema) -> dict[str, Any]:
    return {
        name: {key: value for key, value in definition.items() if key != "title"}
        for name, definition in schema.fields.items()
    }
