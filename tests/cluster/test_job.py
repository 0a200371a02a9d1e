"""`torchferry run --nprocs all` under torchrun and `srun`: rank 0 runs the script, and the others are its replicas."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.cluster.network import Network
from tests.cluster.support import ROOT, free_port, torchrun
from torchferry._parallel import job

pytestmark = pytest.mark.slow

RUN = "-m", "torchferry", "run", "--nprocs", "all", "--device", "cpu"
ALWAYS = os.environ | {"TORCHFERRY_SPLIT": "always"}
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

WITH_TRAINERS = """
    import accelerate, lightning, torch, torchferry, transformers
    from torch import nn
    print(accelerate.Accelerator(cpu=True).num_processes, transformers.TrainingArguments(use_cpu=True).world_size)
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        def training_step(self, x, _):
            scores = torchferry.rowwise(lambda h: h.sin())(self.body(x))
            return scores[x[:, 0].argsort()][:5].square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    torch.manual_seed(0)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, precision="64-true", **quiet)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.randn(27, 4), 9, shuffle=True, num_workers=1))
    print(trainer.world_size, torchferry.world_size(), torch.distributed.is_initialized())
    print([round(each.sum().item(), 8) for each in model.state_dict().values()])
"""
STEPS = """
    import os, signal, sys, time, torch, torchferry
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def step(midway=int):
        optimizer.zero_grad()
        loss = model(torch.randn(6, 4, dtype=torch.float64)).square().mean()
        midway()
        loss.backward()
        optimizer.step()
        return round(loss.item(), 8)
"""


def write(tmp_path, *sources):
    (tmp_path / "script.py").write_text("".join(map(textwrap.dedent, sources)))
    return tmp_path / "script.py"


def alone(script):
    return subprocess.check_output([sys.executable, script], text=True, stderr=subprocess.DEVNULL, cwd=script.parent)


@contextlib.contextmanager
def tasks(script, count=2, second=()):
    """Processes on loopback, with the variables that `srun` gives its tasks. `second` replaces the second's `RUN`."""
    step = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": count, "MASTER_PORT": free_port()}
    with contextlib.ExitStack() as stack:
        started = []
        for rank in range(count):
            own = ALWAYS | {name: str(value) for name, value in (step | {"SLURM_PROCID": rank}).items()}
            command = [
                sys.executable,
                *(second if rank == 1 and second else RUN),
                script if rank == 0 else "missing.py",
            ]
            process = subprocess.Popen(command, env=own, cwd=script.parent, stdin=subprocess.PIPE, text=True, **PIPES)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield started


@pytest.mark.needs("namespaces")
def test_two_nodes_print_what_python_does_and_the_trainers_see_one_process(tmp_path):
    script = write(tmp_path, WITH_TRAINERS)
    with Network() as network:
        first = network.torchrun(0, *RUN, "--report", "report.json", script, ranks=2, env=ALWAYS, cwd=tmp_path, **PIPES)
        second = network.torchrun(1, *RUN, "missing.py", env=ALWAYS, **PIPES)
        (output, errors), (others, _) = (each.communicate(timeout=170) for each in (first, second))
        assert (first.returncode, second.returncode, others) == (0, 0, ""), errors
        assert not network.processes(0) and not network.processes(1)
    assert output == alone(script)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["processes"] == 3 and report["shared"] > 0.9


SAVES_AFTER_A_FAILURE = """
    step(), step()
    before = [each.clone() for each in model.parameters()]
    try:
        step(lambda: print("in a step", flush=True) or input())
    except torchferry.RankError as error:
        print(error)
    print(all(type(now) is torch.nn.Parameter and now.equal(then) for now, then in zip(model.parameters(), before)))
    torch.save(model.state_dict(), "saved.pt")
    step()
    sys.exit(7)
"""


@pytest.mark.needs("namespaces")
@pytest.mark.parametrize("is_cut", [False, True], ids=["killed", "cut off"])
def test_a_node_is_lost_in_the_middle_of_a_step(tmp_path, is_cut):
    script = write(tmp_path, STEPS, SAVES_AFTER_A_FAILURE)
    with Network() as network:
        options = {"env": ALWAYS, "cwd": tmp_path, "stdin": subprocess.PIPE, **PIPES}
        first, second = (network.torchrun(node, *RUN, script, ranks=2 - node, **options) for node in (0, 1))
        assert first.stdout.readline() == "in a step\n"
        network.cut() if is_cut else network.kill(1)
        output, errors = first.communicate("\n", timeout=job.SILENCE + 60)
        second.communicate(timeout=60)
        assert not network.processes(0) and not network.processes(1)
    assert output.startswith("replica 2 on second has died, or has not answered") and output.endswith("\nTrue\n"), (
        errors
    )
    assert "the job has lost a replica" in errors and "exitcode  : 7" in errors
    assert len(torch.load(tmp_path / "saved.pt")) == 4


