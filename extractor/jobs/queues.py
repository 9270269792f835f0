"""Choose the queue for a db."""

from extractor.jobs.folder_queue import FolderQueue
from extractor.jobs.queue import JobQueue
from extractor.storage.backends.postgres import PostgresDatabase
from extractor.storage.catalog import Catalog


def queue_for(catalog: Catalog) -> JobQueue:
    if not isinstance(catalog.database, PostgresDatabase):
        return FolderQueue(catalog)
    from extractor.jobs.postgres_queue import PostgresQueue

    return PostgresQueue(catalog, catalog.database.conninfo)
