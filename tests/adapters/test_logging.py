"""`logging`, loguru, TensorBoard, tqdm and the trackers."""

import io
import logging
import logging.handlers
import os
import threading

import pytest
import torch
import tqdm.auto
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import torchferry
from tests.support import cross, cross_twice, output_of, run_script

pytestmark = pytest.mark.usefixtures("fork_and_template")


@pytest.fixture
def log(tmp_path):
    """A logger that is not in the tree, with a file that opening again would truncate."""
    logger = logging.Logger("private")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "run.log", "w"))
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    yield logger
    handler.close()


def lines(tmp_path):
    return (tmp_path / "run.log").read_text().splitlines()


def scalars(folder, tag="loss"):
    return sorted(event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag))


def test_used_loggers_cross_twice_and_each_record_arrives_once(log, tmp_path, start):
    def probe(parts):
        log, writer, bar = parts
        log.info("worker %s", threading.Lock().locked(), extra={"lock": (n for n in ())})
        writer.add_scalar("loss", 1, 1)
        bar.update(2)
        return bar.n

    with SummaryWriter(tmp_path / "events", purge_step=0) as writer, tqdm.tqdm(total=9, initial=3) as bar:
        log.info("parent")
        writer.add_scalar("loss", 2, 0)
        assert cross_twice((log, writer, bar), probe) == 5
        assert lines(tmp_path) == ["INFO parent", "INFO worker False"]
        assert scalars(tmp_path / "events") == [1, 2]
        assert len(os.listdir(tmp_path / "events")) == 1


@pytest.fixture(autouse=True)
def no_monitor_thread(monkeypatch):
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)


def test_a_handler_that_a_worker_adds_again_does_not_repeat_records(log, tmp_path):
    [handler], named = log.handlers, logging.getLogger("tests.handlers")

    def probe(handler):
        named.addHandler(handler)
        named.warning("once")
        logging.getLogger("tests.other").addHandler(handler)
        logging.getLogger("tests.other").warning("too")
        handler.close()
        return handler, handler.baseFilename

    named.addHandler(handler)
    try:
        assert cross(handler, probe) == (handler, handler.baseFilename)
        named.warning("still open")
    finally:
        named.removeHandler(handler)
    assert sorted(lines(tmp_path)) == ["WARNING once", "WARNING still open", "WARNING too"]


def test_a_stream_handler_added_in_any_worker_gets_each_record_once():
    def probe(handler):
        logging.getLogger("tests.streams").addHandler(handler)
        logging.getLogger("tests.streams").warning("once")

    handler = logging.StreamHandler(stream := io.StringIO())
    logging.getLogger("tests.streams").addHandler(handler)
    try:
        cross(handler, probe)
        torchferry.spawn(lambda _, handler: probe(handler), (handler,))
    finally:
        logging.getLogger("tests.streams").removeHandler(handler)
    assert stream.getvalue() == "once\nonce\n"


def test_ranks_share_a_rotating_file(tmp_path):
    logger = logging.Logger("rotating")
    logger.addHandler(handler := logging.handlers.RotatingFileHandler(tmp_path / "log", maxBytes=50, backupCount=99))
    write = lambda logger: [logger.info("%d.%d", torchferry.rank(), n) for n in range(40)]
    torchferry.launch(write, logger, nprocs=2, device="cpu")
    handler.close()
    written = [line for file in tmp_path.iterdir() for line in file.read_text().split()]
    assert sorted(written) == sorted(f"{rank}.{n}" for rank in range(2) for n in range(40))


def test_an_exception_reaches_the_handler_with_its_traceback(log, tmp_path):
    def probe(log):
        try:
            {}["key"]
        except KeyError:
            log.exception("failed")

    cross(log, probe)
    assert lines(tmp_path)[:2] == ["ERROR failed", "Traceback (most recent call last):"]


def test_a_copied_handler_appends(log, tmp_path):
    log.info("first")
    copy = torchferry.loads(torchferry.dumps(log))
    copy.info("second")
    copy.handlers[0].close()
    assert lines(tmp_path) == ["INFO first", "INFO second"]


