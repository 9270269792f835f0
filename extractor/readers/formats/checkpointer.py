"""The finished threads of a LangGraph checkpointer, through a connection that cannot write."""

import json
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from extractor.errors import InputError, needs_extra
from extractor.readers.accounting import Item, Origin, UnknownFormatError
from extractor.readers.conversation import assemble
from extractor.readers.formats import JsonRecord
from extractor.readers.times import Dates
from extractor.readers.values import as_fields, as_list, as_word, pick

if TYPE_CHECKING:
    from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

SQLITE_SIGNATURE = b"SQLite format 3\0"

_POSTGRES_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://")
_THREADS = "SELECT DISTINCT thread_id FROM checkpoints WHERE checkpoint_ns = '' ORDER BY thread_id"
_NO_CHECKPOINTS = "the database has no LangGraph checkpoints table; give the one that the checkpointer uses"
_DELTA_SNAPSHOT = 7  # LangGraph's msgpack extension code for a delta channel's whole value
_REMOVE_ALL = "__remove_all__"


def is_postgres_url(text: str) -> bool:
    return bool(_POSTGRES_URL.match(text))


def require_postgres() -> None:
    with needs_extra("postgres", "Reading a Postgres checkpointer"):
        import langgraph.checkpoint.postgres  # noqa: F401


def read_sqlite(path: Path, on_progress: Callable[[float], None]) -> Iterator[Item]:
    from langgraph.checkpoint.sqlite import SqliteSaver

    try:
        uri = f"{path.resolve().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as connection:
            has_column = "SELECT 1 FROM pragma_table_info(?) WHERE name = ?"
            if not connection.execute(has_column, ("checkpoints", "checkpoint_ns")).fetchone():
                raise UnknownFormatError(_NO_CHECKPOINTS)
            saver = SqliteSaver(connection, serde=_DataOnly())
            # The saver's own setup would switch the journal mode and migrate an older file.
            saver.is_setup = True
            saver._has_task_path = bool(connection.execute(has_column, ("writes", "task_path")).fetchone())
            threads = [thread for (thread,) in connection.execute(_THREADS)]
            yield from _conversations(str(path), saver, threads, on_progress)
    except sqlite3.Error as error:
        raise InputError(f"the database cannot be read ({error}); check that it is complete") from error


def read_postgres(url: str, on_progress: Callable[[float], None]) -> Iterator[Item]:
    import psycopg
    from langgraph.checkpoint.postgres import PostgresSaver
    from psycopg.rows import dict_row

    origin = Origin(_without_password(url))
    try:
        url = _POSTGRES_URL.sub("postgresql://", url, 1)
        with psycopg.connect(url, row_factory=dict_row, connect_timeout=10) as connection:
            connection.read_only = True
            threads = [row["thread_id"] for row in connection.execute(_THREADS)]
            saver = PostgresSaver(connection, serde=_DataOnly())
            for item in _conversations(origin.file, saver, threads, on_progress):
                connection.rollback()  # No transaction stays open while a model works on this thread.
                yield item
    except psycopg.errors.UndefinedTable:
        yield origin.problem(_NO_CHECKPOINTS)
    except (psycopg.Error, UnicodeError) as error:
        # libpq quotes a malformed URL, password included.
        is_safe = isinstance(error, psycopg.Error) and (error.sqlstate or "connection" in str(error)[:20])
        cause = str(error).partition("\n")[0] if is_safe else type(error).__name__
        yield origin.problem(f"the database cannot be read ({cause}); check the URL and the server")


def _without_password(url: str) -> str:
    """The server and the database. A password may stand before the last `@`, or anywhere after the `?`."""
    address, _, query = url.partition("://")[2].partition("?")
    if "@" in query:  # The `?` may be inside a password, or the `@` may be, so neither side is safe to show.
        return "postgresql://…"
    return f"postgresql://{address.rpartition('@')[2]}"


