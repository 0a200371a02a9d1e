"""Programs that a guess from their text would get wrong, on each way to start ranks."""

import concurrent.futures
import contextlib
import io
import sqlite3
import types
import warnings
import weakref

import h5py
import numpy
import pandas
import pytest
import torch

import torchferry
import torchferry.testing
from tests.support import output_of, run_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.parametrize(
        "start", ["default", "template", pytest.param("fresh", marks=pytest.mark.slow)], indirect=True
    ),
    pytest.mark.usefixtures("start"),
]


def launch(fn, *args):
    return torchferry.launch(fn, *args, nprocs=2, device="cpu")


def printed(tmp_path, source):
    return output_of(run_script(tmp_path, source, ferry=False)).splitlines()


def test_only_what_is_computed_from_the_rank_differs_by_rank(tmp_path):
    source = """
        import os, random, torchferry
        from torchferry import rank as me

        LORA = {"RANK": 2}
        SLOTS = [0 for _ in range(torchferry.world_size())]
        SPLITS = [random.random() for _ in range(2)], [random.random() for _ in range(LORA["RANK"])]
        ME = me()
        SEED = 40 + int(os.environ.get("RANK", 0))

        def set_up():
            global OFFSET, ORDER
            OFFSET = 10 * me()
            ORDER = random.random()

        set_up()

        def read():
            return (SPLITS, ORDER), (ME, SEED, len(SLOTS), OFFSET)

        if __name__ == "__main__":
            (first, one), (second, other) = torchferry.launch(read, nprocs=2, device="cpu")
            print(first == second == (SPLITS, ORDER), one, other)
    """
    assert printed(tmp_path, source) == ["True (0, 40, 2, 0) (1, 41, 2, 10)"]


def test_only_the_entries_that_are_computed_from_the_rank_differ_by_rank(tmp_path):
    (tmp_path / "settings.py").write_text(
        "import os, time\nSHARED = dict(\n    rank=int(os.getenv('RANK', 0)),\n    began=time.time(),\n)"
    )
    source = """
        import argparse, dataclasses, os, random, sys, time, torchferry
        from settings import SHARED

        environment = os.environ.copy()
        CONFIG = {
            "rank": int(environment.get("RANK", 0)),
            "group": {
                "size": torchferry.world_size(),
                "began": time.time(),
            },
            "rate": 1,
            "seed": torchferry.rank(),
        }
        ONE_LINE = {"rank": torchferry.rank(), "began": time.time() if sys.version_info >= (3, 11) else 0}
        args = argparse.ArgumentParser().parse_args()
        args.count, args.local_rank = 3, 0
        args.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        SPLIT = random.sample(range(10**6), args.count + CONFIG.get("rate"))
        IS_FIRST = CONFIG["rank"] == 0

        @dataclasses.dataclass(frozen=True)
        class Options:
            began: float
            rank: int = int(os.environ.get("RANK", 0))

        options = Options(time.time())

        def read():
            began = CONFIG["group"]["began"], ONE_LINE["began"], options.began, SHARED["began"]
            ranks = CONFIG["rank"], ONE_LINE["rank"], args.local_rank, options.rank, SHARED["rank"]
            return (began, SPLIT, CONFIG["rate"], CONFIG["seed"]), ({*ranks}, CONFIG["group"]["size"], IS_FIRST)

        if __name__ == "__main__":
            CONFIG["rate"], CONFIG["seed"] = 5, 7
            with torchferry.Ranks(2, device="cpu") as ranks:
                for results in torchferry.launch(read, nprocs=2, device="cpu"), ranks.run(read), ranks.run(read):
                    (first, one), (second, other) = results
                    print(first == second == read()[0], one, other)
    """
    assert printed(tmp_path, source) == ["True ({0}, 2, True) ({1}, 2, False)"] * 3


def test_an_object_that_was_built_for_one_process_on_import_is_named(tmp_path):
    source = """
        import torch, torchferry, warnings
        from torch.utils.data import DataLoader, DistributedSampler

        model = torch.nn.Linear(1, 1).to(torchferry.device())
        loader = DataLoader(range(4), sampler=DistributedSampler(range(4), torchferry.world_size(), torchferry.rank()))

        if __name__ == "__main__":
            with warnings.catch_warnings(record=True) as caught:
                torchferry.launch(lambda: (len(loader), model.in_features), nprocs=2, device="cpu")
            print(*{str(each.message) for each in caught})
    """
    [message] = printed(tmp_path, source)
    assert message.startswith("`loader` is made from the rank on import") and "`model`" not in message


