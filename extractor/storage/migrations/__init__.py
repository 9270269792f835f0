"""The stored format's version is its Alembic revision: 0001, 0002 and so on."""

from pathlib import Path

from sqlalchemy import Engine, inspect, text

from extractor.errors import SetupError
from extractor.forking import ForkSafeLock

FOLDER = Path(__file__).parent
VERSION_TABLE = "episode_format"

# Alembic keeps its context in module globals, so two dbs cannot be migrated at once.
_alembic_globals = ForkSafeLock()


def revisions() -> list[str]:
    # Read from the file names, so that opening a current db does not import Alembic.
    return sorted(path.name[1:5] for path in (FOLDER / "versions").glob("v[0-9]*.py"))


def upgrade(engine: Engine, place: str) -> None:
    known = revisions()
    with engine.begin() as connection:
        found = None
        if inspect(connection).has_table(VERSION_TABLE):
            found = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if found == known[-1]:
            return
        if found is not None and found not in known:
            raise SetupError(
                f"The db at {place} has format {found}, and this version reads up to {known[-1]}. "
                "Upgrade episode-extractor; the db was not changed."
            )
        from alembic import command
        from alembic.config import Config

        if connection.dialect.name == "sqlite":
            # Without it, each statement commits alone and a crash leaves half a migration.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            # Importing Alembic's scripts on a busy machine must not look like a frozen client.
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10min'")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
        with _alembic_globals:
            command.upgrade(config, "head")
