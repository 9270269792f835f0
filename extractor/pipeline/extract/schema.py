"""The fields of an episode: a Pydantic model, a preset or a JSON Schema file."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError

from extractor.errors import InputError, SetupError, describe_invalid
from extractor.records import Episode
from extractor.records.base import digest

PRESETS = ("coding", "support", "tutoring")
RESERVED = ("first_message", "last_message", "outcome", "evidence")
_OTHER_NAMES = {"conduct": "agent_conduct", "detours": "detour_messages", "personal": "personal_phrases"}

SchemaSource = type[BaseModel] | str | os.PathLike[str]


@dataclass(frozen=True)
class Schema:
    """The fields that the model fills, as a JSON Schema with a way to check them."""

    name: str
    definition: dict[str, Any]
    validate: Callable[[dict[str, Any]], dict[str, Any]]
    """Returns the content as JSON values, or raises InputError without quoting them."""
    is_code: bool = False
    """True for a user's Pydantic class, which only the program that defines it can validate with."""

    def __post_init__(self) -> None:
        if not self.fields:
            raise SetupError(f"The schema {self.name} has no fields.")
        if taken := [name for name in RESERVED if name in self.fields]:
            raise SetupError(
                f"The schema {self.name} uses {', '.join(taken)}, which every episode has already. "
                "Rename or remove the field."
            )

    @property
    def fields(self) -> dict[str, Any]:
        return dict(self.definition.get("properties", {}))

    @property
    def required(self) -> set[str]:
        return set(self.definition.get("required", ()))

    def answer_field(self, name: str) -> str:
        """What the model's answer calls one of our fields. A schema's own of that name keeps its meaning."""
        return _OTHER_NAMES[name] if name in self.fields else name

    @property
    def is_default(self) -> bool:
        return self.fields.keys() == Episode.model_fields.keys()

    @property
    def shape(self) -> str:
        """A hash of the fields' names and types. Schemas with the same shape can share a db."""
        return digest({name: field.get("type") for name, field in self.fields.items()})

    def remembered(self) -> dict[str, Any]:
        """What a db stores about its schema. `recall_schema` reads it back."""
        definition = None if self.is_code else self.definition
        return {"name": self.name, "shape": self.shape, "definition": definition}


def load_schema(source: SchemaSource) -> Schema:
    source = Episode if source == "episode" else source
    if isinstance(source, type) and issubclass(source, BaseModel):
        return _from_class(source)
    if not isinstance(source, str | os.PathLike):
        raise SetupError("schema must be a Pydantic model class, a preset's name or a JSON Schema file.")
    file = files("extractor.schemas") / f"{source}.json" if source in PRESETS else Path(source)
    try:
        definition = json.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(
            f"The schema {source} is not a preset (episode, {', '.join(PRESETS)}) "
            f"and cannot be read as a file: {error.strerror}."
        ) from error
    except ValueError as error:
        raise SetupError(f"The schema file {source} is not JSON: {error}.") from error
    return _from_definition(definition, Path(source).stem)


def recall_schema(remembered: dict[str, Any], place: str) -> Schema:
    if remembered["definition"] is None:
        raise SetupError(
            f"The db at {place} uses the schema {remembered['name']}, a class in your code. "
            "Pass that class as schema=, or on the command line --app package.module:memory."
        )
    if remembered["definition"] == Episode.model_json_schema():
        return _from_class(Episode)
    return _from_definition(remembered["definition"], remembered["name"])


def _from_class(model: type[BaseModel]) -> Schema:
    def validate(content: dict[str, Any]) -> dict[str, Any]:
        try:
            return model.model_validate_json(json.dumps(content)).model_dump(mode="json", by_alias=True)
        except ValidationError as error:
            raise InputError(describe_invalid(error)) from None

    try:
        definition = model.model_json_schema()
    except PydanticUserError as error:
        raise SetupError(f"The schema {model.__name__} has a field that JSON cannot hold.") from error
    if "$ref" in definition:  # A model that refers to itself.
        definition |= definition["$defs"][definition.pop("$ref").rpartition("/")[2]]
    return Schema(model.__name__, definition, validate, is_code=model is not Episode)


def _from_definition(definition: Any, name: str) -> Schema:
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(definition)
    except SchemaError as error:
        raise SetupError(f"The schema {name} is not a JSON Schema: {error.message}.") from error
    if not isinstance(definition, dict):
        raise SetupError(f"The schema {name} must be a JSON object with properties.")
    validator = Draft202012Validator(definition)

    def validate(content: dict[str, Any]) -> dict[str, Any]:
        known = {field: content[field] for field in definition["properties"] if field in content}
        for problem in validator.iter_errors(known):
            where = ".".join(map(str, problem.path)) or "episode"
            raise InputError(f"{where}: does not meet {problem.validator} {problem.validator_value}")
        return known

    return Schema(definition.get("title", name), definition, validate)