def test_what_the_caller_has_buffered_is_written_once(tmp_path):
    (info := tmp_path / "tracker-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("tracker.py,,\n")
    library = (
        "FILES = {}\ndef log(name, text): (FILES.get(name) or FILES.setdefault(name, open(name, 'a'))).write(text)"
    )
    (tmp_path / "tracker.py").write_text(library)
    source = """
        import gc, os, torchferry, tracker

        reader, writer = os.pipe()
        with open(writer, "w") as pipe:
            pipe.write("a")
            torchferry.launch(lambda: pipe.write("b"), nprocs=2, device="cpu")
        print(os.read(reader, 100).decode())
        for name in "one", "one", "two":
            tracker.log(name, "a")
            gc.freeze()
            torchferry.launch(tracker.log, name, "b", nprocs=2, device="cpu")
        for name, file in tracker.FILES.items():
            file.close()
            print(*sorted(open(name).read()), sep="")
    """
    assert printed(tmp_path, source) == ["abb", "aabbbb", "abb"]


def test_the_top_level_does_not_act_on_files_again(tmp_path):
    source = """
        import os, pathlib, shutil, torch, torchferry

        shutil.rmtree("output", ignore_errors=True)
        os.makedirs("output")
        results = open("results.txt", "w")
        torch.save(0, "output/step.pt")
        with open("runs.txt", "a") as runs:
            runs.write("run\\n")

        def work():
            return torch.load("output/step.pt"), os.path.exists("output/checkpoint")

        if __name__ == "__main__":
            print("before", file=results, flush=True)
            torch.save(7, "output/step.pt")
            pathlib.Path("output/checkpoint").touch()
            print(torchferry.launch(work, nprocs=2, device="cpu"))
            print("after", file=results, flush=True)
    """
    assert printed(tmp_path, source) == ["[(7, True), (7, True)]"]
    assert [(tmp_path / name).read_text() for name in ("results.txt", "runs.txt")] == ["before\nafter\n", "run\n"]


def test_settings_behind_a_cache_arrive_unless_they_come_from_the_rank(install):
    config = install(
        "cached_config",
        """
        import functools, os

        @functools.lru_cache
        def settings(name):
            return {"rate": 1}

        @functools.cache
        def seed():
            return int(os.environ.get("RANK", 0))
        """,
    )
    config.settings("train")["rate"], _ = 5, config.seed()
    assert launch(lambda: (config.settings("train")["rate"], config.seed())) == [(5, 0), (5, 1)]


def test_a_model_comes_back_from_behind_a_cache_and_a_read_only_mapping(install):
    zoo = install("zoo", "import functools, torch\n@functools.cache\ndef model(): return torch.nn.Linear(1, 1)")
    models, cached = types.MappingProxyType({"main": torch.nn.Linear(1, 1)}), zoo.model()

    def train(models):
        for model in (models["main"], zoo.model()):
            model.bias.data.fill_(3)

    launch(train, models)
    assert (models["main"].bias.item(), cached.bias.item()) == (3, 3)


def test_running_ranks_see_another_view_and_an_attribute_that_looks_like_a_cache():
    table = torch.arange(4.0).view(2, 2)

    class Config:
        row, options = table[0], types.SimpleNamespace(memory_sizes=[1])

    read = lambda: (Config.row.tolist(), Config.options.memory_sizes)
    with torchferry.Ranks(1, device="cpu") as ranks:
        assert ranks.run(read) == [([0, 1], [1])]
        Config.row, Config.options.memory_sizes = table[1], [2]
        assert ranks.run(read) == [([2, 3], [2])]


def test_each_item_of_a_map_starts_from_the_callers_large_array():
    def count(_, counts):
        counts[7] += 1
        return int(counts[7])

    with torchferry.Ranks(1, device="cpu") as ranks:
        assert list(ranks.map(count, range(4), torch.zeros(50_000).numpy())) == [1] * 4


def test_the_items_of_a_map_that_starts_the_ranks_are_sent(tmp_path):
    source = """
        import torch, torchferry

        with torchferry.Ranks(2, device="cpu") as ranks:
            print(list(ranks.map(int, (torch.tensor(number) for number in range(3)))))
    """
    assert printed(tmp_path, source) == ["[0, 1, 2]"]


def test_tensors_and_file_positions_are_private(tmp_path):
    (tmp_path / "rows").write_text("a\nb\n")

    def work(tensor, file):
        tensor += 1 + torchferry.rank()
        line = file.readline()
        torch.distributed.barrier()
        return tensor.item(), line

    with open(tmp_path / "rows", "rb", buffering=0) as file, pytest.warns(torchferry.WriteBackWarning):
        results = torchferry.launch(work, tensor := torch.zeros(1), file, nprocs=2, device="cpu", write_back=False)
        assert results == [(1, b"a\n"), (2, b"a\n")] and (tensor.item(), file.tell()) == (0, 0)


def test_the_callers_clean_up_does_not_run_when_a_rank_drops_its_object(tmp_path):
    (path := tmp_path / "cache").touch()
    holder = types.SimpleNamespace(things=[{1}])
    holder.reference = weakref.ref(holder.things[0], lambda _: path.unlink())
    with pytest.warns(torchferry.WriteBackWarning):
        torchferry.launch(lambda holder: holder.things.clear(), holder, nprocs=1, device="cpu", write_back=False)
    assert path.exists()


def test_hydras_resolvers_and_matplotlibs_settings_arrive(tmp_path):
    source = """
        import hydra.core.singleton, matplotlib, torchferry
        from omegaconf import OmegaConf

        def read(config):
            return config.rate, matplotlib.rcParams["font.size"]

        if __name__ == "__main__":
            OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
            matplotlib.rc("font", size=31)
            print(torchferry.launch(read, OmegaConf.create({"rate": "${twice:4}"}), nprocs=1, device="cpu"))
    """
    assert printed(tmp_path, source) == ["[(8, 31.0)]"]


def test_spacys_extensions_and_rdkits_properties_arrive(tmp_path):
    source = """
        import torchferry
        from rdkit import Chem
        from spacy.tokens import Doc
        from spacy.vocab import Vocab

        def read(molecule):
            return Doc(Vocab(), ["word"])._.label, molecule.GetProp("label"), molecule.GetAtomWithIdx(0).GetProp("role")

        if __name__ == "__main__":
            Doc.set_extension("label", default="none")
            molecule = Chem.MolFromSmiles("CO")
            molecule.SetProp("label", "toxic")
            molecule.GetAtomWithIdx(0).SetProp("role", "carbon")
            print(torchferry.launch(read, molecule, nprocs=1, device="cpu"))
    """
    assert printed(tmp_path, source) == ["[('none', 'toxic', 'carbon')]"]


def test_a_plugin_carries_the_state_of_its_library(tmp_path):
    (info := tmp_path / "engine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: engine\nVersion: 1.0\n")
    (info / "RECORD").write_text("engine.py,,\n")
    (info / "entry_points.txt").write_text("[torchferry.state]\nengine = engine:carry")
    # The C library keeps this setting, where no comparison of variables can find it.
    library = "import csv\ndef limit(*size): return csv.field_size_limit(*size)\ndef carry(): return limit, (limit(),)"
    (tmp_path / "engine.py").write_text(library)
    source = """
        import engine, torchferry

        if __name__ == "__main__":
            engine.limit(77)
            print(torchferry.launch(engine.limit, nprocs=1, device="cpu"))
    """
    assert printed(tmp_path, source) == ["[77]"]


def test_ranks_are_forks_by_default_and_asking_for_gpus_does_not_change_that(start, tmp_path):
    source = """
        import torch, torchferry

        torchferry.install()
        torch.cuda.is_available()
        steps = (number for number in range(3))
        print(torchferry.explain(steps).ok, len({*torchferry.launch(id, made := [], nprocs=2), id(made)}) == 1)
    """
    assert printed(tmp_path, source) == [f"False {start == 'default'}"]


def test_assert_crosses_never_forks():
    with pytest.raises(AssertionError, match="generator"):
        torchferry.testing.assert_crosses(number for number in range(3))


def test_a_model_and_a_connection_deep_in_a_long_list_are_found(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as connection:
        rows = [types.SimpleNamespace(number=number) for number in range(30_000)]
        rows[12_345].model, rows[23_456].database = {"in": [torch.nn.Linear(1, 1)]}, connection

        def work(rows, connection, callers):
            rows[12_345].model["in"][0].bias.data.fill_(3)
            return rows[23_456].database is connection, id(connection) != callers

        assert launch(work, rows, connection, id(connection)) == [(True, True)] * 2
        assert rows[12_345].model["in"][0].bias.item() == 3


def test_the_top_level_does_not_repeat_an_update_of_a_database_or_a_text_file(tmp_path):
    source = """
        import os, sqlite3, torchferry

        database = sqlite3.connect("runs.db", isolation_level=None)
        database.create_function("twice", 1, lambda number: 2 * number)  # a rank must keep its own connection
        database.executescript("drop table if exists scores; create table scores (score)")
        database.execute(f"alter table scores add column note_{os.getpid()}")
        database.cursor().execute("delete from scores")
        database.executemany("insert into scores (score) values (?)", [[1]])
        database.execute("update scores set score = score + 1")
        database.execute("create temporary table seen as select value from json_each('[3]')")
        with open("runs.txt", "r+") as counter:
            run = int(counter.read()) + 1
            counter.seek(0)
            counter.write(str(run))

        def work():
            database.execute("insert into scores (score) select twice(value) from seen")
            return run

        if __name__ == "__main__":
            database.execute("insert into scores (score) values (4)")
            print(torchferry.launch(work, nprocs=1, device="cpu"), open("runs.txt").read())
            print(database.execute("select * from scores").fetchall())
    """
    (tmp_path / "runs.txt").write_text("7")
    assert printed(tmp_path, source) == ["[8] 8", "[(2, None), (4, None), (6, None)]"]


def test_the_top_level_does_not_repeat_an_update_of_a_binary_file(tmp_path):
    source = """
        import h5py, numpy, threading, torchferry, zipfile

        with open("runs.bin", "r+b") as counter:
            run = counter.read(1)[0] + 1
            counter.seek(0)
            counter.write(bytes([run]))
            counter.seek(0)
            assert counter.read(1)[0] == run
        with zipfile.ZipFile("runs.zip", "a") as archive:
            archive.writestr(str(run), "")
        with open("runs.h5", "r+b") as raw, h5py.File(raw, "r+") as file:
            file[str(run)] = [run]
            assert file[str(run)][0] == run
        slots = open("slots.bin", "r+b", buffering=0)
        slots.truncate(2)
        slots.write(b"a")
        mapped = numpy.memmap("mapped.bin", mode="r+")
        OWN = (each for each in [(slots, mapped)])  # it cannot cross, so a rank uses what its top level has opened

        def work():
            file, array = next(OWN)
            file.write(b"b")
            array[0] = 9

        if __name__ == "__main__":
            with open("slots.bin", "ab") as file:
                file.write(b"c")
            torchferry.launch(work, nprocs=1, device="cpu")
            print(open("runs.bin", "rb").read()[0], zipfile.ZipFile("runs.zip").namelist(), [*h5py.File("runs.h5")])
            print(open("slots.bin").read(), mapped[0])
    """
    for name in ("runs.bin", "slots.bin", "mapped.bin"):
        (tmp_path / name).write_bytes(b"\7")
    h5py.File(tmp_path / "runs.h5", "w").close()
    assert printed(tmp_path, source) == ["8 ['8'] ['8']", "abc 9"]


def test_the_top_level_spoils_no_compressed_or_mapped_file(tmp_path):
    source = """
        import gzip, numpy, torchferry

        log = gzip.open("g.gz", "wt")
        log.write("top ")
        features = numpy.lib.format.open_memmap("features.npy", mode="w+", shape=(2,), dtype=int)
        features[:] = 0

        if __name__ == "__main__":
            features[:] = 5
            print(torchferry.launch(lambda: features.tolist(), nprocs=1, device="cpu"), numpy.load("features.npy"))
            log.write("end")
            log.close()
            print(gzip.open("g.gz", "rt").read())
    """
    assert printed(tmp_path, source) == ["[[5, 5]] [5 5]", "top end"]


def test_the_top_level_does_not_write_through_a_mapping_again(tmp_path):
    source = """
        import numpy, torchferry

        counts = numpy.load("counts.npy", mmap_mode="r+")
        counts[0] += 1
        numpy.memmap("counts.npy", offset=counts.offset + 8 * 1000, dtype=int)[0] += 1
        OWN = (each for each in [counts])  # it cannot cross, so a rank uses what its top level has mapped

        def work():
            next(OWN)[1] = 5
            return type(numpy.memmap("counts.npy")).__name__

        if __name__ == "__main__":
            print(*torchferry.launch(work, nprocs=1, device="cpu"), numpy.load("counts.npy")[[0, 1, 1000]])
    """
    numpy.save(tmp_path / "counts.npy", numpy.zeros(2000, int))
    assert printed(tmp_path, source) == ["memmap [1 5 1]"]


def test_running_ranks_leave_the_blocks_that_their_first_call_was_in(tmp_path):
    source = """
        import numpy, torch, torchferry, unittest.mock
        import torch.nn.functional as F

        def read():
            product = torch.ones(1, 1) @ torch.ones(1, 1)
            return product.dtype, product.is_inference(), F.relu(-product).item(), str(numpy.array([1 / 3]))

        if __name__ == "__main__":
            patch = unittest.mock.patch.object(F, "relu", lambda values: values)
            for block in torch.autocast("cpu"), torch.inference_mode(), patch, numpy.printoptions(precision=2):
                with torchferry.Ranks(1, device="cpu") as ranks:
                    with block:
                        assert ranks.run(read) == [read()]
                    print(ranks.run(read) == [read()])
    """
    assert printed(tmp_path, source) == ["True"] * 4


def test_a_logger_that_a_rank_keeps_in_a_global_is_finalized(tmp_path):
    source = """
        import torchferry

        class Log:
            def __del__(self):
                print("finalized")

        def work():
            global LOG
            LOG = Log()

        if __name__ == "__main__":
            torchferry.launch(work, nprocs=1, device="cpu")
    """
    assert printed(tmp_path, source) == ["finalized"]


def test_a_rank_ends_although_it_has_left_an_executor_running():
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        assert torchferry.launch(lambda pool: pool.submit(abs, -2).result(), pool, nprocs=1, timeout=60) == [2]


def test_a_loader_whose_persistent_workers_have_run_and_the_batches_that_they_sent():
    loader = torch.utils.data.DataLoader(torch.ones(2), 2, num_workers=1, persistent_workers=True)
    batches = list(loader)

    def work(loader, batch):
        batch *= 2
        torch.distributed.barrier()
        return [each.tolist() for each in (batch, *loader)]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torchferry.WriteBackWarning)
        results = torchferry.launch(work, loader, batches[0], nprocs=2, device="cpu", write_back=False)
    assert results == [[[2, 2], [1, 1]]] * 2
    assert [each.tolist() for each in (*batches, *loader)] == [[1, 1]] * 2
    with pytest.raises(torchferry.CrossingError):
        launch(next, iter(loader))


def test_an_import_in_a_rank_does_not_undo_the_callers_settings(tmp_path):
    (tmp_path / "common.py").write_text(
        "import logging, numpy, os, torch\n"
        "os.environ['PRECISION'], _ = 'fp32', numpy.seterr(divide='ignore')\n"
        "torch.set_default_dtype(torch.float32), torch.manual_seed(0), logging.getLogger('run').setLevel(10)"
    )
    source = """
        import logging, numpy, os, torch, torchferry

        os.makedirs("work", exist_ok=True)
        os.chdir("work")
        os.environ["FLAGS"] = os.environ.get("FLAGS", "") + "-x"
        os.environ["CACHE"] = f"cache-{torchferry.rank()}"

        def read():
            seed = torch.initial_seed()
            __import__("common")
            settings = os.environ["PRECISION"], os.environ["FLAGS"], os.getcwd(), numpy.geterr()["divide"]
            return *settings, torch.get_default_dtype(), logging.getLogger("run").level, seed == torch.initial_seed()

        if __name__ == "__main__":
            import common

            os.environ["PRECISION"], _ = "bf16", numpy.seterr(divide="raise")
            torch.set_default_dtype(torch.float64), logging.getLogger("run").setLevel(40)
            print(torchferry.launch(read, nprocs=2, device="cpu") == [read()] * 2)
            print(*torchferry.launch(os.getenv, "CACHE", nprocs=2, device="cpu"))
    """
    assert printed(tmp_path, source) == ["True", "cache-0 cache-1"]


def test_defaults_sentinels_and_a_classs_registry_are_the_callers(tmp_path):
    source = """
        import time, torchferry, yaml

        UNSET, LIMIT, BEGAN = object(), 5, time.time()

        def read(began=BEGAN):
            return began, LIMIT is UNSET, yaml.safe_load("!twice 2")

        if __name__ == "__main__":
            LIMIT = UNSET
            yaml.add_constructor("!twice", lambda loader, node: 2 * int(node.value), Loader=yaml.SafeLoader)
            print(torchferry.launch(read, nprocs=1, device="cpu") == [(BEGAN, True, 4)])
    """
    assert printed(tmp_path, source) == ["True"]


def test_the_top_level_repeats_no_effect_through_a_library_a_thread_or_an_exit_handler(tmp_path):
    (tmp_path / "options.py").write_text("open('options.txt', 'w').write('old')")
    source = """
        import atexit, concurrent.futures, h5py, importlib.util, os, pandas, pathlib, shutil, torchferry

        os.makedirs("scratch", exist_ok=True)
        atexit.register(shutil.rmtree, "scratch", ignore_errors=True)
        pandas.DataFrame({"a": [1]}).to_parquet("rows.parquet")
        pandas.DataFrame({"a": [1], "b": [1]}).to_parquet("parts", partition_cols=["a"])
        with h5py.File("runs.h5", "a") as runs:
            runs.attrs["count"] = runs.attrs.get("count", 0) + 1
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(pathlib.Path("thread.txt").write_text, "old").result()
        spec = importlib.util.spec_from_file_location("options", "options.py")
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        pathlib.Path("stamp").touch()

        if __name__ == "__main__":
            pandas.DataFrame({"a": [1, 2]}).to_parquet("rows.parquet")
            texts = [pathlib.Path("thread.txt"), pathlib.Path("options.txt")]
            [path.write_text("new") for path in texts], os.utime("stamp", (1, 1))
            torchferry.launch(int, nprocs=2, device="cpu")
            print(os.path.exists("scratch"), len(pandas.read_parquet("rows.parquet")), len(os.listdir("parts/a=1")))
            print(h5py.File("runs.h5").attrs["count"], *map(pathlib.Path.read_text, texts), os.stat("stamp").st_mtime)
    """
    assert printed(tmp_path, source) == ["True 2 1", "1 new new 1.0"]


def test_a_top_level_that_refuses_to_run_twice_is_told_why_it_did(start, tmp_path):
    source = """
        import os, sys, torchferry

        if os.path.exists("output"):
            sys.exit("It exists.")
        os.mkdir("output")

        if __name__ == "__main__":
            torchferry.launch(int, nprocs=1, device="cpu")
    """
    ended = run_script(tmp_path, source, ferry=False)
    assert (ended.returncode, "top level again" in ended.stderr) == ((0, False) if start == "default" else (1, True))


def test_a_script_without_a_guard_is_told_that_its_rank_is_the_callers(tmp_path):
    source = """
        import os, torchferry

        IS_FIRST = int(os.environ.get("RANK", 0)) == 0
        torchferry.launch(lambda: IS_FIRST, nprocs=1, device="cpu")
    """
    assert "`IS_FIRST` is computed from the rank" in run_script(tmp_path, source, ferry=False).stderr


def test_a_value_from_the_rank_is_followed_through_modules_that_never_mention_it(tmp_path):
    (tmp_path / "first.py").write_text("import os\ndef number(): return int(os.environ.get('RANK', 0))")
    (tmp_path / "second.py").write_text("from first import number as position")
    (tmp_path / "third.py").write_text("import second\nSEED = 40 + second.position()\ndef seed(): return SEED")
    source = """
        import third, torchferry

        print(torchferry.launch(third.seed, nprocs=2, device="cpu"))
    """
    assert printed(tmp_path, source) == ["[40, 41]"]


def test_what_a_call_of_running_ranks_writes_is_there_when_it_returns(tmp_path):
    source = """
        import torchferry

        LOG = open("global.txt", "w")

        def write(files, text):
            for file in (LOG, *files):
                file.write(text)

        if __name__ == "__main__":
            files = open("plain.txt", "w"), open("both.txt", "w+")
            with torchferry.Ranks(1, device="cpu") as ranks:
                for text in "ab":
                    ranks.run(write, files, text)
                    print(*(open(file.name).read() for file in (LOG, *files)))
    """
    assert printed(tmp_path, source) == ["a a a", "ab ab ab"]


def test_running_ranks_hold_no_pipe_or_lock_and_remove_no_folder_of_the_callers(tmp_path):
    source = """
        import fcntl, os, shutil, subprocess, tempfile, torchferry

        class Scratch:
            def __init__(self):
                self.path = tempfile.mkdtemp(dir=".")

            def close(self):
                shutil.rmtree(self.path, ignore_errors=True)

            def __del__(self):
                self.close()

        if __name__ == "__main__":
            with torchferry.Ranks(1, device="cpu") as ranks:
                encoder = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
                ranks.run(int)
                encoder.communicate(timeout=60)
            with torchferry.Ranks(1, device="cpu") as ranks:
                with open("lock", "w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    ranks.run(int)
                fcntl.flock(open("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
                scratch = Scratch()
                print(*(ranks.run(lambda each: os.path.exists(each.path), scratch) for _ in range(3)))
    """
    assert printed(tmp_path, source) == ["[True] [True] [True]"]


def test_running_ranks_keep_what_they_have_cached_unless_the_caller_clears_it(install):
    cached = "".join(f"@functools.cache\ndef {name}(): return RATE\n" for name in ("rate", "first"))
    config = install("rates", f"import functools\nRATE = 1\n{cached}")
    read = lambda: (config.rate(), config.first())
    with torchferry.Ranks(1, device="cpu") as ranks:
        assert ranks.run(read) == [(1, 1)]
        config.RATE = 2
        config.rate.cache_clear()
        assert ranks.run(read) == [(2, 1)]


def test_an_entry_that_the_caller_may_have_overridden_is_the_callers_and_is_named(tmp_path):
    source = """
        import os, torchferry

        CONFIG = {"rank": torchferry.rank()}
        CONFIG["seed"] = 42 + torchferry.rank()

        if __name__ == "__main__":
            CONFIG.update(seed=7)
            print(torchferry.launch(lambda: [*CONFIG.values()], nprocs=2, device="cpu"))
    """
    ended = run_script(tmp_path, source, ferry=False)
    assert ended.stdout == "[[0, 7], [1, 7]]\n" and "`CONFIG.seed` is computed from the rank" in ended.stderr


def test_a_thread_of_the_function_writes_while_another_imports_a_module(tmp_path):
    (tmp_path / "slow.py").write_text("import gates\nif gates.IN_RANK: gates.BEGUN.set(), gates.WRITTEN.wait(60)")
    (tmp_path / "gates.py").write_text("from threading import Event\nIN_RANK, BEGUN, WRITTEN = [], Event(), Event()")
    source = """
        import concurrent.futures, gates, pathlib, torchferry

        def work():
            gates.IN_RANK.append(True)
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(__import__, "".join(["sl", "ow"]))
                gates.BEGUN.wait(1)
                pool.submit(pathlib.Path("result").write_text, "new").result()
                gates.WRITTEN.set()

        if __name__ == "__main__":
            import slow

            pathlib.Path("result").write_text("old")
            torchferry.launch(work, nprocs=1, device="cpu", write_back=False)
            print(pathlib.Path("result").read_text())
    """
    assert printed(tmp_path, source) == ["new"]


def test_each_item_of_a_map_starts_from_the_callers_table_files_and_mode(tmp_path):
    def use(_, table, files):
        table["a"] *= 2
        has_gradients = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        return int(table["a"].sum()), [len(list(file)) for file in files], has_gradients

    (tmp_path / "rows").write_text("a\nb\n")
    with open(tmp_path / "rows") as file, torchferry.Ranks(1, device="cpu") as ranks:
        results = ranks.map(use, range(3), pandas.DataFrame({"a": [1]}), [file, io.StringIO("a\n")])
        assert list(results) == [(2, [2, 1], True)] * 3


def test_a_model_in_an_array_of_objects_comes_back():
    (population := numpy.empty((2, 200), object))[1, 7] = torch.nn.Linear(1, 1)
    launch(lambda: population[1, 7].bias.data.fill_(3).item())
    assert population[1, 7].bias.item() == 3


def test_the_modes_of_a_scripted_module_come_back():
    model = torch.jit.script(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1)))
    launch(lambda: next(model.children()).eval().training)
    assert [each.training for each in model.modules()] == [True, False, True]


def test_what_a_librarys_with_block_sets_holds_in_the_ranks_until_it_ends(tmp_path):
    source = """
        import pandas, torchferry

        def read():
            return pandas.get_option("display.precision")

        if __name__ == "__main__":
            with torchferry.Ranks(1, device="cpu") as ranks:
                with pandas.option_context("display.precision", 2):
                    print(ranks.run(read), torchferry.launch(read, nprocs=1, device="cpu"))
                print(ranks.run(read) == [read()])
    """
    assert printed(tmp_path, source) == ["[2] [2]", "True"]
