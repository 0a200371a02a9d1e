"""A rank finds in the user's modules what the caller would."""

import ctypes
import functools
import importlib
import os
import sys

import pytest

import torchferry
from tests.support import output_of, run_script

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("fork_and_template")]


def in_a_rank(fn, *args):
    return torchferry.launch(fn, *args, nprocs=1, device="cpu")[0]


def test_globals_class_attributes_and_what_functions_keep(install):
    config = install(
        "config",
        """
        import enum, functools, torch
        LR, GONE, TABLE, ACT = 0.1, 1, {"a": [1]}, abs
        MODEL = torch.nn.Linear(1, 1)
        class Mode(enum.Enum):
            TRAIN = 1
        class Net:
            dropout, gone, heads = 0.0, 1, []
            def name(self): return "old"
            def size(self): return 1
        def counted(function):
            calls = []
            @functools.wraps(function)
            def wrapper():
                calls.append(1)
                return function(), len(calls)
            return wrapper
        @counted
        def table(): return TABLE
        def remember(value=None, seen=[]):
            seen += [value] * bool(value)
            return seen, remember.note
        remember.note = None
        def read():
            net = Net()
            return (LR, "GONE" in globals(), ACT, MODEL.bias.item(), Mode.TRAIN, table(), remember(),
                    net.dropout, hasattr(net, "gone"), net.heads, net.name(), net.size())
        """,
    )
    config.LR, config.ACT, config.Net.dropout, config.remember.note = 0.5, round, 0.3, "set"
    del config.GONE, config.Net.gone
    config.TABLE["a"].append(2)
    config.Net.heads.append("extra")
    config.Net.name = lambda self: "new"
    config.Net.size = functools.wraps(size := config.Net.size)(lambda self: size(self) + 1)
    config.table(), config.remember("earlier")
    with pytest.warns(torchferry.WriteBackWarning, match="calls"):
        assert in_a_rank(lambda: config.read()) == config.read()


def test_an_argument_that_is_also_a_global_stays_one_object(install):
    models = install("models", "import torch\nMODEL = torch.nn.Linear(1, 1)\ndef same(model): return model is MODEL")
    assert in_a_rank(models.same, models.MODEL)


def test_a_module_that_the_rank_imports_by_a_computed_name(install):
    install("plugin_b", "GAIN = 1").GAIN = 5
    assert in_a_rank(lambda letter: importlib.import_module(f"plugin_{letter}").GAIN, "b") == 5


def test_an_object_is_rebuilt_after_the_settings_that_it_reads_have_arrived(install):
    store = install(
        "store",
        """
        OPTIONS = {"root": "default"}
        class Reader:
            def __getstate__(self): return True
            def __setstate__(self, _): self.root = OPTIONS["root"]
        """,
    )
    store.OPTIONS["root"] = "chosen"
    assert in_a_rank(lambda reader: reader.root, store.Reader()) == "chosen"


def test_what_the_top_level_computes_from_the_rank_stays_the_ranks_own(install):
    install("where", "import os\ndef own():\n    return int(os.environ.get('RANK', 0))\nRANK = own()")
    job = install(
        "job", "from where import RANK\nFILES, SEED = [*'abcd'][RANK::2], 1\nLR = 1\ndef read(): return FILES, LR"
    )
    job.LR = 2
    assert torchferry.launch(job.read, nprocs=2, device="cpu") == [(["a", "c"], 2), (["b", "d"], 2)]


def test_so_do_a_class_attribute_a_choice_of_function_and_a_name_from_a_star_import(install):
    install("place", "import os\nRANK = int(os.environ.get('RANK', 0))")
    source = """
        from place import *
        pick = max if RANK == 0 else min
        class Config:
            rank = RANK
        def read(): return RANK, pick(1, 2), Config.rank
    """
    assert torchferry.launch(install("starred", source).read, nprocs=2, device="cpu") == [(0, 2, 0), (1, 1, 1)]


def test_a_parser_of_the_top_level_parses_as_before(install):
    source = "import argparse\nPARSER = argparse.ArgumentParser()\ndef parse(): return vars(PARSER.parse_args([]))"
    command_line = install("command_line", source)
    command_line.PARSER.add_argument("--lr", default=0.1)
    assert in_a_rank(command_line.parse) == {"lr": 0.1}


def test_an_address_that_the_top_level_made_is_not_replaced(install):
    source = """
        import ctypes, types
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        TEXT = types.SimpleNamespace(address=libc.strdup(b"own" * 100_000))
        def address(): return TEXT.address
    """
    native = install("native", source)
    assert in_a_rank(lambda: ctypes.string_at(native.address(), 3)) == b"own"


