"""`torchferry run --nprocs`."""

import re
import subprocess
import sys
import textwrap

from tests.support import output_of

SCRIPT = """
    import torch, torchferry
    from torch import nn
    print("top level")
    class Mixes(nn.Sequential):
        def forward(self, x):
            return super().forward(x).flip(0)
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            nn.MSELoss()(model(torch.randn(6, 2)), torch.ones(6, 2)).backward()
            optimizer.step()
        return [round(weight.sum().item(), 4) for weight in model.state_dict().values()], list(model.state_dict())
    if __name__ == "__main__":
        for make in (lambda: nn.DataParallel(nn.Linear(2, 2)), lambda: Mixes(nn.Linear(2, 2))):
            torch.manual_seed(0)
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # under which nothing is split
                alone = train(make())
            torch.manual_seed(0)
            print(train(make()) == alone)
        torchferry.launch(int, nprocs=1)
        train(nn.Linear(2, 2))
"""


def run(tmp_path, *options):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, "-m", "torchferry", "run", *options, "script.py"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)


def test_the_script_runs_once_with_the_same_numbers_and_is_summed_up(tmp_path):
    done = run(tmp_path, "--nprocs", "2", "--device", "cpu")
    assert output_of(done).split("\n")[:3] == ["top level", "True", "True"]
    assert done.stderr.count("NotSplitWarning") == done.stderr.count("has ranks of its own") == 1
    summary = r"\d+% of the run's time .* 2 processes.\n  split: Linear, 3 calls\n"
    summary += r"  split: Mixes.0, 3 calls\n  whole: Mixes, .*`flip`"
    assert re.search(summary, done.stderr), done.stderr


def test_more_processes_than_devices(tmp_path):
    done = run(tmp_path, "--nprocs", "99", "--device", "cuda")
    assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith("torchferry: nprocs=99 needs a GPU")
