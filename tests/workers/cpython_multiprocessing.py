"""CPython's own tests of processes, queues, pools, locks and connections, with torchferry installed.

They set the default start method, so they need a process to themselves: test_cpython.py gives them one.
"""

import importlib
import signal
import unittest

import torchferry

CASES = (
    "Process SubclassingProcess Queue Lock Semaphore Condition Event Barrier Value Array Pool PoolWorkerErrors "
    "PoolWorkerLifetime Connection PicklingConnections Poll"
)

#: The tests that torchferry fails on purpose, with the reason. docs/drop-ins.md says the same to users.
DIFFERENCES = {
    "PoolWorkerErrors.test_unpickleable_result": "its result that cannot be pickled is a lambda, which crosses",
    "Pool.test_map_unplicklable": "what `__reduce__` raises is reported in a CrossingError, with its path",
}

# Some wait for Ctrl-C, which a shell's background job ignores.
signal.signal(signal.SIGINT, signal.default_int_handler)
torchferry.install()
_found = {"__name__": __name__}
importlib.import_module("test._test_multiprocessing").install_tests_in_module_dict(_found, "spawn")
globals().update({f"WithProcessesTest{name}": _found[f"WithProcessesTest{name}"] for name in CASES.split()})
setUpModule, tearDownModule = _found["setUpModule"], _found["tearDownModule"]

for _case, _test in (name.split(".") for name in DIFFERENCES):
    unittest.expectedFailure(getattr(_found[f"WithProcessesTest{_case}"], _test))

# A third difference. It passes if the orphan speaks before it is ended, and otherwise waits for five minutes.
_found["WithProcessesTestProcess"].test_parent_process = lambda self: self.skipTest("a worker ends with its parent")
