"""Build the Postgres db that a release would have left, from the folder that it did leave."""

import json
import sqlite3
from contextlib import closing

import numpy as np
from alembic import command
from alembic.config import Config
from langgraph.store.postgres import PostgresStore
from sqlalchemy import MetaData, Table, create_engine, text

from extractor.recall.embedding import EmbeddingSpace, unit
from extractor.storage import migrations


def copy_to_postgres(folder, url):
    """The tables are made by the migrations up to the folder's revision, which never change."""
    source = create_engine(f"sqlite:///{folder / 'catalog.sqlite'}")
    target = create_engine(url.replace("postgresql://", "postgresql+psycopg://", 1))
    with source.connect() as old, target.begin() as new:
        revision = old.scalar(text(f"SELECT version_num FROM {migrations.VERSION_TABLE}"))
        config = Config(attributes={"connection": new})
        config.set_main_option("script_location", str(migrations.FOLDER))
        command.upgrade(config, revision)
        tables = MetaData()
        tables.reflect(old, only=lambda name, _: name != migrations.VERSION_TABLE)
        setting = old.scalar(text("SELECT value FROM episode_settings WHERE name = 'embeddings'"))
        space = EmbeddingSpace(**json.loads(setting))
        for name, table in tables.tables.items():
            rows = [dict(row) for row in old.execute(table.select()).mappings()]
            for row in rows:
                row.pop("seq", None)  # Postgres numbers the rows itself, which keeps its sequence in step.
                if name == "episode_index":
                    # SQLite leaves these two columns empty. A lesson may have no vector yet.
                    vector = np.frombuffer(row["vector"], np.int8)
                    row["code"] = space.code(unit(vector)) if vector.size else None
                    row["term_list"] = np.frombuffer(row["terms"], "<i4").tolist()
            if rows:
                new.execute(Table(name, MetaData(), autoload_with=new).insert(), rows)
    source.dispose()
    target.dispose()
    _copy_store(folder / "store.sqlite", url)


def _copy_store(path, url):
    with closing(sqlite3.connect(path)) as old, PostgresStore.from_conn_string(url) as new:
        new.setup()
        for prefix, key, value in old.execute("SELECT prefix, key, value FROM store"):
            new.put(tuple(prefix.split(".")), key, json.loads(value))
