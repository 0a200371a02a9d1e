"""Objects that cannot cross, or cannot arrive."""

import ctypes
import os
import types

import torchferry

Holder = types.SimpleNamespace


def running():
    generator = (n for n in range(3))
    next(generator)
    return generator


def raw_pointer():
    return ctypes.cast(0x1000, ctypes.POINTER(ctypes.c_int))


def blamed(job):
    return [problem.path for problem in torchferry.explain(job, name="job").problems]


class Homesick:
    """If `stubborn`, it can be unpacked only by the process that made it."""

    def __init__(self, stubborn=True):
        self.stubborn, self.maker = stubborn, os.getpid()

    def __setstate__(self, state):
        if state["stubborn"] and state["maker"] != os.getpid():
            raise ValueError("no licence on this process")
        vars(self).update(state)
