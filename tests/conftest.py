import importlib.metadata
import os
import signal

import psutil
import pytest
import torch
from packaging.version import Version

from tests import leaks, support, system
from torchferry._context import HiddenThreads, process
from torchferry._workers import fork_safety

# trl would report each trainer to the hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell has its background jobs ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_too_new(item):
    wanted = [("torch", *on.args) for on in item.iter_markers("min_torch")]
    wanted += [on.args[:2] for on in item.iter_markers("min_version")]
    return any(Version(importlib.metadata.version(package)) < Version(version) for package, version in wanted)


def pytest_collection_modifyitems(config, items):
    # Deselected, because a skip would fail in CI, and nothing that CI could install would let these tests pass.
    too_new = list(filter(_is_too_new, items))
    if too_new:
        config.hook.pytest_deselected(items=too_new)
        items[:] = [item for item in items if item not in too_new]
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        for need in item.iter_markers("needs"):
            if reason := system.reason_to_skip(*need.args):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("cuda"):
        _fail_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        _fail_in_ci(report)
    return report


def _fail_in_ci(report):
    if os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Only tests marked cuda may be skipped in CI: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Looks for leaks once the test's own fixtures have let go of what they hold."""
    result = yield
    before, item.funcargs = item.stash.get(_BEFORE, None), {}
    if before is not None and (left := leaks.since(before)):
        pytest.fail(f"The test left behind: {left}", pytrace=False)
    return result


_BEFORE = pytest.StashKey()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    before = leaks.snapshot()
    result = yield
    item.stash[_BEFORE] = before  # not after a failure, whose traceback holds on to everything
    return result


@pytest.fixture(scope="module", autouse=True)
def _forkable():
    """Has each file start as a user's process does, in which ranks are forks.

    pytest-xdist talks to its workers through a thread, and libraries leave theirs running after earlier files. No rank
    needs those, but any of them would send all later launches to the template.
    """
    process.state(HiddenThreads).update(thread.id for thread in psutil.Process().threads() if thread.id != os.getpid())
    yield
    # A Python thread cannot be hidden, so a file must end those that it starts.
    support.until(lambda: "the thread" not in str(fork_safety.obstacle(for_loader=False, any_threads=False)))


@pytest.fixture
def without_forks(monkeypatch):
    """For a test of what pickling does or refuses, or of the template, as after the caller has used a GPU."""
    monkeypatch.setenv("TORCHFERRY_FORK", "0")


def pytest_generate_tests(metafunc):
    names = set(metafunc.fixturenames)
    if "fork_and_template" in names and not names & {"start", "without_forks"}:
        starts = ["default", pytest.param("template", marks=pytest.mark.slow)]
        metafunc.parametrize("fork_and_template", starts, indirect=True)


@pytest.fixture
def fork_and_template(request, monkeypatch):
    """For a file of tests of how objects cross. A fork pickles little, so by itself it would leave most untested."""
    for name, value in support.STARTS[getattr(request, "param", "default")].items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def in_empty_folder(tmp_path_factory, monkeypatch):
    support.empty(folder := tmp_path_factory.getbasetemp() / "working")
    monkeypatch.chdir(folder)


@pytest.fixture(params=support.STARTS)
def start(request, monkeypatch):
    """Runs a test on each way to start workers."""
    for name, value in support.STARTS[request.param].items():
        monkeypatch.setenv(name, value)
    return request.param
