"""The template is reused while it matches the parent, and replaced when it does not."""

import os
import signal
import sys

import pytest
import torch

import torchferry
from tests.support import cross, is_gone, until
from torchferry._workers.template import client

pytestmark = pytest.mark.usefixtures("without_forks")


def template():
    return cross(None, lambda _: os.getppid())


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Installs a module from its source, and imports it here. The template that saw it is retired afterwards."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    name = f"library_{tmp_path.name}"

    def install(source):
        (folder / f"{name}.py").write_text(f"import os\nIMPORTED_IN = os.getpid()\n{source}")
        return __import__(name)

    yield install
    sys.modules.pop(name, None)
    client.templates().fork_unsafe.discard(name)
    client.templates().retire()


def test_it_is_reused_whatever_happens_to_variables_that_no_import_has_read(monkeypatch):
    first = template()
    monkeypatch.setenv("SOME_FLAG", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    assert cross(None, lambda _: (os.getppid(), os.environ["SOME_FLAG"])) == (first, "1")
    assert first != os.getpid()


def test_a_library_that_copies_the_environment_does_not_make_every_variable_matter(library, monkeypatch):
    monkeypatch.setenv("SOME_FLAG", "1")
    first = cross(library("ALL = dict(os.environ), os.environ.copy(), [*os.environ.items()]"), lambda _: os.getppid())
    monkeypatch.setenv("SOME_FLAG", "2")
    assert template() == first


def test_an_import_sees_the_callers_directory_and_arguments_and_can_keep_what_it_called(library, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    first = template()
    monkeypatch.setattr(sys, "argv", ["train.py", "--fast"])
    (tmp_path / "settings").write_text("mine")
    source = "import sys; from os import stat; SEEN = open('settings').read(), sys.argv[:], stat in os.supports_fd"
    seen = cross(library(source), lambda module: (module.IMPORTED_IN, *module.SEEN, module.stat, module.stat("/")[1]))
    assert seen == (first, "mine", ["train.py", "--fast"], True, os.stat, os.stat("/")[1])


def test_it_is_replaced_when_an_import_would_find_another_file(library, monkeypatch, tmp_path):
    module = library("FOUND = os.path.exists('settings')")
    assert not cross(module, lambda module: module.FOUND)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings").touch()
    with torchferry.get_context().Pool(1) as pool:
        assert pool.apply(lambda: module.FOUND)


@pytest.mark.slow
def test_it_is_replaced_when_a_variable_or_a_file_that_it_imported_changes(library, monkeypatch):
    module = library("MODE = os.environ.get('LIBRARY_MODE')")
    probe = lambda module: (os.getppid() == module.IMPORTED_IN, module.MODE)
    assert cross(module, probe) == (True, None)
    old = template()
    monkeypatch.setenv("LIBRARY_MODE", "fast")
    assert cross(module, probe) == (True, "fast")
    until(lambda: is_gone(old))
    library("MODE = 'upgraded'")
    assert cross(module, probe) == (True, "upgraded")


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "import threading; ready = threading.Event(); threading.Thread(target=ready.wait, daemon=True).start()",
        pytest.param("RANK = os.environ.get('RANK')", marks=pytest.mark.slow),
    ],
    ids=["starts a thread", "reads the rank"],
)
def test_an_import_that_would_make_forking_unsafe_is_left_to_the_workers(library, source):
    module = library(source)
    assert cross(module, lambda module: os.getpid() == module.IMPORTED_IN and "torch._dynamo" in sys.modules)
    if hasattr(module, "ready"):
        module.ready.set()


@pytest.mark.slow
def test_one_that_dies_or_stops_is_replaced_unnoticed():
    def kill_template():
        os.kill(os.getppid(), signal.SIGKILL) if torchferry.rank() == 0 else None
        torch.distributed.barrier()
        return torchferry.rank()

    assert torchferry.launch(kill_template, nprocs=2, device="cpu") == [0, 1]
    stopped = template()
    os.kill(stopped, signal.SIGSTOP)
    assert template() != stopped


def test_a_rank_can_compute_on_threads_after_the_parent_has():
    square = torch.ones(400, 400)
    assert cross(square @ square, lambda m: (torch.set_num_threads(2), (m @ m)[0, 0].item())[1]) == 400**3


def test_the_workers_of_a_rank_come_from_the_same_template():
    def probe(_):
        with torchferry.get_context().Pool(1) as pool:
            return pool.apply(os.getppid) == os.getppid()

    assert cross(None, probe)


def test_warm_imports_in_the_background_and_refuses_a_wrong_name():
    torchferry.warm("colorsys")
    assert cross(None, lambda _: "colorsys" in sys.modules)
    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        torchferry.warm("no_such_module")


def test_a_wrong_start_path_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHFERRY_START", "frsh")
    with pytest.raises(ValueError, match="'template' or 'fresh', not 'frsh'"):
        template()


def test_a_library_that_looks_for_pytest_does_not_cost_each_test_a_template(library, monkeypatch):
    module = library("TESTING = 'PYTEST_CURRENT_TEST' in os.environ")
    first = cross(module, lambda _: os.getppid())
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "the next test")
    assert template() == first
