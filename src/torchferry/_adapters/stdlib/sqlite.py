"""sqlite3. A database on disk is connected to again; one in memory is copied."""

import contextlib
import dataclasses
import functools
import gc
import os
import pathlib
import stat
import tempfile
from typing import Any

from torchferry._adapters import held_files
from torchferry._adapters._parts import LazyModule, assignments, initialized, state_of, with_state
from torchferry._compat import raw_memory
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal
from torchferry._pickling.registry import adapter
from torchferry._util.objects import package_of

sqlite3: Any = LazyModule("sqlite3")
#: The settings that belong to a connection rather than to its file.
_PRAGMAS = (
    "automatic_index busy_timeout cache_size cell_size_check foreign_keys ignore_check_constraints mmap_size "
    "query_only recursive_triggers reverse_unordered_selects synchronous temp_store trusted_schema"
)
_BUSY = 5
_PER_PROCESS = "have each process connect for itself: `torchferry.per_process(connect)`, with your own `connect`"


def _rows(connection: Any, sql: str) -> list[tuple[Any, ...]]:
    """Runs `sql`, and returns plain tuples, whatever row and text factories the connection has."""
    text_factory, connection.text_factory = connection.text_factory, str
    try:
        with contextlib.closing(sqlite3.Cursor(connection)) as cursor:
            return list(cursor.execute(sql))
    finally:
        connection.text_factory = text_factory


@dataclasses.dataclass
class _SqliteDatabase:
    name: str
    #: A file, or the contents of a database that has none.
    source: held_files.FileRef | bytes
    read_only: bool = False

    def uri(self) -> str:
        if isinstance(self.source, bytes):
            return ":memory:"
        return f"{pathlib.Path(self.source.checked()).as_uri()}?mode={'ro' if self.read_only else 'rw'}"


@adapter("sqlite3.Connection")
def reduce_connection(connection: Any, ctx: PackContext) -> Reduced:
    try:
        listed = _rows(connection, "pragma database_list")
    except sqlite3.ProgrammingError as error:
        if "closed" in str(error):
            empty = _SqliteDatabase("main", b"")
            return with_state(connection, {}, _connect, [empty], {}, 0, then=[(sqlite3.Connection.close,)])
        raise Refusal("unsupported", f"sqlite3 says: {error}", "connect with `check_same_thread=False`") from None
    # With `autocommit=False` a connection is always in a transaction, even just after a commit.
    always = getattr(connection, "autocommit", None) is False
    if connection.in_transaction and (not always or any(_has_written(connection, name) for _, name, _ in listed)):
        raise Refusal(
            "open-for-writing",
            "This SQLite connection is in a transaction, whose changes no other connection can see.",
            "call `commit()` first",
        )
    if added := sorted(_callbacks(connection) - _standard_callbacks()):
        raise Refusal(
            "unsupported", f"SQLite does not give back what was added to it: {', '.join(added)}.", _PER_PROCESS
        )
    databases = [found for _, name, path in listed if (found := _database(connection, name, path))]
    if isinstance(databases[0].source, bytes):
        ctx.note(connection, "detached", "The SQLite database is in memory, and arrives as a private copy.")
    else:
        ctx.note(connection, "reopened", "The SQLite database is connected to again, with the same settings.")
    pragmas = {name: row[0] for name in _PRAGMAS.split() for row in _rows(connection, f"pragma {name}")}
    detect_types = raw_memory.detect_types_of(connection)
    settings = {
        name: getattr(connection, name)
        for name in ("isolation_level", "row_factory", "text_factory", "autocommit")
        if hasattr(sqlite3.Connection, name)
    }
    steps = *assignments(settings), (_register, _registered(sqlite3.converters), _registered(sqlite3.adapters))
    return with_state(connection, state_of(connection), _connect, databases, pragmas, detect_types, then=steps)


def _register(connection: object, converters: dict[Any, Any], adapters: dict[Any, Any]) -> None:
    sqlite3.converters.update(converters)
    sqlite3.adapters.update(adapters)


