import collections
import dataclasses
import io
import itertools
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import torchferry
from tests.cluster.support import as_tasks
from tests.ranks.support import interrupt_once_there_is
from torchferry import rank

COUNT = 0


def test_results_come_in_order_and_an_endless_input_is_read_as_needed(ranks):
    assert list(ranks.map(pow, range(50_000), 2)) == [n * n for n in range(50_000)]
    assert list(ranks.map(abs, [])) == []
    rows = [torch.full((2,), n) for n in range(50)]
    assert [row.tolist() for row in ranks.map(torch.neg, rows)] == [[-n, -n] for n in range(50)]
    source = itertools.count()
    assert list(itertools.islice(ranks.map(abs, source), 100)) == list(range(100))
    assert next(source) < 100_000


def test_a_rank_that_comes_free_takes_the_next_item(ranks, tmp_path):
    def work(item):
        while item == 0 and not (tmp_path / "all done").exists():
            time.sleep(0.01)
        if item == 30:
            (tmp_path / "all done").touch()
        return rank()

    assert sorted(collections.Counter(ranks.map(work, range(31))).values()) == [1, 30]


def change_all(item, model, optimizer, array, notes):
    global COUNT
    seen = (
        model.weight.sum().item(),
        model.weight.grad,
        model.training,
        len(optimizer.state),
        array.sum(),
        len(notes),
        COUNT,
    )
    [
        lambda: (model(torch.ones(model.in_features)).sum().backward(), optimizer.step()),
        lambda: model.weight.data.add_(1),
        lambda: model(torch.ones(model.in_features)).sum().backward(),
        lambda: (model.eval(), model.requires_grad_(False), notes.append(item)),
        lambda: array.fill(1),
    ][item % 5]()
    COUNT += 1
    return seen


@pytest.mark.parametrize("size", [2, 600])
def test_each_item_starts_from_the_callers_state(ranks, size):
    model = nn.Linear(size, size)
    nn.init.zeros_(model.weight)
    arguments = model, torch.optim.Adam(model.parameters()), np.zeros(size), []
    assert set(ranks.map(change_all, range(23), *arguments)) == {(0, None, True, 0, 0, 0, 0)}
    assert set(ranks.map(lambda pair: pair[0].weight.data.add_(1).mean().item(), [(model, n) for n in range(9)])) == {1}
    assert list(ranks.map(lambda item, notes: notes.append(item) or notes, range(99), [])) == [[n] for n in range(99)]


def test_a_long_list_that_an_item_reorders_is_put_back(ranks):
    assert set(ranks.map(lambda _, rows: rows.reverse() or rows[0], range(9), list(range(5000)))) == {4999}


def test_kept_values_carry_state_and_other_calls_may_come_between(ranks):
    seen = ranks.keep(list)
    inner = ranks.map(lambda item: seen.append(item) or item, range(40))
    assert [ranks.run(abs, item)[1] for item in ranks.map(lambda item: -item, inner)] == list(range(40))
    assert sorted(seen.fetch(0) + seen.fetch(1)) == list(range(40))


def test_a_source_that_calls_the_ranks_is_read_to_its_end(ranks):
    class SlowToSend(int):
        __call__ = int.__abs__  # A callable result is not copied, so only packing it takes time.

        def __reduce__(self):
            time.sleep(0.5)
            return int, (int(self),)

    def work(number):
        time.sleep(0.05 if number == 0 else 0)
        return SlowToSend(1) if number == 1 else number

    # The call takes in item 1, which was so quick that the chunks grow while one is being read.
    source = (ranks.run(abs, number)[0] if number == 2 else number for number in range(30))
    assert list(ranks.map(work, source)) == list(range(30))


def test_items_draw_different_numbers_that_the_callers_seed_decides(ranks):
    def draws():
        torch.manual_seed(0)
        return list(ranks.map(lambda _: (torch.rand(1).item(), random.random()), range(200)))

    assert len(set(first := draws())) == 200 and draws() == first


def reading_fails():
    yield from range(700)
    raise OSError("unreadable")


