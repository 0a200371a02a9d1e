"""An SQLite connection that skips the writes of a top level that runs again. `file_effects` says why.

A scratch copy would not do. The database may be a dataset of many gigabytes, and the rank may go on to write results
through this very connection. So it is the real database, and SQLite itself tells which statements would change it.
"""

import functools
import sqlite3
from collections.abc import Callable
from typing import Any

_WRITES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)


class Cursor(sqlite3.Cursor):
    def _skipping(self, method: str, *args: Any) -> Any:
        try:
            return getattr(super(), method)(*args)
        except sqlite3.DatabaseError as error:
            if str(error) != "not authorized":
                raise
            return self

    execute: Any = functools.partialmethod(_skipping, "execute")
    executemany: Any = functools.partialmethod(_skipping, "executemany")
    executescript: Any = functools.partialmethod(_skipping, "executescript")


class Connection(sqlite3.Connection):
    def skip_writes_while(self, is_repeating: Callable[[], object]) -> None:
        """`create` and `drop` count too, since they insert into `sqlite_master` and delete from it."""

        def authorize(action: int, table: str | None, column: str | None, database: str | None, _: str | None) -> int:
            # SQLite also asks to update the schema when it declares a virtual table, such as `json_each`.
            is_declaring = (action, table) == (sqlite3.SQLITE_UPDATE, "sqlite_master")
            is_altering = (action, table) == (sqlite3.SQLITE_ALTER_TABLE, "main")
            is_write = is_altering or (action in _WRITES and database == "main" and not is_declaring)
            return sqlite3.SQLITE_DENY if is_write and is_repeating() else sqlite3.SQLITE_OK

        self.set_authorizer(authorize)

    def cursor(self, factory: Any = Cursor) -> Any:
        return super().cursor(factory)

    def _with_cursor(self, method: str, *args: Any) -> Any:
        return getattr(self.cursor(), method)(*args)

    execute: Any = functools.partialmethod(_with_cursor, "execute")
    executemany: Any = functools.partialmethod(_with_cursor, "executemany")
    executescript: Any = functools.partialmethod(_with_cursor, "executescript")