@pytest.mark.parametrize(
    ("ending", "codes"),
    [
        ("sys.exit(3)", [3, 3]),
        ("os._exit(0)", [0, 0]),
        ("raise ValueError", [1, 1]),
        ("os.kill(os.getpid(), signal.SIGKILL)", [-9, 1]),
    ],
)
def test_however_the_script_ends_the_replicas_end_with_its_code(tmp_path, ending, codes):
    script = write(tmp_path, STEPS, f"def end():\n    {ending}\nstep()\nstep(end)")
    with tasks(script) as started:
        errors = [each.communicate(timeout=90)[1] for each in started]
    assert [each.returncode for each in started] == codes, errors


def test_the_jobs_signals_reach_the_script_and_spare_the_replicas(tmp_path):
    handles = """
        heard = []
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: heard.append(number))
        def await_signals():
            print("in a step", flush=True)
            while len(heard) < 3:
                time.sleep(0.01)
        step(await_signals)
        print(step(), torchferry.summary().models[0]["split_calls"])
    """
    with tasks(write(tmp_path, STEPS, handles)) as started:
        assert started[0].stdout.readline() == "in a step\n"
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            for each in started:
                each.send_signal(number)
        assert started[0].communicate(timeout=90)[0].endswith(" 2\n")
        assert [each.wait(30) for each in started] == [0, 0]


def test_another_version_is_refused_before_the_script_runs(tmp_path):
    other = "import sys, torch, torchferry._cli; torch.__version__ = type(torch.__version__)('2.99'); "
    command = "-c", other + "sys.exit(torchferry._cli.main())", *RUN[2:]
    with tasks(write(tmp_path, "print('ran')"), second=command) as started:
        for each in started:
            output, errors = each.communicate(timeout=90)
            assert (each.returncode, output) == (2, "") and "differ in torch: rank 0 on" in errors and "2.99" in errors


def test_torchrun_restarts_the_script_on_new_replicas(tmp_path):
    fails_once = """
        print("attempt", attempt := os.environ["TORCHELASTIC_RESTART_COUNT"], step(), flush=True)
        sys.exit(attempt == "0")
    """
    script = write(tmp_path, STEPS, fails_once)
    done = torchrun("--max-restarts=1", *RUN, script, nodes=2, env={"TORCHFERRY_SPLIT": "always"})
    assert [code for code, _ in done] == [0, 0], done
    assert [done[0][1].count(text) for text in ("attempt 0", "attempt 1", "split: model, 1 call")] == [1, 1, 2]


@pytest.mark.needs("slurm")
def test_slurm_runs_the_batch_file_and_its_warning_reaches_the_script(tmp_path):
    saves_at_the_warning = """
        warnings = []
        signal.signal(signal.SIGUSR1, lambda *_: warnings.append(1))
        print(step(), flush=True)
        open("ready", "w").close()
        while "SLURM_JOB_ID" in os.environ and not warnings:
            time.sleep(0.05)
        print(step())
    """
    script = write(tmp_path, STEPS, saves_at_the_warning).rename(tmp_path / "train.py")
    commands = """
        job=$(sbatch --parsable --nodes=1 --ntasks-per-node=3 --cpus-per-task=1 --output=output --error=errors "$1")
        until [ -e ready ]; do sleep 0.1; done
        scancel --signal=USR1 "$job"
        while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
        scontrol show job "$job" > job
    """
    # This Slurm has no GPUs.
    batch = (ROOT / "examples" / "unedited.sbatch").read_text()
    (tmp_path / "job.sbatch").write_text(batch.replace("#SBATCH --gpus-per-node=8\n", ""))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = ["timeout", "160", ROOT / "scripts" / "slurm-node", "bash", "-ec", commands, "bash", "job.sbatch"]
    subprocess.run(command, cwd=tmp_path, env=ALWAYS | {"PATH": path}, check=True)
    assert (tmp_path / "output").read_text() == alone(script), (tmp_path / "errors").read_text()
    assert "among 3 processes" in (tmp_path / "errors").read_text() and "ExitCode=0:0" in (tmp_path / "job").read_text()
    assert batch in (ROOT / "docs" / "machines.md").read_text()


def test_without_a_job_all_means_this_machines_devices(tmp_path):
    done = subprocess.run([sys.executable, *RUN, write(tmp_path, STEPS, "print(step())")], text=True, **PIPES)
    assert (done.returncode, done.stdout) == (0, alone(tmp_path / "script.py"))
