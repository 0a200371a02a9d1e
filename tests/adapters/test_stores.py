"""h5py, lmdb, sqlite3 and pyarrow."""

import contextlib
import datetime
import io
import os
import sqlite3
import types

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torchferry
from tests.support import cross, cross_twice

pytestmark = pytest.mark.usefixtures("fork_and_template")


def codes(obj):
    return [problem.code for problem in torchferry.explain(obj).problems]


def copy_of(obj):
    return torchferry.loads(torchferry.dumps(obj))


def write_hdf5(path, start=0):
    with h5py.File(path, "w") as file:
        rows = file.create_dataset("train/rows", data=np.arange(start, start + 6), chunks=(2,))
        rows.attrs["unit"] = "m"
        rows.dims[0].label = "row"
        file["names"] = ["één", "twee"]
        file["kind"] = np.dtype("i2")
        file.attrs["tail"] = rows.regionref[4:]
        file["links"] = np.array([rows.ref], h5py.ref_dtype)
    return path


def write_lmdb(path, value=b"jpeg"):
    with lmdb.open(str(path), max_dbs=3) as env:
        for name in (b"images", b"labels"):  # alike in all but their values
            with env.begin(env.open_db(name), write=True) as writer:
                writer.put(b"0", name + value)
                writer.put(b"1", name)
    return str(path)


def write_sqlite(path, name="cat"):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("create table labels(name)")
        connection.executemany("insert into labels values (?)", [(name,), ("dog",)])
    return path


def write_parquet(path, start=0):
    pq.write_table(pa.table({"n": [start, start + 1], "word": ["a", "b"]}), path)
    return str(path)


def write_arrow(path, rows=3):
    table = pa.table({"n": np.arange(rows)})
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write(table)
    return str(path)


def read_all(held):
    return (
        held.rows[1:3].tolist(),
        bytes(held.reader.get(b"0")),
        held.connection.execute("select name from labels").fetchall(),
        held.parquet.read().to_pydict(),
        held.batches.get_batch(0).to_pydict(),
    )


