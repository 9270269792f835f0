"""One db is one memory: hold this process's schema against the one that the db remembers."""

import functools
from dataclasses import dataclass
from typing import Any

from extractor.errors import SetupError
from extractor.llm.model import Model
from extractor.pipeline.extract.recipe import MetadataFns, Recipe
from extractor.pipeline.extract.schema import Schema, load_schema, recall_schema
from extractor.records import Episode
from extractor.storage.catalog import Catalog

SCHEMA_SETTING = "schema"


@dataclass
class Configuration:
    """How a manager was told to extract. It becomes a recipe once the db can be asked for its schema."""

    catalog: Catalog
    model: Model
    schema: Schema | None
    """None takes the db's."""
    instructions: str | None
    keep_system: bool
    metadata_fns: MetadataFns
    reads_preferences: bool

    @functools.cached_property
    def recipe(self) -> Recipe:
        choices = (self.instructions, self.keep_system, self.metadata_fns, self.reads_preferences)
        return Recipe(self.model, self._chosen_schema, *choices)

    def checked_recipe(self) -> Recipe:
        """Checked for each conversation, since another process may reprocess with a new schema."""
        recipe = self.recipe  # First, so that the db does not settle on a schema that the model cannot fill.
        self.checked_schema()
        return recipe

    def checked_schema(self) -> Schema:
        """Raises if the db was set up with another store or schema."""
        self.catalog.store.check_owner()
        schema = self._chosen_schema
        remembered = self.catalog.settle(SCHEMA_SETTING, schema.remembered())
        if remembered["shape"] != schema.shape:
            raise SetupError(
                f"The db at {self.catalog} holds {remembered['name']} episodes, and this run would write "
                f"{schema.name} ones with other fields. To use the db's, pass schema=None or leave "
                "--schema out (--app for a class in code). To change it, run `episodes reprocess`."
            )
        return schema

    def adopt_schema(self) -> None:
        schema = self.recipe.schema
        with self.catalog.write() as transaction:
            transaction.settings.put(SCHEMA_SETTING, schema.remembered())

    def schema_named(self, name: str) -> Schema | None:
        """This manager's or the db's. None if it is neither, or a class that only another program has."""
        if self.schema and self.schema.name == name:
            return self.schema
        remembered = self._remembered()
        if remembered and remembered["name"] == name and remembered["definition"]:
            return recall_schema(remembered, str(self.catalog))
        return None

    @functools.cached_property
    def _chosen_schema(self) -> Schema:
        if self.schema is None and (remembered := self._remembered()):
            return recall_schema(remembered, str(self.catalog))
        return self.schema or load_schema(Episode)

    def _remembered(self) -> dict[str, Any]:
        with self.catalog.read() as transaction:
            return dict(transaction.settings.get(SCHEMA_SETTING) or {})
