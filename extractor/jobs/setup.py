"""One db is one memory: hold this process's schema against the one that the db remembers."""

import functools
from dataclasses import dataclass

from extractor.errors import SetupError
from extractor.llm.model import Model
from extractor.pipeline.extract.recipe import MetadataFns, Recipe
from extractor.pipeline.extract.schema import Schema, load_schema, recall_schema
from extractor.records import Episode
from extractor.storage.catalog import Catalog


@dataclass
class Setup:
    catalog: Catalog
    model: Model
    schema: Schema | None
    """None takes the db's."""
    instructions: str | None
    keep_system: bool
    metadata_fns: MetadataFns
    reads_preferences: bool

    @functools.cached_property
    def pipeline(self) -> Recipe:
        schema = self.schema or self._remembered() or load_schema(Episode)
        return Recipe(
            self.model, schema, self.instructions, self.keep_system, self.metadata_fns, self.reads_preferences
        )

    def checked_pipeline(self) -> Recipe:
        """Checked for each conversation, since another process may reprocess with a new schema."""
        database, schema = self.catalog.database, self.pipeline.schema
        remembered = database.settle("schema", schema.remembered())
        if remembered["shape"] != schema.shape:
            raise SetupError(
                f"The db at {database} holds {remembered['name']} episodes, and this run would write "
                f"{schema.name} ones with other fields. To use the db's, pass schema=None or leave "
                "--schema out (--app for a class in code). To change it, run `episodes reprocess`."
            )
        return self.pipeline

    def check(self) -> Recipe:
        self.catalog.store.check_owner()
        return self.checked_pipeline()

    def adopt_schema(self) -> None:
        schema = self.pipeline.schema
        with self.catalog.database.write() as connection:
            self.catalog.database.put_setting(connection, "schema", schema.remembered())

    def _remembered(self) -> Schema | None:
        database = self.catalog.database
        with database.read() as connection:
            remembered = database.setting(connection, "schema")
        return recall_schema(remembered, str(database)) if remembered else None
