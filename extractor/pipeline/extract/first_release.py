"""The recipe ids that the first release gave, so that an upgrade alone extracts nothing again.

An id is a hash of the prompt, which is why that release's prompts are kept. Never edit them.
"""

from extractor.pipeline.extract.schema import Schema
from extractor.prompt_files import prompt, prompt_text
from extractor.records.base import digest

_DEFAULT_FIELDS = {"observation", "thoughts", "action", "result"}


def first_release_ids(
    model: str, schema: Schema, instructions: str | None, keep_system: bool, reads_preferences: bool
) -> frozenset[str]:
    """One id for each kind of model, since today's profile may class a model otherwise than it was then."""
    fields = "\n".join(f"- {name}: {field.get('description', name)}" for name, field in schema.fields.items())
    example = prompt("first_release_example") if schema.fields.keys() == _DEFAULT_FIELDS else None
    capable = [prompt("first_release_extract"), instructions]
    small = [prompt("first_release_extract_small", fields=fields), instructions, example]
    preferences = prompt_text("first_release_preferences") if reads_preferences else ""
    systems = ("\n\n".join(filter(None, parts)) for parts in (capable, small))
    ids = [digest(model, schema.definition, system, keep_system, preferences) for system in systems]
    return frozenset(full[:12] for full in [*ids, digest(model)])
