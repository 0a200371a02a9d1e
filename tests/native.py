"""A small C library, compiled on first use, and a Python class that holds an opaque pointer into it."""

import ctypes
import functools
import hashlib
import importlib
import os
import subprocess
import tempfile

from tests import system

SOURCE = r"""
#include <stdlib.h>
#include <unistd.h>

typedef struct { double gain; long calls; long pid; } engine;
typedef struct { int count; double *values; const char *name; double (*each)(double); } series;

engine *engine_new(double gain) {
    engine *e = malloc(sizeof *e);
    *e = (engine){gain, 0, getpid()};
    return e;
}
void engine_free(engine *e) { free(e); }
double engine_gain(engine *e) { return e->gain; }
void engine_set_gain(engine *e, double gain) { e->gain = gain; }
long engine_calls(engine *e) { return e->calls; }
long engine_pid(engine *e) { return e->pid; }

void engine_scale(engine *e, float *values, long count) {
    long calls = e->calls;  /* not atomic: two callers at once would lose a call */
    for (long i = 0; i < count; i++) values[i] *= e->gain;
    usleep(50);
    e->calls = calls + 1;
}

double twice(double x) { return 2 * x; }
double apply(double (*function)(double), double x) { return function(x); }
double series_sum(series *s) {
    double sum = 0;
    for (int i = 0; i < s->count; i++) sum += s->each(s->values[i]);
    return sum;
}
"""


@functools.cache
def library_path():
    """The compiled library. Every process of a test run finds the same file.

    Without a compiler this skips the test. A test that first gets here in a worker needs the mark `needs("compiler")`.
    """
    folder = os.path.join(tempfile.gettempdir(), f"torchferry-tests-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    assert os.stat(folder).st_uid == os.getuid(), f"{folder} belongs to another user"
    path = os.path.join(folder, f"libengine-{hashlib.sha256(SOURCE.encode()).hexdigest()[:12]}.so")
    if not os.path.exists(path):
        if reason := system.reason_to_skip("compiler"):
            importlib.import_module("pytest").skip(reason)  # not at the top, where every worker would import it
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = os.path.join(scratch, "engine.so")
            subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", built, "-"], input=SOURCE.encode(), check=True)
            os.replace(built, path)
    return path


class Opaque(ctypes.Structure):
    pass


@functools.cache
def library():
    loaded = ctypes.CDLL(library_path())
    handle, double, long = ctypes.POINTER(Opaque), ctypes.c_double, ctypes.c_long
    for name, (result, *arguments) in {
        "engine_new": (handle, double),
        "engine_free": (None, handle),
        "engine_gain": (double, handle),
        "engine_set_gain": (None, handle, double),
        "engine_calls": (long, handle),
        "engine_pid": (long, handle),
        "engine_scale": (None, handle, ctypes.c_void_p, long),
    }.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


class Engine:
    """Cannot cross as it is, because of `handle`. To try `rebuildable`, decorate a subclass, and leave this one be."""

    def __init__(self, gain=2.0):
        self.handle = library().engine_new(gain)

    def scale(self, tensor):
        """`tensor` times the gain."""
        result = tensor.detach().float().contiguous().clone()
        self.scale_in_place(result)
        return result

    def scale_in_place(self, tensor):
        if not tensor.numel():
            raise ValueError("nothing to scale")
        library().engine_scale(self.handle, tensor.data_ptr(), tensor.numel())

    @property
    def gain(self):
        return library().engine_gain(self.handle)

    @gain.setter
    def gain(self, gain):
        library().engine_set_gain(self.handle, gain)

    def calls(self):
        return library().engine_calls(self.handle)

    def pid(self):
        """The process that made the native object."""
        return library().engine_pid(self.handle)

    def __del__(self):
        if vars(self).get("handle"):
            library().engine_free(self.handle)