@pytest.mark.parametrize(
    ("work", "items", "error", "note"),
    [
        (lambda item: item + 0 // (item - 700), lambda: range(9000), ZeroDivisionError, "item 700 of the map: 700"),
        (abs, lambda: [*range(700), (n for n in ())], torchferry.CrossingError, "item 700 of the map: <generator"),
        (abs, reading_fails, OSError, ""),
    ],
    ids=["raises", "unsendable", "input raises"],
)
def test_an_error_names_the_item_and_comes_after_the_results_before_it(ranks, work, items, error, note):
    results = []
    with pytest.raises(error) as caught:
        results.extend(ranks.map(work, items()))
    assert results == list(range(700)) and note in "".join(getattr(caught.value, "__notes__", ""))
    assert ranks.run(rank) == [0, 1]


def test_a_death_a_timeout_and_ctrl_c(tmp_path):
    with torchferry.Ranks(2, device="cpu", timeout=3) as ranks:
        with pytest.raises(torchferry.RankError, match="exited with code 3") as caught:
            list(ranks.map(lambda item: item and os._exit(3), [0, 1]))
        assert "item 1 of the map" in caught.value.__notes__[-1]
        pids = ranks.run(os.getpid)
        with pytest.raises(TimeoutError, match="An item did not finish"):
            list(ranks.map(time.sleep, [0, 60, 60]))
        thread = interrupt_once_there_is(tmp_path / "now")
        with pytest.raises(KeyboardInterrupt):
            list(ranks.map(lambda item: ((tmp_path / "now").touch(), time.sleep(60)), range(9)))
        thread.join()
        assert next(ranks.map(time.sleep, [0, 60, 60])) is None
        assert ranks.run(os.getpid) == pids


def test_a_bar_is_drawn_only_on_a_terminal(ranks, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return self.is_terminal

    for Stream.is_terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", stream := Stream())
        list(ranks.map(abs, range(1200)))
        assert ("100% |" in stream.getvalue() and "1,200/1,200" in stream.getvalue()) == Stream.is_terminal


@dataclasses.dataclass
class Frame:
    pixels: object
    labels: list


def refilled(count, wrap):
    pixels, labels = np.zeros(2), [0]
    for number in range(count):
        pixels[:], labels[0] = number, number
        yield wrap(pixels, labels)


ITEM_KINDS = {
    "builtins": (lambda pixels, labels: labels, lambda item: item[0]),
    "arrays in an object": (Frame, lambda item: item.pixels[0] + item.labels[0] - item.labels.pop()),
    "a tensor": (lambda pixels, labels: torch.from_numpy(pixels), lambda item: int(item[0])),
    "a closure": (lambda pixels, labels: lambda: labels[0], lambda item: item()),
}


def check_items(ranks):
    for wrap, read in ITEM_KINDS.values():
        if torchferry.world_size() == 1 or wrap is not ITEM_KINDS["a closure"][0]:
            assert list(ranks.map(read, refilled(200, wrap))) == list(range(200))
    shared = Frame(torch.zeros(1), [])
    assert set(ranks.map(lambda item: item.pixels.add_(1).item(), [shared] * 200)) == {1}
    for failing in (lambda: (each for each in ()), lambda: 1 / 0):
        found = []
        with pytest.raises((torchferry.CrossingError, ZeroDivisionError)) as raised:
            found.extend(ranks.map(lambda n, failing: failing() if n == 301 else torch.ones(1), range(999), failing))
        assert len(found) == 301 and "item 301 of the map" in raised.value.__notes__[-1]


@pytest.mark.slow
def test_items_are_taken_as_they_are_read_and_results_before_a_failure_are_delivered():
    with torchferry.Ranks(2) as ranks:
        check_items(ranks)
    as_tasks(lambda: check_items(torchferry.Ranks()))


@pytest.mark.parametrize("size", [0, 100_000], ids=["in a message", "in a file"])
def test_ctrl_c_never_spoils_the_next_call(size):
    delays, is_armed = random.Random(0), False
    usual = signal.signal(signal.SIGINT, lambda *args: is_armed and signal.default_int_handler(*args))
    try:
        with torchferry.Ranks(2) as ranks:
            for _ in range(60):
                assert ranks.run(torchferry.rank) == [0, 1]
                timer = threading.Timer(delays.uniform(0.002, 0.03), os.kill, (os.getpid(), signal.SIGINT))
                timer.start()
                try:
                    is_armed = True
                    while timer.is_alive():
                        list(ranks.map(lambda item, _: item, range(200), bytes(size)))
                    is_armed = False
                except KeyboardInterrupt:
                    is_armed = False
                timer.join()
    finally:
        signal.signal(signal.SIGINT, usual)


def test_a_result_stays_as_it_was_returned_although_a_kept_buffer_is_refilled(ranks):
    buffer = ranks.keep(torch.zeros, 1)
    assert [int(each) for each in ranks.map(lambda item, out: out.fill_(item), range(99), buffer)] == list(range(99))
