"""Real torchrun agents, and a real Slurm."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.cluster.support import ROOT, torchrun

EXAMPLE = ROOT / "examples" / "same_everywhere.py"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """What the example reaches in one process, with twice the batch size."""
    path = tmp_path_factory.mktemp("alone") / "weights.pt"
    subprocess.run([sys.executable, EXAMPLE, "--nprocs=1", "--batch-size=32", "--save", path], check=True, timeout=170)
    return torch.load(path)


@pytest.mark.slow
def test_example_under_python(weights, tmp_path):
    command = [sys.executable, EXAMPLE, "--nprocs=2", "--save", tmp_path / "weights.pt"]
    assert "ranks: 2" in subprocess.check_output(command, text=True, timeout=170)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), weights)


@pytest.mark.slow
def test_example_on_two_torchrun_nodes(weights, tmp_path):
    (code, first), (other_code, second) = torchrun(EXAMPLE, "--save", tmp_path / "weights.pt", nodes=2)
    assert code == other_code == 0, first + second
    assert "ranks: 2" in first and "ranks:" not in second
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), weights)


RESTARTING = """
    import dataclasses, json, os, sys, time, torch, torch.distributed as dist, torchferry
    from torchferry import _context
    from torchferry._workers import threads

    threads.usable_cores = lambda: 6  # on two cores, a share could not be told from torchrun's own 1

    @dataclasses.dataclass
    class Seen:
        total: int
        threads: int

    def work():
        value = torch.tensor(torchferry.rank() + 1)
        dist.all_reduce(value)
        return Seen(value.item(), torch.get_num_threads())

    def fail():
        if torchferry.rank() == 1:
            raise ValueError("bad batch")
        dist.barrier()

    seen = torchferry.launch(work)
    with torch.multiprocessing.get_context("fork").Pool(1) as pool:
        child = pool.apply(_context.external_rank)
    if torchferry.rank() == 0:
        with open(sys.argv[1], "a") as file:
            print(json.dumps([os.environ["TORCHELASTIC_RESTART_COUNT"], seen == [Seen(3, 3)] * 2, child]), file=file)
    torchferry.launch(fail)
"""


@pytest.mark.slow
def test_restart_and_summary(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(RESTARTING))
    [(code, output)] = torchrun("--max-restarts=1", tmp_path / "script.py", tmp_path / "log", nodes=1, ranks=2)
    attempts = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert code != 0 and attempts == [["0", True, None], ["1", True, None]], output
    cause = output.partition("Root Cause")[2]
    assert re.search(r"rank\s+: 1 \(local_rank: 1\)", cause), output
    assert f"Rank 1 on {socket.gethostname()} failed" in cause and 'raise ValueError("bad batch")' in cause


ONE_TASK = "import os, torchferry as t; print(len({os.getpid(), *t.launch(os.getpid, nprocs=2, device='cpu')}))"


@pytest.mark.needs("slurm")
@pytest.mark.slow
def test_slurm(weights, tmp_path):
    """The batch file of the docs, and an allocation of one task, which makes an ordinary launch."""
    commands = """
        ss --listening --tcp --numeric --processes | grep -E 'slurm(ctl)?d' > "$1/listeners"
        sbatch --output="$1/output" examples/train.sbatch --save "$1/weights.pt"
        srun --ntasks=1 python -c "$2" > "$1/processes"
        while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = ["timeout", "160", ROOT / "scripts" / "slurm-node", "bash", "-ec", commands, "bash", tmp_path, ONE_TASK]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": path}, check=True)
    assert "ranks: 2" in (tmp_path / "output").read_text()
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), weights)
    assert (tmp_path / "processes").read_text() == "3\n"
    addresses = [line.split()[3] for line in (tmp_path / "listeners").read_text().splitlines()]
    assert len(addresses) == 2 and all(address.startswith("127.") for address in addresses)


def test_the_docs_show_the_batch_file():
    assert (ROOT / "examples" / "train.sbatch").read_text() in (ROOT / "docs" / "clusters.md").read_text()


ENDING_ON_A_COLLECTIVE = """
    import atexit, sys, time, torch, torch.distributed as dist, torchferry
    {imports}

    atexit._clear()  # the libraries' handlers give the GIL away now and then, which would hide the fault
    {work}
    kept = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))  # its threads outlive a destroyed group

    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)

    sys.slow = Slow()  # gives the GIL away while Python shuts down

    @atexit.register
    def leave_gloo_waiting_for_the_gil():
        if dist.get_rank() == 0:
            sys.setswitchinterval(100)
            dist.all_reduce(torch.ones(1), async_op=True)
            until = time.monotonic() + 1
            while time.monotonic() < until:
                pass
        else:
            time.sleep(0.2)
            dist.all_reduce(torch.ones(1))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports, work",
    [
        ("import torch._dynamo", "dist.init_process_group('gloo'); torchferry.launch(torchferry.rank)"),
        pytest.param(
            "import lightning, torchferry.lightning",
            "lightning.Fabric(accelerator='cpu', devices=2, strategy=torchferry.lightning.FerryStrategy()).launch()",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["launch", "fabric"],
)
def test_a_rank_that_ends_on_a_collective_exits_cleanly(imports, work, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(ENDING_ON_A_COLLECTIVE).format(imports=imports, work=work))
    [(code, output)] = torchrun(script, nodes=1, ranks=2, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert code == 0, output