@pytest.mark.usefixtures("without_forks")
def test_a_value_that_cannot_cross_is_patched_where_it_can_be_and_named_where_not(install):
    source = "OPTIONS = {'lr': 0.1, 'rows': (n for n in 'ab'), 'more': None}\ndef read(): return OPTIONS['lr']"
    options = install("options", source)
    options.OPTIONS["lr"] = 0.5
    with pytest.warns(UserWarning, match=r"cannot send `options.OPTIONS\['more'\]`, so the ranks have"):
        options.OPTIONS["more"] = (n for n in "cd")
        assert in_a_rank(options.read) == 0.5


def test_a_value_that_cannot_cross_and_is_unchanged_needs_no_warning(install):
    rows = install("rows", "ROWS = (n for n in 'ab')\ndef read(): return list(ROWS)")
    assert in_a_rank(rows.read) == ["a", "b"]


def test_a_file_that_was_replaced_by_an_older_one_is_not_imported(install):
    old = install("old", "def depth(): return 1")
    with open(old.__file__, "w") as file:
        file.write("def depth(): return 22")
    os.utime(old.__file__, (1e9, 1e9))
    assert in_a_rank(old.depth) == 1


@pytest.mark.usefixtures("without_forks")
def test_a_module_whose_file_was_edited_does_not_act_on_files_again(install, tmp_path):
    log = tmp_path / "imports.txt"
    edited = install("edited", f"with open({str(log)!r}, 'a') as log: log.write('x')\ndel log\ndef depth(): return 1")
    assert in_a_rank(edited.depth) == 1
    with open(edited.__file__, "w") as file:
        file.write("def depth(): return 22")
    assert (in_a_rank(edited.depth), log.read_text()) == (1, "x")


def test_a_submodule_that_its_package_makes_is_the_ranks_own(tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").write_text(
        "import sys, types\n"
        "kinds = sys.modules['shop.kinds'] = types.ModuleType('shop.kinds')\n"
        "exec('class Batch: pass', vars(kinds))\n"
        "def check(batch, cls=kinds.Batch): return isinstance(batch, cls)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    shop = importlib.import_module("shop")
    try:
        with torchferry.get_context().Pool(1) as pool:
            assert pool.apply(shop.check, (shop.kinds.Batch(),))
    finally:
        del sys.modules["shop"], sys.modules["shop.kinds"]


def test_loads_gives_a_lambda_the_senders_globals_and_changes_no_module(install):
    scaling = install("scaling", "SCALE, SEEN = 1, []\ndef make(): return lambda x: SEEN.append(x) or x * SCALE")
    assert torchferry.loads(torchferry.dumps(scaling.make()))(2) == 2 and scaling.SEEN == [2]
    scaling.SCALE = 10
    data, scaling.SCALE = torchferry.dumps(scaling.make()), 3
    assert torchferry.loads(data)(2) == 20 and scaling.SCALE == 3


def test_a_class_that_crosses_again_brings_what_has_changed_and_keeps_what_the_worker_has_counted():
    class Config:
        lr, calls, extra = 0.1, 0, None

    def task():
        Config.calls += 1
        return Config.lr, Config.calls, hasattr(Config, "extra")

    with torchferry.get_context().Pool(1) as pool:
        assert pool.apply(task) == (0.1, 1, True)
        Config.lr = 0.2
        del Config.extra
        assert pool.apply(task) == (0.2, 2, False)
    assert Config.calls == 0


@pytest.mark.usefixtures("without_forks")
def test_a_guarded_script_and_a_loader_inside_the_rank(tmp_path):
    source = """
        import random, torch, torchferry, warnings
        FILES = random.sample(range(100), 100)
        STREAM = (n for n in range(3))
        class Rows(torch.utils.data.Dataset):
            scale = 1
            def __len__(self): return 1
            def __getitem__(self, index): return self.scale

        def train():
            context = torchferry.get_context()
            loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context=context)
            return FILES, int(*loader), next(STREAM)

        if __name__ == "__main__":
            setattr(Rows, "scale", 7)
            next(STREAM)
            with warnings.catch_warnings(record=True) as said:
                print(torchferry.launch(train, nprocs=2, device="cpu") == [(FILES, 7, 0)] * 2)
            print([str(each.message).partition(",")[0] for each in said])
    """
    assert output_of(run_script(tmp_path, source, ferry=False)) == "True\n['torchferry cannot send `STREAM`']\n"
