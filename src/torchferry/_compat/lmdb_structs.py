"""The C structures of lmdb's objects, which are the only place that says what each of them belongs to."""

import struct
import sys
from typing import Any

from torchferry._compat import raw_memory
from torchferry._util.walk import Walk

#: The major versions of the Python package whose structures are as this file expects.
KNOWN_VERSIONS = ("1", "2", "3")
#: The name of the class of what `open_db` returns.
DATABASE = "_Database"
#: How the main database describes a named one: two fields, then the five of `_STATS`, then its root.
_DESCRIPTION = struct.Struct("IHH5N")
_STATS = ("depth", "branch_pages", "leaf_pages", "overflow_pages", "entries")


def check_version() -> None:
    if (version := sys.modules["lmdb"].__version__).partition(".")[0] not in KNOWN_VERSIONS:
        raise raw_memory.unknown_layout(f"lmdb {version}")


def is_database(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules["lmdb"], DATABASE))


def linked(obj: object, *kinds: str) -> list[Any]:
    """Returns the objects of these classes of lmdb to which `obj` points."""
    return raw_memory.fields(obj, *(getattr(sys.modules["lmdb"], kind) for kind in kinds))


def owner(obj: object, kind: str) -> Any:
    # The first fields link an object to its siblings, so the last is the one that it belongs to.
    return linked(obj, kind)[-1]


def children(env: object) -> list[Any]:
    """Returns the databases and transactions of `env`, which form a linked list."""
    return list(Walk({"env": env}, lambda obj: linked(obj, DATABASE, "Transaction")))[1:]


def number(database: object) -> bytes:
    """Returns the number of a database's handle, which follows the pointer to its environment."""
    after = raw_memory.structure(database).rpartition(struct.pack("P", id(owner(database, "Environment"))))[2]
    return after[: struct.calcsize("I")]


def describes(value: memoryview, stats: dict[str, int]) -> bool:
    """Whether a value in the main database is the description of a named database with these statistics."""
    return len(value) == _DESCRIPTION.size and _DESCRIPTION.unpack(value)[2:7] == tuple(map(stats.get, _STATS))


def is_at(cursor: object, address: int | None) -> bool:
    """Whether the cursor's key lies at this address in the mapped file."""
    return address in raw_memory.words(cursor)
