"""The test's `input` stands for the person at the terminal."""

import io
import os
import pty
import re
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

import torchferry
from tests.support import command
from torchferry import rank


class Typist(io.StringIO):
    def readline(self):
        time.sleep(self.delay)
        return super().readline()


@pytest.fixture
def types(monkeypatch):
    def type_in(*lines, delay=0):
        monkeypatch.setattr(sys, "stdin", typist := Typist("".join(f"{line}\n" for line in lines)))
        typist.delay = delay

    return type_in


def test_ranks_take_turns_at_a_breakpoint_and_the_time_limit_waits(types, capsys):
    def work():
        values = [rank() + 10]
        breakpoint()
        values.append("stepped")
        dist.barrier()
        return set(values)  # from Python 3.13, pdb stops a line earlier

    types(*["n", "p values", "values.append('typed')", "c"] * 2, delay=0.25)
    assert torchferry.launch(work, nprocs=2, timeout=1.5) == [{n, "stepped", "typed"} for n in (10, 11)]
    assert "".join(re.findall(r"\[rank (\d)\] \(Pdb\)", capsys.readouterr().out)) in ("00001111", "11110000")


def test_stepping_into_a_collective_lets_the_other_rank_have_its_turn(ranks, types):
    def work():
        breakpoint()
        dist.barrier()
        return rank()

    types("n", "c", "c")
    assert ranks.run(work, timeout=20) == [0, 1]


def test_input_reads_the_callers_and_its_end_is_an_error(ranks, types):
    types("one", "two")
    assert sorted(ranks.run(lambda: input("? "))) == ["one", "two"]
    with pytest.raises(EOFError):
        ranks.run(lambda: input())


def test_debug_opens_the_failed_frame_until_the_next_call(ranks, types, capsys):
    def work(item):
        secret = item * 7
        return secret / (item - 1)

    for call in (lambda: ranks.run(lambda: work(rank())), lambda: list(ranks.map(work, range(3)))):
        with pytest.raises(ZeroDivisionError) as caught:
            call()
        for _ in range(2):
            types("p ('found', secret)", "q")
            caught.value.debug()
            assert "('found', 7)" in capsys.readouterr().out
    ranks.run(rank)
    with pytest.raises(ZeroDivisionError) as of_launch:
        torchferry.launch(work, 1)
    for error in (caught.value, of_launch.value):
        with pytest.raises(RuntimeError, match="frame that failed is gone"):
            error.debug()


def test_on_a_real_terminal_with_one_progress_bar(tmp_path):
    source = """
        import torchferry, tqdm
        def work():
            for step in tqdm.trange(3, desc=f"bar of rank {torchferry.rank()}"):
                pass
            if torchferry.rank() == 1:
                breakpoint()
            return step
        print(torchferry.launch(work, nprocs=2))
    """
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    with (
        open(ours, "r+b", 0) as terminal,
        subprocess.Popen(command(tmp_path, source, ferry=False), env=environment, **streams),
    ):
        os.close(theirs)
        shown = b""
        for awaited, typed in ((b"[rank 1] (Pdb) ", b"!step = 42\nc\n"), (b"[2, 42]", b"")):
            while awaited not in shown:
                shown += terminal.read(4096)
            terminal.write(typed)
    assert b"bar of rank 0" in shown and b"bar of rank 1" not in shown
