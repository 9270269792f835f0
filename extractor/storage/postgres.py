"""A db in Postgres."""

import hashlib
import os
import re
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from sqlalchemy import Connection, Engine, create_engine, func, select
from sqlalchemy.exc import DBAPIError

from extractor.errors import SetupError, needs_extra
from extractor.forking import leave_to_parent, renew_after_fork
from extractor.storage import database
from extractor.storage.database import BUSY_SECONDS, Database, Lease

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

CONNECT_SECONDS = 10
IDLE_TRANSACTION_SECONDS = 15

_URL = re.compile(
    r"(?P<scheme>\w+)(?:\+\w+)?://(?:(?P<user>[^:/@]*)(?::(?P<password>[^@]*))?@)?(?P<place>[^?]*)(?P<query>.*)",
    re.S,
)
_UNPARSABLE = (
    "The db URL cannot be parsed. Use postgresql://user:password@host:port/name, with commas between "
    "several hosts and special characters percent-encoded."
)
# Limits that the user has set stay. Hosted services keep pgvector in a schema that may be off the path.
_PREPARE_SESSION = """
    SELECT set_config(name, value, false)
    FROM (VALUES ('lock_timeout', %s), ('idle_in_transaction_session_timeout', %s)) AS limits (name, value)
    WHERE current_setting(name) = '0'
    UNION ALL
    SELECT set_config('search_path', current_setting('search_path') || ', ' || quote_ident(nspname), false)
    FROM pg_extension JOIN pg_namespace ON pg_namespace.oid = extnamespace
    WHERE extname = 'vector' AND nspname <> ALL (current_schemas(true))
"""


class PostgresDatabase(Database):
    """A db that many machines may share. libpq reads the URL, so whatever `psql` takes works here."""

    is_postgres = True

    def __init__(self, url: str) -> None:
        super().__init__()
        parts = _URL.fullmatch(url)
        if parts is None:
            raise SetupError(_UNPARSABLE)
        if parts["scheme"] not in ("postgresql", "postgres"):
            raise SetupError(f"The db must be a folder or a postgresql:// URL, not {parts['scheme']}://.")
        user, password = (quote(unquote(parts[name] or ""), safe="") for name in ("user", "password"))
        self.conninfo = f"postgresql://{_login(user, password)}{parts['place']}{parts['query']}"
        # An `@` that is left over belongs to a password.
        self._name = f"postgresql://{_login(user, password and '***')}{parts['place'].rpartition('@')[2]}"
        renew_after_fork(self)

    def __str__(self) -> str:
        return self._name

    def serialise(self, connection: Connection, key: str) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(int(key[:15], 16))))

    def begin_snapshot(self, connection: Connection) -> None:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def vacuum(self) -> None:
        """Old row versions last until the server's own vacuum."""

    def after_fork(self) -> None:
        for engine in self._engines.values():
            leave_to_parent(engine.pool)
            engine.dispose(close=False)

    def _store_on(self, connection: Connection) -> "BaseStore":
        with needs_extra("postgres", "A Postgres db"):
            from langgraph.store.postgres import PostgresStore

        driver: Any = connection.execution_options(isolation_level="AUTOCOMMIT").connection.driver_connection
        return PostgresStore(driver)

    def _create_engine(self, purpose: str) -> Engine:
        with needs_extra("postgres", "A Postgres db"):
            import psycopg

        try:
            given = psycopg.conninfo.conninfo_to_dict(self.conninfo)
        except psycopg.ProgrammingError:
            raise SetupError(_UNPARSABLE) from None  # Its message may quote the password.
        options: dict[str, Any] = {"connect_timeout": CONNECT_SECONDS, **given}

        def connect() -> psycopg.Connection[Any]:
            connection = psycopg.connect(**options)
            # Limit how long a frozen client keeps its transaction's locks, and how long others wait for them.
            connection.execute(_PREPARE_SESSION, (f"{BUSY_SECONDS}s", f"{IDLE_TRANSACTION_SECONDS}s"))
            connection.commit()
            return connection

        size = 8 if purpose == "catalog" else 2
        pool = {"pool_size": size, "max_overflow": size, "pool_pre_ping": True}
        return create_engine("postgresql+psycopg://", creator=connect, hide_parameters=True, **pool)

    def _password(self) -> str | None:
        import psycopg

        given = psycopg.conninfo.conninfo_to_dict(self.conninfo).get("password")
        return str(given) if given else os.environ.get("PGPASSWORD")

    def _transaction(self, engine: Engine) -> AbstractContextManager[Connection]:
        return engine.begin()

    def _lease(self, engine: Engine, name: str) -> Lease:
        return _AdvisoryLease(engine, name)


class _AdvisoryLease(Lease):
    """A session's advisory lock. The server ends a session that is silent for longer than the lease."""

    def __init__(self, engine: Engine, name: str) -> None:
        super().__init__()
        self._number = int.from_bytes(hashlib.sha256(f"episodes:{name}".encode()).digest()[:8], signed=True)
        # Outside any transaction, since CREATE INDEX CONCURRENTLY waits for those.
        self._connection = engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        self._has_leases = (engine.dialect.server_version_info or ()) >= (14,)

    def _take(self) -> bool:
        return self._with_idle_limit(func.pg_try_advisory_lock(self._number), database.LEASE_SECONDS)

    def _renew(self) -> bool:
        # A connection that has failed would connect again, as a session that does not have the lock.
        with suppress(DBAPIError):
            return not self._connection.invalidated and bool(self._connection.scalar(select(1)))
        return False

    def _drop(self) -> None:
        # A session that has ended holds no lock any more.
        with self._connection, suppress(DBAPIError):
            if not self._connection.invalidated:
                self._with_idle_limit(func.pg_advisory_unlock_all(), 0)

    def _with_idle_limit(self, call: Any, seconds: float) -> bool:
        limit = func.set_config("idle_session_timeout", f"{seconds:g}s", False)
        return bool(self._connection.scalar(select(call, limit) if self._has_leases else select(call)))


def _login(user: str, password: str) -> str:
    return f"{user}:{password}@" if password else user and f"{user}@"
