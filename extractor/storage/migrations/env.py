"""Alembic runs this file; `upgrade` hands it a connection that is inside a transaction."""

from alembic import context

from extractor.storage.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
