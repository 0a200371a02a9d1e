"""What the user has set in a library arrives, and the library's own caches and lazy state do not."""

import argparse
import csv
import decimal
import functools
import importlib
import time

import gymnasium
import numpy as np
import pytest
import torch
import transformers
from absl import flags
from gymnasium.envs.classic_control import CartPoleEnv
from torch.utils.data._utils.collate import default_collate_fn_map

import torchferry
from torchferry._graph import ownership

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("fork_and_template")]

LIBRARY = """
    import os
    MAX_ITEMS, IMPORTED_IN = 10, os.getpid()
    _backend, _is_loud, _session = "cpu", True, None
    _builders, _parts, _hooks, _loaded, _cache = {}, {}, [], {}, {}

    def set_backend(name):
        global _backend
        _backend = name
        _cache[name] = os.getpid()
    def quiet():
        global _is_loud
        _is_loud = False
    def register_builder(name, builder): _builders[name] = builder
    def component(cls): return _parts.setdefault(cls.__name__, cls)
    def add_hook(hook): _hooks.insert(0, hook)
    def fire(): return [hook() for hook in _hooks]
    def session():
        global _session
        if _session is None:
            _session = os.getpid()
        return _session
    def load(name): return _loaded.setdefault(name, os.getpid())
    def settings(): return MAX_ITEMS, _backend, _is_loud, _builders, list(_parts), list(Plugin.known)
    def own_state(): return {session(), load("x"), _cache.setdefault("gpu", os.getpid())} == {os.getpid()}

    class Plugin:
        known = {}
        def __init_subclass__(cls): Plugin.known[cls.__name__] = cls
    add_hook(int)
"""


def in_a_rank(fn, *args):
    return torchferry.launch(fn, *args, nprocs=1, device="cpu")[0]


@pytest.mark.usefixtures("without_forks")
def test_settings_arrive_and_caches_do_not(install):
    toolkit = install("toolkit", LIBRARY, as_library=True)
    assert ownership.is_library(toolkit)
    defaults = toolkit.settings()
    assert in_a_rank(toolkit.settings) == defaults

    @toolkit.component
    class Head(toolkit.Plugin):
        pass

    toolkit.MAX_ITEMS = None
    toolkit.set_backend("gpu"), toolkit.quiet(), toolkit.register_builder("small", "a.b:Small")
    toolkit.session(), toolkit.load("x")
    for _ in range(2):
        assert in_a_rank(toolkit.settings) == (None, "gpu", False, {"small": "a.b:Small"}, ["Head"], ["Head"])
    assert in_a_rank(toolkit.own_state)
    assert in_a_rank(lambda: toolkit.IMPORTED_IN) != toolkit.IMPORTED_IN
    assert in_a_rank(lambda: in_a_rank(toolkit.settings)) == toolkit.settings()


def test_a_library_that_the_rank_imports_late(install):
    install("toolkit_late", LIBRARY, as_library=True).set_backend("gpu")
    assert in_a_rank(lambda: importlib.import_module("toolkit_late").settings()[1]) == "gpu"


@pytest.mark.usefixtures("without_forks")
def test_a_set_of_ids_stays_in_its_process_without_a_warning(install):
    toolkit = install("toolkit_ids", "_marked = set()\ndef mark(value): _marked.add(value)", as_library=True)
    toolkit.mark(id(toolkit)), toolkit.mark("name")
    assert in_a_rank(lambda: toolkit._marked) == {"name"}


def test_a_hook_shares_its_closure_with_the_function_and_keeps_its_place(install):
    toolkit, seen = install("toolkit_hooks", LIBRARY, as_library=True), []
    toolkit.add_hook(lambda: seen.append(1))
    assert in_a_rank(lambda: (toolkit.fire(), seen)) == ([None, 0], [1])


@pytest.mark.usefixtures("without_forks")
def test_what_cannot_be_sent_is_named_and_the_rest_arrives(install):
    toolkit = install("toolkit_partly", LIBRARY, as_library=True)
    toolkit.register_builder("rows", (n for n in ())), toolkit.register_builder("small", 1)
    with pytest.warns(UserWarning, match=r"cannot send `toolkit_partly._builders\['rows'\]`") as said:
        assert torchferry.launch(lambda: toolkit.settings()[3], nprocs=2, device="cpu") == [{"small": 1}] * 2
    assert [each.filename for each in said] == [__file__]
    with pytest.raises(UserWarning, match="cannot send"):
        in_a_rank(toolkit.settings)


def test_registries_of_real_libraries(monkeypatch):
    class Mine(CartPoleEnv):
        pass

    class MyConfig(transformers.PretrainedConfig):
        model_type = "mine"

    def probe():
        return (
            type(gymnasium.make("Mine-v0").unwrapped),
            type(transformers.AutoConfig.for_model("mine")),
            argparse.Namespace in torch.serialization.get_safe_globals(),
            torch.utils.data.default_collate([range(2)] * 3),
        )

    monkeypatch.setattr(transformers.CONFIG_MAPPING, "_extra_content", {})
    transformers.AutoConfig.register("mine", MyConfig)
    gymnasium.register("Mine-v0", entry_point=Mine)
    monkeypatch.setitem(default_collate_fn_map, range, lambda batch, collate_fn_map: len(batch))
    try:
        with torch.serialization.safe_globals([]):
            torch.serialization.add_safe_globals([argparse.Namespace])
            assert in_a_rank(probe) == probe() == (Mine, MyConfig, True, 3)
    finally:
        del gymnasium.registry["Mine-v0"]


def test_patches_and_global_hooks(monkeypatch):
    relu, clock, seen = torch.nn.functional.relu, time.process_time, []
    monkeypatch.setattr(torch.nn.functional, "relu", functools.wraps(relu)(lambda x, inplace: relu(x) + 1))
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: 3 * x)
    monkeypatch.setattr(torch, "load", functools.partial(torch.load, weights_only=False))
    monkeypatch.setattr(time, "process_time", lambda: -1 + 0 * clock())

    def probe():
        output = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())(torch.zeros(1))
        return output.item(), len(seen), torch.load.keywords, time.process_time()

    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1))
    with hook, pytest.warns(torchferry.WriteBackWarning, match="seen"):
        assert in_a_rank(probe) == probe() == (3, 3, {"weights_only": False}, -1)


def test_flags_and_switches():
    def probe():
        return flags.FLAGS.ferry_lr, np.geterr()["divide"], str(decimal.Decimal(1) / 3), csv.field_size_limit()

    flags.DEFINE_float("ferry_lr", 0.1, "")
    flags.FLAGS(["program", "--ferry_lr=0.5"])
    limit = csv.field_size_limit(12345)
    try:
        with np.errstate(divide="raise"), decimal.localcontext():
            decimal.getcontext().prec = 3
            assert in_a_rank(probe) == (0.5, "raise", "0.333", 12345)
    finally:
        csv.field_size_limit(limit)
        del flags.FLAGS.ferry_lr
        flags.FLAGS.unparse_flags()
