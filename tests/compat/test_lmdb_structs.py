"""lmdb's C structures are as torchferry expects, and a version that it does not know is refused."""

import pytest

import torchferry
from torchferry._compat import lmdb_structs, raw_memory

lmdb = pytest.importorskip("lmdb")


@pytest.fixture
def env(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=4) as env:
        yield env


def test_the_installed_version_is_known():
    assert lmdb.__version__.partition(".")[0] in lmdb_structs.KNOWN_VERSIONS


def test_objects_lead_to_what_they_belong_to(env):
    first, second = env.open_db(b"first"), env.open_db(b"second")
    with env.begin(db=first) as reader, env.begin(db=second) as other:
        assert lmdb_structs.is_database(first) and not lmdb_structs.is_database(reader)
        assert all(lmdb_structs.owner(child, "Environment") is env for child in (first, second, reader, other))
        assert lmdb_structs.owner(reader, lmdb_structs.DATABASE) is first
        assert lmdb_structs.owner(reader.cursor(), "Transaction") is reader
        assert {id(first), id(second), id(reader), id(other)} <= set(map(id, lmdb_structs.children(env)))


def test_two_handles_of_one_database_have_one_number(env):
    first, second, again = (lmdb_structs.number(env.open_db(name)) for name in (b"first", b"second", b"first"))
    assert first == again != second


def test_the_description_of_a_database_and_the_position_of_a_cursor(env):
    full, empty = env.open_db(b"full"), env.open_db(b"empty")
    with env.begin(db=full, write=True) as writer:
        writer.put(b"a", b"1"), writer.put(b"b", b"2")
    with env.begin(buffers=True) as reader:
        assert lmdb_structs.describes(reader.get(b"full"), reader.stat(full))
        assert not lmdb_structs.describes(reader.get(b"full"), reader.stat(empty))
        cursor = reader.cursor(full)
        cursor.first()
        address = raw_memory.address_of(cursor.key())
        assert lmdb_structs.is_at(cursor, address)
        cursor.next()
        assert not lmdb_structs.is_at(cursor, address)


def test_an_unknown_version_is_refused(env, monkeypatch):
    with env.begin() as reader:
        parts = [env, env.open_db(), reader, reader.cursor()]
        assert torchferry.explain(parts).ok
        monkeypatch.setattr(lmdb, "__version__", "99.0.0")
        for part in parts:
            [problem] = torchferry.explain(part).problems
            assert problem.code == "unsupported" and "per_process" in problem.fix
            assert problem.reason == "torchferry does not know how lmdb 99.0.0 lays it out in memory."