class _DataOnly:
    """Decodes checkpoints as plain data. LangGraph's own decoder imports and calls what a row names."""

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        raise InputError("a checkpointer is only ever read")

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, content = data
        if kind not in ("msgpack", "json", "null", "bytes", "bytearray"):
            raise InputError("it is encrypted or pickled; export its messages from your own program")
        if kind == "msgpack":
            return self._unpack(content)
        return json.loads(content) if kind == "json" else None

    def _unpack(self, content: bytes) -> Any:
        import ormsgpack

        return ormsgpack.unpackb(content, ext_hook=self._object, option=ormsgpack.OPT_NON_STR_KEYS)

    def _object(self, code: int, content: bytes) -> Any:
        """An object is stored as its module, its class and its fields."""
        match self._unpack(content):
            case value if code == _DELTA_SNAPSHOT:
                return value
            case [str(), "Overwrite", {"value": replacement}, *_]:
                return {"__overwrite__": replacement}
            case [str(), str(), fields, *_]:
                return fields
        return None


def _conversations(
    name: str, saver: "BaseCheckpointSaver[str]", threads: list[str], on_progress: Callable[[float], None]
) -> Iterator[Item]:
    left_out: Counter[str] = Counter()

    def conversation(record: JsonRecord) -> Iterator[Item]:
        latest = saver.get_tuple({"configurable": {**record.fields, "checkpoint_ns": ""}})
        if latest is None or not _is_finished(latest):
            left_out["are still running, were interrupted or failed"] += 1
        elif not (messages := _messages(saver, latest)):
            left_out["have no `messages` in their state"] += 1
        else:
            user = pick(latest.metadata, "user_id", "langgraph_auth_user_id")
            at = record.dates.parse(latest.checkpoint["ts"])
            yield assemble(record.decode(messages), record.fields["thread_id"], user=user, fallback_time=at)

    for done, thread in enumerate(threads, 1):
        origin = Origin(f"{name} (thread {thread})")
        yield from JsonRecord({"thread_id": thread}, origin, Dates()).read_by(conversation)
        on_progress(done / len(threads))
    for reason, count in left_out.items():
        yield Origin(name).warning(f"left out {count} of {len(threads)} threads that {reason}")


def _is_finished(latest: "CheckpointTuple") -> bool:
    """A node that is due to run has a value waiting in its trigger channel."""
    values = latest.checkpoint["channel_values"]
    is_due = any(name == "__start__" or name.startswith(("branch:", "start:")) for name in values)
    has_sends = values.get("__pregel_tasks") or latest.checkpoint.get("pending_sends")
    return not (is_due or has_sends or latest.pending_writes)


def _messages(saver: "BaseCheckpointSaver[str]", latest: "CheckpointTuple") -> list[Any]:
    values = latest.checkpoint["channel_values"]
    stored = pick(values, "messages", "__root__")
    if stored is not None or "messages" not in latest.checkpoint["channel_versions"]:
        return as_list(stored)
    history = saver.get_delta_channel_history(config=latest.config, channels=["messages"])["messages"]
    return _replay([history.get("seed") or [], *(value for _, _, value in history["writes"])])


def _replay(updates: Iterable[object]) -> list[Any]:
    """A delta channel stores only its updates: messages to add, to replace by id, or to remove."""
    messages: dict[object, Any] = {}
    for update in updates:
        if "__overwrite__" in as_fields(update):
            messages = {}
            update = pick(update, "__overwrite__")
        is_pair = len(as_list(update)) == 2 and isinstance(as_list(update)[0], str)
        for message in update if isinstance(update, list) and not is_pair else [update]:
            key = pick(message, "id") if isinstance(pick(message, "id"), str) else object()
            if as_word(pick(message, "type")) != "remove":
                messages[key] = ("user", message) if isinstance(message, str) else message
            elif key == _REMOVE_ALL:
                messages = {}
            else:
                messages.pop(key, None)
    return list(messages.values())