def _registered(table: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the converters or adapters that the program has added, or has put in place of sqlite3's own."""
    return {key: function for key, function in table.items() if package_of(function) != "sqlite3"}


def changes_in_memory(connection: Any) -> int:
    """Returns how many rows a connection has written to a database in memory, or 0 if it has a file."""
    with contextlib.suppress(sqlite3.Error):  # it is closed
        return 0 if _rows(connection, "pragma database_list")[0][2] else connection.total_changes
    return 0


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _database(connection: Any, name: str, path: str) -> _SqliteDatabase | None:
    """Returns how to open one of the connection's databases again, or None for an empty temporary one."""
    if path:
        file_ref = held_files.by_name(path)
        return _SqliteDatabase(name, file_ref, _is_read_only(connection, name, file_ref.path))
    if name == "main":
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.closing(sqlite3.connect(file := pathlib.Path(folder, "copy"))) as copy:
                copy.execute("pragma synchronous = off")
                connection.backup(copy)
            return _SqliteDatabase(name, file.read_bytes())
    if _rows(connection, f"select 1 from {_quoted(name)}.sqlite_master limit 1"):
        raise Refusal("unsupported", f"Its tables in {name!r} exist only in this connection.", _PER_PROCESS)
    return None if name == "temp" else _SqliteDatabase(name, b"")


def _is_read_only(connection: Any, name: str, path: str) -> bool:
    """Whether the database was opened for reading only, which sqlite3 does not show.

    The modes of the open descriptors tell, if they all agree. Otherwise this tries a write, and rolls it back.
    """
    held = [fd for fd, target in held_files.descriptors().items() if target == path]
    kinds = {not os.lstat(f"/proc/self/fd/{fd}").st_mode & stat.S_IWUSR for fd in held}
    if len(kinds) == 1:
        return kinds.pop()
    _rows(connection, "savepoint torchferry")
    try:
        _rows(connection, f"pragma {_quoted(name)}.incremental_vacuum(1)")  # a write that touches no table
    except sqlite3.OperationalError as error:
        return "readonly" in str(error)
    finally:
        _rows(connection, "rollback to torchferry")
        _rows(connection, "release torchferry")
    return False


def _has_written(connection: Any, name: str) -> bool:
    """Whether the connection's transaction holds changes. SQLite then answers a backup with "busy"."""

    def stop(status: int, remaining: int, total: int) -> None:
        raise StopIteration(status)

    with contextlib.closing(sqlite3.connect(":memory:")) as scratch:
        try:
            connection.backup(scratch, pages=1, progress=stop, name=name)
        except StopIteration as stopped:
            return stopped.value == _BUSY  # type: ignore[no-any-return]
    return False


def _callbacks(connection: Any) -> set[str]:
    """Returns the names of the connection's collations, and of its functions that are not built in."""
    functions = {row[0] for row in _rows(connection, "pragma function_list") if not row[1]}
    return functions | {row[1] for row in _rows(connection, "pragma collation_list")}


@functools.cache
def _standard_callbacks() -> set[str]:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        return _callbacks(connection)


def _connect(cls: Any, databases: list[_SqliteDatabase], pragmas: dict[str, int], detect_types: int) -> Any:
    main, *attached = databases
    # It may be unpacked on another thread than the one that uses it.
    options = {"uri": True, "detect_types": detect_types, "check_same_thread": False}
    connection = initialized(cls, sqlite3.Connection, main.uri(), **options)
    if isinstance(main.source, bytes):
        with tempfile.TemporaryDirectory() as folder:
            (file := pathlib.Path(folder, "copy")).write_bytes(main.source)
            with contextlib.closing(sqlite3.connect(file)) as copy:
                copy.backup(connection)
    for database in attached:
        sqlite3.Cursor(connection).execute(f"attach ? as {_quoted(database.name)}", (database.uri(),))
    for name, value in pragmas.items():
        _rows(connection, f"pragma {name} = {value:d}")
    return connection


@adapter("sqlite3.Cursor")
def reduce_cursor(cursor: Any, ctx: PackContext) -> Reduced:
    # A cursor lets go of its statement with its last row.
    if cursor.description and any(type(part).__name__ == "Statement" for part in gc.get_referents(cursor)):
        raise Refusal(
            "unsupported",
            "This SQLite cursor has rows left, and reading them would take them from it.",
            "call `fetchall()` and send the rows, or keep only the connection",
        )
    ctx.note(cursor, "renewed", "The cursor arrives as a new one, with no query run.")
    steps = assignments({"row_factory": cursor.row_factory, "arraysize": cursor.arraysize})
    return with_state(cursor, state_of(cursor), _make_cursor, cursor.connection, then=steps)


def _make_cursor(cls: Any, connection: Any) -> Any:
    cursor = sqlite3.Cursor.__new__(cls)
    with contextlib.suppress(sqlite3.ProgrammingError):  # the connection is closed, so the cursor is of no use either
        sqlite3.Cursor.__init__(cursor, connection)
    return cursor


@adapter("sqlite3.Row", in_forks=None)
def reduce_row(row: Any, ctx: PackContext) -> Reduced:
    names = tuple(row.keys())
    return type(row), (ctx.state(_descriptions).setdefault(names, Call(_describing, names)), tuple(row))


def _descriptions(ctx: PackContext) -> dict[tuple[str, ...], Call]:
    """Makes the cache through which all rows that have the same columns share one cursor."""
    return {}


def _describing(names: tuple[str, ...]) -> Any:
    """Returns a cursor that has these columns. A `Row` can take its names only from a cursor."""
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        return connection.execute("select " + ", ".join(f"null as {_quoted(name)}" for name in names))
