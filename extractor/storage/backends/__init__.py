"""The two kinds of db: a folder of SQLite files, and Postgres."""

import os

from extractor.storage.backends.folder import FolderDatabase
from extractor.storage.backends.postgres import PostgresDatabase
from extractor.storage.database import Database


def database_at(location: str | os.PathLike[str]) -> Database:
    """Nothing is opened until it is used."""
    if isinstance(location, str) and "://" in location:
        return PostgresDatabase(location)
    return FolderDatabase(location)