def test_used_stores_cross_twice_after_a_chdir_and_are_left_as_they_were(tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    with (
        h5py.File(write_hdf5("a.h5")) as file,
        lmdb.open(write_lmdb("db"), readonly=True, lock=False, max_dbs=2) as env,
        contextlib.closing(sqlite3.connect(write_sqlite("a.db"))) as connection,
        pq.ParquetFile(write_parquet("a.parquet")) as parquet,
        pa.memory_map(write_arrow("a.arrow")) as mapped,
    ):
        held = types.SimpleNamespace(
            rows=file["train/rows"],
            reader=env.begin(env.open_db(b"labels")),
            connection=connection,
            parquet=parquet,
            batches=pa.ipc.open_file(mapped),
        )
        files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        expected = read_all(held)
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        assert cross_twice(held, read_all) == expected
        if start == "template":
            assert read_all(cross(held, lambda held: held)) == expected
        assert read_all(held) == expected
        assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files


OPENERS = {
    "h5py": (write_hdf5, h5py.File),
    "lmdb": (lambda path, *_: lmdb.open(str(path), subdir=False).close(), lambda p: lmdb.open(str(p), subdir=False)),
    "sqlite": (write_sqlite, sqlite3.connect),
    "parquet": (write_parquet, pq.ParquetFile),
    "arrow": (write_arrow, lambda path: pa.memory_map(str(path))),
}


@pytest.mark.parametrize("kind", OPENERS)
def test_a_replaced_or_deleted_store_is_refused(tmp_path, kind):
    write, open_ = OPENERS[kind]
    write(path := tmp_path / "store")
    write(tmp_path / "new", 7)
    with contextlib.closing(open_(path)) as store:
        assert codes(store) == []
        os.replace(tmp_path / "new", path)
        assert codes(store) == ["file-changed"]
        path.unlink()
        assert codes(store) == ["file-changed"]
        assert not path.exists()


@pytest.mark.parametrize("kind", OPENERS)
def test_a_store_replaced_on_the_way_is_not_read(tmp_path, kind):
    write, open_ = OPENERS[kind]
    write(path := tmp_path / "store")
    write(tmp_path / "new", 7)
    with contextlib.closing(open_(path)) as store:
        data = torchferry.dumps(store)
    os.replace(tmp_path / "new", path)
    with pytest.raises(Exception, match="replaced by another file"):
        torchferry.loads(data)


def test_closed_stores_arrive_closed(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5")) as file:
        rows = file["train/rows"]
    with lmdb.open(str(tmp_path / "db")) as env, env.begin() as reader:
        pass
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        cursor = connection.cursor()
    with pq.ParquetFile(write_parquet(tmp_path / "a.parquet")) as parquet:
        pass
    file, rows, env, reader, connection, cursor, parquet = copy_of(
        (file, rows, env, reader, connection, cursor, parquet)
    )
    assert not file and not rows and parquet.closed and parquet.metadata.num_rows == 2
    for use in (env.stat, reader.id, connection.cursor, cursor.fetchall):
        with pytest.raises((lmdb.Error, sqlite3.ProgrammingError)):
            use()


def test_all_that_is_in_an_hdf5_file(tmp_path):
    def probe(parts):
        file, group, rows, attrs, dims, names, floats, kind, keys, links, region = parts
        seen = (
            (list(group), attrs["unit"], dims[0].label, names[0], floats[:1].dtype, kind.dtype, list(keys)),
            (file[links[0]] == rows, rows[region].tolist(), file.id.get_access_plist().get_cache()[2], file.mode),
        )
        file.close()
        return seen, bool(rows)

    with h5py.File(write_hdf5(tmp_path / "a.h5"), rdcc_nbytes=12345, locking=False) as file:
        rows = file["train/rows"]
        parts = file, file["train"], rows, rows.attrs, rows.dims, file["names"].asstr(), rows.astype("f4"), file["kind"]
        parts += file.keys(), file["links"][:], file.attrs["tail"]
        assert cross(parts, probe) == probe(parts)


def test_a_dataset_behind_an_external_link(tmp_path):
    write_hdf5(tmp_path / "other.h5", start=10)
    with h5py.File(write_hdf5(tmp_path / "a.h5"), "r+") as file:
        file["far"] = h5py.ExternalLink("other.h5", "/train/rows")
    with h5py.File(tmp_path / "a.h5") as file:
        assert cross(file["far"], lambda rows: rows[0]) == 10


def test_hdf5_in_memory_and_on_file_objects(tmp_path):
    path = write_hdf5(tmp_path / "a.h5")
    with (
        h5py.File("scratch", "w", driver="core", backing_store=False) as scratch,
        h5py.File(path, driver="core") as loaded,
        h5py.File(io.BytesIO(path.read_bytes())) as buffered,
    ):
        scratch["train/rows"] = [0, 1]

        def probe(files):
            files[0]["added"] = 1
            return [file["train/rows"][1] for file in files]

        assert cross_twice([scratch, loaded, buffered], probe) == [1, 1, 1]
        assert "added" not in scratch


def test_hdf5_being_written_is_refused_unless_it_allows_readers(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        rows = file.create_dataset("rows", data=[1, 2], maxshape=(None,))
        [problem] = torchferry.explain({"rows": rows}, name="job").problems
        assert (problem.path, problem.code) == ("job['rows']", "open-for-writing")
        assert cross(torchferry.proxy(file), lambda file: file.create_dataset("more", data=[3])[0]) == 3
        assert file["more"][0] == 3
        file.swmr_mode = True
        rows[0] = 5
        assert cross(rows, lambda rows: rows[:].tolist()) == [5, 2]


def test_lmdb_databases_transactions_and_cursors(tmp_path):
    with lmdb.open(write_lmdb(tmp_path / "db"), readonly=True, max_dbs=2, readahead=False) as env:
        images, labels = env.open_db(b"images"), env.open_db(b"labels")
        reader = env.begin(buffers=True)
        cursor = reader.cursor(labels)
        cursor.last()

        def probe(parts):
            reader, cursor, images, labels, env = parts
            values = [reader.get(b"0", db=database) for database in (images, labels)]
            return [bytes(v) for v in values], type(values[0]), bytes(cursor.key()), bytes(cursor.value()), env.flags()

        parts = reader, cursor, images, labels, env
        assert cross_twice(parts, probe) == probe(parts)


@pytest.mark.slow
def test_an_environment_that_the_receiver_has_open_is_used(tmp_path):
    with lmdb.open(path := write_lmdb(tmp_path / "db"), readonly=True) as env:
        data = torchferry.dumps(env)
    with lmdb.open(path, readonly=True) as env:
        dataset = types.SimpleNamespace(env=env)
        assert torchferry.loads(data) is dataset.env


def test_ranks_write_to_one_lmdb_environment(tmp_path):
    def put(env):
        with env.begin(write=True) as writer:
            writer.put(b"%d" % torchferry.rank(), b"")
        return env

    with lmdb.open(str(tmp_path / "db")) as env:
        assert torchferry.launch(put, env, nprocs=2, device="cpu") == [env, env]
        assert env.stat()["entries"] == 2


def test_lmdb_is_refused_where_a_second_process_would_see_or_do_harm(tmp_path):
    with lmdb.open(str(tmp_path / "unlocked"), lock=False) as env:
        assert codes(env) == ["open-for-writing"]
    with lmdb.open(str(tmp_path / "db")) as env, env.begin() as reader:
        with env.begin(write=True) as writer:
            writer.put(b"0", b"")
            assert codes(env) == codes(writer) == ["open-for-writing"]
        assert codes(env) == []
        assert codes(reader) == ["file-changed"]


def test_sqlite_keeps_its_settings(tmp_path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "DAY", lambda text: datetime.date.fromisoformat(text.decode()))
    path = write_sqlite(tmp_path / "odd ?#% name.db")
    options = {"detect_types": sqlite3.PARSE_COLNAMES, "isolation_level": None, "timeout": 7}
    with (
        contextlib.closing(sqlite3.connect(path)),
        contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, **options)) as connection,
    ):
        connection.row_factory, connection.text_factory = sqlite3.Row, bytes
        connection.execute("pragma foreign_keys = on")
        connection.execute("attach ? as more", [str(write_sqlite(tmp_path / "more.db", "owl"))])
        cursor = connection.cursor()
        rows = cursor.execute("select name from labels").fetchall()

        def probe(parts):
            connection, cursor, rows = parts
            with pytest.raises(sqlite3.OperationalError, match="readonly"):
                connection.execute("delete from labels")
            [row] = cursor.execute("""select name, '2020-01-02' as "day [day]" from more.labels limit 1""")
            pragmas = [connection.execute(f"pragma {name}").fetchone()[0] for name in ("foreign_keys", "busy_timeout")]
            return dict(row), pragmas, connection.isolation_level, cursor.connection is connection, rows[1]["name"]

        assert cross((connection, cursor, rows), probe) == probe((connection, cursor, rows))


def test_sqlite_in_memory_is_a_private_copy():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript("create table labels(name); insert into labels values ('cat')")

        def probe(connection):
            connection.execute("insert into labels values ('dog')")
            return connection.execute("select count(*) from labels").fetchone()[0]

        assert cross_twice(connection, probe) == 2
        assert probe(connection) == 2


def test_sqlite_is_refused_rather_than_changed(tmp_path):
    with contextlib.closing(sqlite3.connect(write_sqlite(tmp_path / "a.db"))) as connection:
        connection.execute("insert into labels values ('owl')")
        assert codes(connection) == ["open-for-writing"]
        assert connection.in_transaction
        connection.commit()
        cursor = connection.execute("select name from labels")
        assert codes(cursor) == ["unsupported"]
        assert len(cursor.fetchall()) == 3
        assert codes(cursor) == []
        connection.execute("create temp table seen(name)")
        assert codes(connection) == ["unsupported"]
        connection.execute("drop table seen")
        connection.create_function("lower", 1, str.casefold)
        assert "lower" in torchferry.explain(connection).problems[0].reason


def test_a_connection_that_is_always_in_a_transaction_crosses_until_it_writes(tmp_path):
    class Pep249(sqlite3.Connection):
        autocommit = False  # an argument of `connect` from Python 3.12

    with contextlib.closing(sqlite3.connect(write_sqlite(tmp_path / "a.db"), factory=Pep249)) as connection:
        connection.execute("begin")
        assert codes(connection) == []
        connection.execute("delete from labels")
        assert codes(connection) == ["open-for-writing"]


def test_arrow_files_keep_their_position(tmp_path):
    (path := tmp_path / "bytes").write_bytes(b"0123456789")
    with open(path, "rb") as plain:
        files = [pa.OSFile(str(path)), pa.memory_map(str(path)), pa.BufferReader(b"0123456789"), pa.PythonFile(plain)]
        files.append(pa.fs.LocalFileSystem().open_input_file(str(path)))
        assert [file.read(2) for file in files] == [b"01"] * 5
        assert cross(files, lambda files: [file.read(2) for file in files]) == [b"23"] * 5
        assert [file.read(2) for file in files] == [b"23"] * 5


def test_parquet_shards_that_differ_only_in_their_middle_are_told_apart(tmp_path):
    shards = []
    for index in range(2):
        values = np.zeros(50_000, "int64")
        values[25_000] = index
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(pa.table({"n": values}), tmp_path / f"{index}", **options)
        shards.append(pq.ParquetFile(tmp_path / f"{index}"))
    assert [shard.read()["n"][25_000].as_py() for shard in copy_of(shards)] == [0, 1]


def test_parquet_keeps_its_column_types(tmp_path):
    with pq.ParquetFile(write_parquet(tmp_path / "a"), read_dictionary=["word"], memory_map=True) as file:
        assert copy_of(file).read() == file.read()


def test_a_mapped_arrow_table_is_mapped_again(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", rows=100_000)
    table = pa.ipc.open_file(pa.memory_map(path)).read_all().slice(5)

    def probe(table):
        with open("/proc/self/maps") as maps:
            return table["n"][0].as_py(), path in maps.read()

    assert cross_twice(table, probe) == (5, True)
    assert copy_of(pa.ipc.open_file(path)).read_all().num_rows == 100_000


def test_arrow_writers_are_refused_and_go_on_working(tmp_path):
    table = pa.table({"n": [1]})
    with pq.ParquetWriter(tmp_path / "a", table.schema) as writer, pa.OSFile(str(tmp_path / "b"), "w") as file:
        assert codes(writer) == codes(file) == ["open-for-writing"]
        cross((torchferry.proxy(writer), table), lambda both: both[0].write_table(both[1]))
    assert pq.read_table(tmp_path / "a") == table
