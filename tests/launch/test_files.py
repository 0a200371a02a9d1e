"""What ranks write outside their objects: files, rows and log records."""

import locale
import logging
import pathlib
import sqlite3
import threading

import numpy as np
import pytest
import torch

import torchferry
from torchferry import launch, rank

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning")


def replace(path):
    (own := path.with_suffix(f".{rank()}")).write_text("1")
    own.replace(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.save(path, np.ones(1)),
        lambda path: torch.save(1, path),
        lambda path: path.write_text("1"),
        replace,
    ],
    ids=["numpy", "torch", "pathlib", "rename"],
)
def test_a_file_that_both_ranks_write_is_named(write, tmp_path):
    with pytest.warns(torchferry.FerryWarning, match=r"wrote the same file(.|\n)*scores\.npy: ranks 0, 1"):
        launch(write, tmp_path / "scores.npy", nprocs=2)


def test_appending_caches_and_a_file_for_each_rank_are_not(tmp_path):
    def work(folder):
        with open(folder / "log", "a") as file:
            file.write(f"{rank()}")
        for name in (f"scores{rank()}", ".cache/kernel", "/dev/null"):
            pathlib.Path(folder, name).write_text("1")
        (folder / "to flock").write_text("")

    (tmp_path / ".cache").mkdir()
    launch(work, tmp_path, nprocs=2)
    assert sorted((tmp_path / "log").read_text()) == ["0", "1"]


def test_rows_in_a_database_in_memory_are_named():
    (database := sqlite3.connect(":memory:")).execute("create table scores (score)")
    with pytest.warns(torchferry.WriteBackWarning, match="database: The ranks changed their copies"):
        launch(lambda database: database.execute("insert into scores values (1)").rowcount, database, nprocs=1)
    database.close()


def test_a_converter_that_replaces_sqlites_own_and_the_locale_arrive(monkeypatch):
    def work(database):
        return database.execute("select '2020-01-02' as 'day [date]'").fetchone()[0], locale.setlocale(locale.LC_TIME)

    monkeypatch.setitem(sqlite3.converters, "DATE", lambda text: text.split(b"-"))
    database, before = (
        sqlite3.connect(":memory:", detect_types=sqlite3.PARSE_COLNAMES),
        locale.setlocale(locale.LC_TIME),
    )
    locale.setlocale(locale.LC_TIME, "C.UTF-8")
    try:
        assert launch(work, database, nprocs=1) == [([b"2020", b"01", b"02"], "C.UTF-8")]
    finally:
        locale.setlocale(locale.LC_TIME, before)
        database.close()


class HidesArguments(logging.Filter):
    def filter(self, record):
        record.msg, record.args = f"+{record.msg}", tuple("***" if each == "secret" else each for each in record.args)
        return "drop" not in record.msg


def test_a_loggers_filters_apply_once_to_the_ranks_records(caplog, monkeypatch):
    def work():
        logging.getLogger("job.step").warning("%s for %r", "secret", torch.ones(1))
        logging.getLogger("job.step").warning("drop this")

    monkeypatch.setattr(logging.getLogger("job.step"), "filters", [HidesArguments()])
    monkeypatch.setattr(logging.getLogger("job"), "handlers", [caplog.handler])
    launch(work, nprocs=1)
    assert caplog.messages == ["+*** for tensor([1.])"] * 2


def test_a_filter_sees_the_parts_of_a_record_as_they_were_logged(caplog, monkeypatch):
    def hide(record):
        for part in (record.msg, record.args):
            if isinstance(part, dict):
                part["password"] = "***"
        if isinstance(record.args, tuple):
            record.args = tuple("***" if each == "secret" else each for each in record.args)
        return vars(record).get("step", 0) % 2 == 0

    def work():
        (log := logging.getLogger("job")).addFilter(lambda record: True)
        log.warning("%s: %.1f after %d", "secret", torch.ones(()), np.int64(3))
        log.warning("%s", {"password": "secret", "rate": range(2)})
        log.warning({"password": "secret"}, extra={"step": np.int64(2)})
        log.warning("odd", extra={"step": np.int64(3)})

    monkeypatch.setattr(logging.getLogger("job"), "filters", [lambda record: hide(record)])
    launch(work, nprocs=1)
    assert caplog.messages == ["***: 1.0 after 3", "{'password': '***', 'rate': range(0, 2)}", "{'password': '***'}"]


@pytest.mark.parametrize(
    "key",
    [
        "postgres://me:hunter2@db/runs",
        "s3://AKIA:a'b/hunter2@bucket",
        "https://host/data?access_token=hunter2&page=1",
        "host=db password=hunter2",
    ],
)
def test_credentials_in_a_key_reach_no_message(key, without_forks):
    with pytest.raises(torchferry.CrossingError) as refused:
        launch(len, {key: (each for each in ())}, nprocs=1)
    with pytest.warns(torchferry.WriteBackWarning, match=r"\*\*\*") as said:
        launch(lambda stores: stores[key].append(1), {key: [threading.Lock()]}, nprocs=1)
    assert "hunter2" not in f"{refused.value} {refused.value.report.problems} {said[0].message}"