def test_ranks_may_close_the_summary_writer_and_all_is_flushed(tmp_path):
    def write(writer):
        writer.add_scalar("loss", torchferry.rank(), torchferry.rank())
        writer.add_scalars("split", {"train": torchferry.rank()}, torchferry.rank())
        if torchferry.rank():
            writer.close()
        return writer

    with SummaryWriter(tmp_path) as writer:
        returned = torchferry.launch(write, writer, nprocs=2, device="cpu")
        assert returned[0] is writer
        assert scalars(tmp_path) == [0, 1]
        files = (tmp_path / "split_train").iterdir()
        assert sorted(value for file in files for value in scalars(file, "split")) == [0, 1]


def test_a_summary_writer_made_in_a_rank_comes_back(tmp_path):
    def write(_):
        writer = SummaryWriter(tmp_path)
        writer.add_scalar("loss", 1, 0)
        return writer

    with cross(None, write) as writer:
        writer.add_scalar("loss", 2, 1)
    assert sorted(value for file in tmp_path.iterdir() for value in scalars(file)) == [1, 2]


def test_a_bar_draws_only_where_it_is_used(capfd):
    loader = torch.utils.data.DataLoader(range(3))
    with tqdm.auto.tqdm(loader, desc="busy", mininterval=60) as busy, tqdm.tqdm(total=1, desc="idle") as idle:
        capfd.readouterr()
        assert cross((busy, idle), lambda bars: len(list(bars[0]))) == 3
        drawn = capfd.readouterr().err
        assert "3/3" in drawn and "idle" not in drawn
        torchferry.launch(lambda bar: bar.update(), torchferry.proxy(busy), nprocs=2, device="cpu")
        assert busy.n == 2


# These libraries keep their state in modules, so they are kept out of the process that runs the tests.
OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
}


def test_loguru_and_the_trackers_keep_one_log_and_one_run(tmp_path):
    source = """
        import glob, os, mlflow, torch, torchferry, wandb
        from loguru import logger

        def record(who):
            import mlflow, wandb
            from loguru import logger

            logger.bind(tag="global", stream=(n for n in ())).log("NOTICE", who)
            logger.debug("too low")
            mlflow.log_metric(who, 1)

        def train(bound, run):
            record(f"rank{torchferry.rank()}")
            wandb.log({f"wandb_rank{torchferry.rank()}": 1})
            if torchferry.rank() == 0:
                def in_worker(_):
                    record("worker")
                    run.log({"wandb_worker": 1})
                    with bound.catch(message="caught"):
                        1 / 0
                    return 0
                options = {"num_workers": 1, "multiprocessing_context": torchferry.get_context()}
                list(torch.utils.data.DataLoader([0], collate_fn=in_worker, **options))
            return run

        if __name__ == "__main__":
            logger.remove()
            logger.level("NOTICE", no=25)
            logger.add("run.log", mode="w", level="INFO", format="{extra[tag]} {function} {message}")
            mlflow.set_tracking_uri(f"file://{os.getcwd()}/runs")
            with mlflow.start_run() as active, wandb.init() as run:
                record("parent")
                assert torchferry.launch(train, logger.bind(tag="bound"), run, nprocs=2, device="cpu") == [run, run]
                print(sorted(key for key in run.summary.keys() if key.startswith("wandb_")))
                [found] = mlflow.MlflowClient().search_runs([active.info.experiment_id])
                print(found.info.status, sorted(found.data.metrics), len(glob.glob("wandb/offline-run-*")))
    """
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CONFIG_", "CACHE_", "DATA_")}
    done = run_script(tmp_path, source, ferry=False, env=OFFLINE | folders)
    assert output_of(done).splitlines() == [
        "['wandb_rank0', 'wandb_rank1', 'wandb_worker']",
        "RUNNING ['parent', 'rank0', 'rank1', 'worker'] 1",
    ]
    records = sorted(line for line in lines(tmp_path) if line.startswith(("global", "bound")))
    assert records == [
        "bound in_worker caught",
        *(f"global record {who}" for who in ("parent", "rank0", "rank1", "worker")),
    ]
    assert any("1 / 0" in line for line in lines(tmp_path))
    assert "rank0" not in done.stderr and "Traceback" not in done.stderr
