"""`torchferry run --nprocs`."""

import re
import subprocess
import sys
import textwrap

from tests.support import output_of

SCRIPT = """
    import torch.utils.flop_counter, torchferry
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
            with torch.utils.flop_counter.FlopCounterMode(display=False):  # under which nothing is split
                alone = train(make())
            torch.manual_seed(0)
            print(train(make()) == alone)
        torchferry.launch(int, nprocs=1)
        train(nn.Linear(2, 2))
"""


def run(tmp_path, *options, script=SCRIPT):
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "torchferry", "run", *options, "script.py"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)


def test_the_script_runs_once_with_the_same_numbers_and_is_summed_up(tmp_path):
    done = run(tmp_path, "--nprocs", "2", "--device", "cpu")
    assert output_of(done).split("\n")[:3] == ["top level", "True", "True"]
    assert done.stderr.count("NotSplitWarning") == done.stderr.count("has ranks of its own") == 1
    summary = r"\d+% of the run's time .* 2 processes.\n  split: Linear, 3 calls\n"
    summary += r"  split: Mixes, 3 calls\n  whole: in Mixes, because `flip`"
    assert re.search(summary, done.stderr), done.stderr


def test_more_processes_than_devices(tmp_path):
    done = run(tmp_path, "--nprocs", "99", "--device", "cuda")
    assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith("torchferry: nprocs=99 needs a GPU")


def test_replicas_import_none_of_the_users_code(tmp_path):
    (tmp_path / "layers.py").write_text(
        "import torch\nprint('imported', file=open('log', 'a'))\nclass Net(torch.nn.Linear): ..."
    )
    script = """
        import torch, layers
        if __name__ == "__main__":
            print(type(layers.Net(2, 2)(torch.ones(4, 2)).clone(memory_format=torch.contiguous_format).sum().item()))
    """
    done = run(tmp_path, "--nprocs", "2", "--device", "cpu", script=script)
    assert output_of(done) == "<class 'float'>\n" and "split: Net, 1 call" in done.stderr
    assert (tmp_path / "log").read_text() == "imported\n"


def test_draws_are_one_devices_unless_that_is_switched_off(tmp_path):
    script = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Dropout())
        torch.manual_seed(0)
        kept = model(torch.ones(4, 2)) != 0
        torch.manual_seed(0)
        print(kept.equal(torch.nn.functional.dropout(torch.ones(4, 32)) != 0))
    """
    for options, expected in ([], "True\n"), (["--no-exact-random"], "False\n"):
        assert output_of(run(tmp_path, "--nprocs", "2", "--device", "cpu", *options, script=script)) == expected
