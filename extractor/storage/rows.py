"""What the classes that read and write each table have in common."""

from sqlalchemy import Connection

from extractor.storage.database import Database

PAGE = 500
"""How many rows a long listing reads in one transaction."""


class Rows:
    """One table, within one transaction."""

    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self._connection = connection
