"""`torchferry run --nprocs`."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support import output_of

pytestmark = pytest.mark.slow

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


def run(tmp_path, *options, script=SCRIPT, split="always"):
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "torchferry", "run", *options, "script.py"]
    environment = os.environ | {"TORCHFERRY_SPLIT": split}
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)


def test_the_script_runs_once_with_the_same_numbers_and_is_summed_up(tmp_path):
    done = run(tmp_path, "--nprocs", "2", "--device", "cpu")
    assert output_of(done).split("\n")[:3] == ["top level", "True", "True"]
    assert done.stderr.count("NotSplitWarning") == done.stderr.count("has ranks of its own") == 1
    summary = r"\d+% of the computation .* 2 processes.\n  time: .*\n  split: model, 6 calls\n"
    summary += r"  whole: \d+%, in model, because `flip`"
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


ON_TWO = "--nprocs", "2", "--device", "cpu"
SIZES = """
    import torch
    from torch import nn
    from torchferry._parallel import replicas
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
            self.bias = nn.Parameter(torch.ones(2, 2))
        def act(self, x):
            return self.policy(x) @ self.bias
    agent, weight = Agent(), torch.randn(256, 256, requires_grad=True)
    for _ in range(70):
        agent.act(torch.randn(8, 4)).sum().backward()
    print(replicas.have_started())
    network = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)))
    for rows in (4, 4096, 4, 4096):
        (output := network(torch.randn(rows, 256))).sum().backward()
        print(type(output) is torch.Tensor)
    print(type(torch.randn(8192, 256) @ weight) is torch.Tensor)
"""


def test_what_is_too_small_stays_whole_and_says_so_once(tmp_path):
    done = run(tmp_path, *ON_TWO, "--report", "report.json", script=SIZES, split="")
    assert output_of(done).split() == ["False", "True", "False", "True", "False", "False"]
    assert re.findall(r"call of `(.*)` is too small", done.stderr) == ["agent.policy", "agent", "network"]
    report = json.loads((tmp_path / "report.json").read_text())
    calls = {each["name"]: (each["split_calls"], each["small_calls"]) for each in report["models"]}
    assert calls == {"agent.policy": (0, 70), "agent": (0, 70), "network": (2, 2), "the script": (1, 0)}
    assert 0.9 < report["shared"] < 1 and "too small" in report["whole"][0]["reason"]


SUMMED_UP = """
    import os, time, torch, torchferry
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, at):
            time.sleep(0.25)
            return torch.randn(64)
    class Critic(torch.nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            small = scores[:, :1].flip(0)
            return scores.sort(0).values + small
    def main():
        generator, critic = torch.nn.Linear(64, 64), Critic(64, 64)
        for batch in torch.utils.data.DataLoader(Slow(), 2):
            critic(generator(batch)).sum().backward()
    main()
    os.chdir("/")
"""


def test_the_summary_names_variables_the_costliest_places_and_a_slow_loader(tmp_path):
    done = run(tmp_path, *ON_TWO, "--report", "report.json", script=SUMMED_UP)
    assert "  split: generator, 4 calls\n  split: critic, 4 calls\n" in done.stderr
    assert "The loader is the limit" in done.stderr and "has probably not paid" in done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    first = report["whole"][0]
    assert (first["model"], first["line"], first["source"]) == ("critic", 13, "return scores.sort(0).values + small")
    assert report["shared"] + sum(each["part"] for each in report["whole"]) == pytest.approx(1)
    total = report["seconds"].pop("total")
    assert report["seconds"]["loader"] >= 1.5 and sum(report["seconds"].values()) == pytest.approx(total)


CHECKED = """
    import sys, torch, torchferry
    from torch import nn
    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x - x.mean(0) * (sys.argv[1] == "forward")
        @staticmethod
        def backward(ctx, gradient):
            return gradient - gradient.mean(0) * (sys.argv[1] == "backward")
    if sys.argv[1] == "operator":  # a device whose kernel is wrong for the caller's number of rows
        library = torch.library.Library("aten", "IMPL")
        library.impl("erf", lambda x: x.tanh() + (len(x) == 4) / 100, "CPU")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.Flatten(), nn.Linear(12, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        try:
            scores = torchferry.rowwise(Centred.apply)(model(torch.randn(8, 2, 5)))
            (loss := nn.functional.cross_entropy(scores.erf(), torch.arange(8) % 3)).backward()
        except BaseException:
            break
        optimizer.step()
        print(f"{loss:.3f}")
"""


def test_check_passes_what_is_right_and_changes_no_number(tmp_path):
    done = run(tmp_path, *ON_TWO, "--check", script=CHECKED.replace("sys.argv[1]", "''"), split="")
    assert output_of(done) == output_of(run(tmp_path, script=CHECKED.replace("sys.argv[1]", "''")))
    assert re.search(
        r"--check has compared \d\d+ split operators with one device's results, and all agree", done.stderr
    )


@pytest.mark.parametrize(
    ("fault", "name", "line"),
    [
        ("forward", "The function `Centred.apply`", 19),
        ("backward", "The function `Centred.apply`", 20),
        ("operator", "`erf`", 20),
    ],
)
def test_check_names_what_differs_and_fails_even_if_the_script_goes_on(tmp_path, fault, name, line):
    done = run(tmp_path, *ON_TWO, "--check", script=CHECKED.replace("sys.argv[1]", repr(fault)), split="")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{name} gives another result when it is split than on one device.\n  at script.py:{line}: " in done.stderr


@pytest.mark.parametrize(
    ("options", "split", "message"),
    [
        (["--check"], "", "need --nprocs"),
        ([*ON_TWO, "--report", "missing/report.json"], "", "No such file or directory"),
        (ON_TWO, "yes", 'TORCHFERRY_SPLIT must be "auto" or "always"'),
    ],
)
def test_wrong_options_are_refused_before_the_script_runs(tmp_path, options, split, message):
    done = run(tmp_path, *options, split=split)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
