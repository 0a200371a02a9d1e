"""The public surface as it was released. Programs depend on all of it, so a line here may be added but not changed."""

import dataclasses
import importlib
import inspect
import pickle
import pkgutil

import pytest

import torchferry
from torchferry import _cli

MODULES = ("torchferry", "torchferry.testing", "torchferry.lightning", "torchferry.huggingface")
SIGNATURES = """
    torchferry.CrossingError(report='')
    torchferry.Entry(path, code, kind, reason, fix='', alternative='', where='', count=1)
    torchferry.Handle()
    torchferry.Handle.fetch(self, rank=0)
    torchferry.Ranks(nprocs=None, *, device=None, backend=None, unsendable='error', timeout=None)
    torchferry.Ranks.close(self)
    torchferry.Ranks.keep(self, fn, /, *args)
    torchferry.Ranks.map(self, fn, items, /, *args)
    torchferry.Ranks.run(self, fn, /, *args, write_back=None, timeout=None)
    torchferry.Refusal(code, reason, fix)
    torchferry.Report(problems=<factory>, notes=<factory>, sizes=<factory>, action='sent to the workers')
    torchferry.Report.to_dict(self)
    torchferry.Report.to_json(self)
    torchferry.Size(path, kind, bytes, parts=<factory>)
    torchferry.Summary(processes, shared, seconds, models, whole, notes)
    torchferry.Summary.to_json(self)
    torchferry.ddp(module, **options)
    torchferry.device()
    torchferry.dumps(obj)
    torchferry.explain(obj, *, name=None)
    torchferry.gather(outputs)
    torchferry.get_context()
    torchferry.install(*, unsendable='error')
    torchferry.launch(fn, /, *args, nprocs=None, device=None, backend=None, write_back=None, unsendable='error', timeout=None)
    torchferry.loads(data)
    torchferry.local_rank()
    torchferry.parallel(module, *, nprocs=None, device=None, exact_random=True)
    torchferry.per_process(factory)
    torchferry.proxy(obj)
    torchferry.rank()
    torchferry.rebuildable(cls)
    torchferry.register(cls, reducer)
    torchferry.rowwise(function=None, /, *, shared=())
    torchferry.shard(loader, *, rank=None, world_size=None, seed=None, uneven=None)
    torchferry.spawn(fn, args=(), nprocs=1, join=True, daemon=False, start_method='spawn')
    torchferry.summary(*, reset=False)
    torchferry.to_device(batch, device=None, *, non_blocking=False)
    torchferry.uninstall()
    torchferry.warm(*modules)
    torchferry.world_size()
    torchferry.testing.DoesNotCross(report='')
    torchferry.testing.assert_crosses(obj)
    torchferry.lightning.FerryStrategy(*, unsendable='error', **options)
    torchferry.huggingface.evaluate(trainer, eval_dataset=None, **options)
    torchferry.huggingface.predict(trainer, test_dataset, **options)
    torchferry.huggingface.train(trainer, *, resume_from_checkpoint=None, ignore_keys_for_eval=None, **launch_options)
"""  # noqa: E501
PINNED = {line.partition("(")[0].strip(): line[line.index("(") :] for line in SIGNATURES.strip().splitlines()}
#: The bases that a program may catch or test for, and the attributes that it may read.
CLASSES = {
    "torchferry.CrossingError": ((pickle.PicklingError,), ()),
    "torchferry.FerryWarning": ((UserWarning,), ()),
    "torchferry.WriteBackWarning": ((torchferry.FerryWarning,), ()),
    "torchferry.NotSplitWarning": ((torchferry.FerryWarning,), ()),
    "torchferry.RankError": ((RuntimeError,), ("rank", "exitcode")),
    "torchferry.Report": ((), ("ok", "headline")),
    "torchferry.testing.DoesNotCross": ((torchferry.CrossingError, AssertionError), ()),
    "torchferry.lightning.FerryStrategy": ((), ("strategy_name", "accelerator")),
}
_UNSENDABLE = ("error", ("error", "proxy", "drop", "fork"))
_PROGRAM = {"-m": (False, None), "program": (None, None)}
#: The default and the choices of each argument.
FLAGS = {
    "run": {
        "--nprocs": (None, None),
        "--device": (None, None),
        "--compile": (False, None),
        "--check": (False, None),
        "--report": (None, None),
        "--no-exact-random": (True, None),
        "--unsendable": _UNSENDABLE,
        **_PROGRAM,
    },
    "check": {"--json": (False, None), "--stock": (False, None), "--unsendable": _UNSENDABLE, **_PROGRAM},
    "doctor": {"--json": (False, None)},
}


def without_types(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def exported(module):
    module = importlib.import_module(module)
    return {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__ if name != "__version__"}


@pytest.mark.parametrize("name", PINNED)
def test_a_signature_is_as_released(name):
    assert without_types(pkgutil.resolve_name(name)) == PINNED[name]


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_its_bases_and_attributes(name):
    cls, (bases, attributes) = pkgutil.resolve_name(name), CLASSES[name]
    assert [base for base in bases if not issubclass(cls, base)] == []
    assert [each for each in attributes if not hasattr(cls, each)] == []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_function_class_and_method_is_pinned(module):
    found = exported(module)
    for name, cls in list(found.items()):
        members = vars(cls).items() if isinstance(cls, type) else ()
        found |= {f"{name}.{key}": value for key, value in members if inspect.isfunction(value) and key[0] != "_"}
    assert found.keys() - PINNED.keys() - CLASSES.keys() == set()


def test_the_methods_of_a_share():
    share = torchferry.shard([0, 1])
    methods = share.set_epoch, share.state_dict, share.load_state_dict
    assert list(map(without_types, methods)) == ["(epoch)", "()", "(state_dict)"]


@pytest.mark.parametrize("module", ["torchferry", "torchferry.testing"])
def test_a_public_class_shows_its_public_module_and_pickles_by_it(module):
    for name, cls in exported(module).items():
        if isinstance(cls, type):
            assert f"{cls.__module__}.{cls.__qualname__}" == name
            assert pickle.loads(pickle.dumps(cls)) is cls


def test_a_report_crosses_with_its_entries():
    report = torchferry.explain([bytes(100_000), (n for n in ())])
    assert (type(report.problems[0]), type(report.sizes[0])) == (torchferry.Entry, torchferry.Size)
    for copy in (pickle.loads(pickle.dumps(report)), torchferry.loads(torchferry.dumps(report))):
        assert copy == report
    assert list(report.to_dict()) == ["ok", *(field.name for field in dataclasses.fields(report))]


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags_of_a_command(command):
    actions = [each for each in _cli.parsers()[1][command]._actions if each.dest != "help"]
    found = {" ".join(each.option_strings) or each.dest: (each.default, each.choices) for each in actions}
    assert found == FLAGS[command]


@pytest.mark.parametrize("arguments", [["--version"], *([command, "--help"] for command in FLAGS)], ids=" ".join)
def test_the_command_line_offers(arguments, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        _cli.main(arguments)
    assert f"torchferry {arguments[0].replace('--version', torchferry.__version__)}" in capsys.readouterr().out
