"""Each sample calls `here` with the name of the loop that the call is in."""

import collections
import contextlib
import sys

import pytest

from torchferry._compat import control_flow


def nested(here):
    here(None)
    for _ in range(2):
        here("outer")
        for _ in range(2):
            here("inner")
            here("inner")
        here("outer")
    here(None)


def left_by_an_exception(here):
    steps = iter(range(2))
    while True:
        try:
            here("loop")
            next(steps)
            here("loop")
        except StopIteration:
            break
        finally:
            steps = iter(steps)
    return here(None)


def with_a_handler(here):
    for divisor in range(2):
        try:
            here("loop")
            here("loop") / divisor
        except ZeroDivisionError:
            here("loop")
    here(None)


def with_a_context(here):
    for _ in range(2):
        with contextlib.nullcontext():
            here("loop")
    here(None)


def without_a_loop(here):
    with contextlib.nullcontext():
        here(None)
    try:
        here(None)
    except KeyError:
        here(None)
    here(None)
    here(None)
    for _ in range(2):
        here("loop")


def one_after_another(here):
    count = 2
    while count:
        count -= here("first")
        if count == 1:
            continue
        here("first")
    for count in range(3):
        here("second")
        if count:
            break
    here(None)


def with_an_early_exit(here):
    for step in range(3):
        if step:
            here("loop")
            break
        here("loop")
    here(None)


@pytest.mark.parametrize(
    "sample",
    [
        *(nested, left_by_an_exception, with_a_handler, with_a_context),
        *(without_a_loop, one_after_another, with_an_early_exit),
    ],
)
def test_each_call_is_found_in_its_innermost_loop(sample):
    offsets = collections.defaultdict(set)
    sample(lambda name: offsets[name].add(sys._getframe(1).f_lasti) or 1)
    loops = {name: {control_flow.loop_around(sample.__code__, at) for at in each} for name, each in offsets.items()}
    assert loops.pop(None) == {frozenset()}
    assert all(len(found) == 1 and offsets[name] <= min(found) for name, found in loops.items())
    assert len(set().union(*loops.values())) == len(loops)
