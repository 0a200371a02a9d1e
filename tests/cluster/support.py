import contextlib
import os
import pathlib
import socket
import subprocess
import sys
import traceback

import psutil

import torchferry

ROOT = pathlib.Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _task(script, variables, line):
    os.environ.update(variables)
    try:
        answer = script()
    except BaseException as error:
        error.text = "".join([*traceback.format_exception(error), *getattr(error, "__notes__", [])])
        answer = error
    line.send(answer)


def as_tasks(script, count=2, *, raises=False, **variables):
    """What `script()` returns in each of `count` warm workers, which have the variables that `srun` gives its tasks.

    With `raises`, an exception stands for its task's result, and None for a task that died.
    """
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": count, "SLURM_NODEID": 0}
    step |= {"SLURM_STEP_TASKS_PER_NODE": count, "MASTER_PORT": free_port()} | variables
    context, answers = torchferry.get_context(), []
    with contextlib.ExitStack() as stack:
        lines = []
        for index in range(count):
            own = {name: value[index] if isinstance(value, list) else value for name, value in step.items()}
            own = {"SLURM_PROCID": index, "SLURM_LOCALID": index} | own
            ours, theirs = context.Pipe()
            lines.append(stack.enter_context(ours))
            with theirs:
                given = {name: str(value) for name, value in own.items() if value is not None}
                process = context.Process(target=_task, args=(script, given, theirs))
                process.start()
            for step_down in (process.close, process.join, process.kill):
                stack.callback(step_down)
        for line in lines:
            assert line.poll(90), "a task hangs"
            try:
                answers.append(line.recv())
            except EOFError:
                answers.append(None)
    for answer in answers:
        assert raises or not isinstance(answer, BaseException), answer.text
    return answers


def torchrun(*arguments, nodes, ranks=1, env=None):
    """Runs that many real torchrun agents on loopback, and returns the exit code and output of each."""
    common = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={ranks}"]
    common += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | (env or {})
    with contextlib.ExitStack() as stack:
        agents = []
        for node in range(nodes):
            command = [*common, f"--node-rank={node}", *map(str, arguments)]
            agent = subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            agents.append(stack.enter_context(agent))
            stack.callback(_end, agent)
        outputs = [agent.communicate(timeout=170)[0] for agent in agents]
    return [(agent.returncode, output) for agent, output in zip(agents, outputs, strict=True)]


def _end(agent):
    if agent.poll() is None:
        for child in psutil.Process(agent.pid).children(recursive=True):
            child.kill()
        agent.kill()
