"""Random programs change the state of a script and a module. The caller and plain `spawn` say what is right."""

import ast
import random
import re
import textwrap

import pytest

from tests.support import output_of, run_script

pytestmark = pytest.mark.usefixtures("fork_and_template")

#: How the top level makes a value, and how to change it in place. `{}` is the value, and `N` a new number.
KINDS = [
    ("N", None),
    ("int('N')", None),
    ("[N]", "{}.append(N)"),
    ("{'a': N}", "{}['a'] = N"),
    ("dict(a={'b': N})", "{}['a'].update(b=N)"),
    ("set()", "{}.add(N)"),
    ("types.SimpleNamespace(lr=N)", "{}.lr = N"),
    ("collections.Counter()", "{}.update([N])"),
]
REBINDING = ["{path} = N", "setattr({holder}, {name!r}, N)", "for key in [{name!r}]: setattr({holder}, key, N)"]
HEADER = "import collections, os, random, sys, threading, types\n"
RUN = """
def read():
    {worker_changes}
    return {{{paths}}}

def work(pipe):
    pipe.send(read())

if __name__ == "__main__":
    {changes}
    if sys.argv[1] == "launch":
        import torchferry, warnings
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("ignore", torchferry.WriteBackWarning)  # `read` changes its totals
        print(torchferry.launch(read, nprocs=1, device="cpu")[0])
    else:
        import multiprocessing
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        context.Process(target=work, args=(theirs,)).start()
        print(ours.recv())
        with context.Pool(1) as pool:
            print(pool.apply(read))
    print(read())
"""


class Program:
    def __init__(self, seed, size):
        self.random = random.Random(seed)
        self.top = {"script": [], "Local": [], "config": [], "config.Net": []}
        self.changes, self.worker_changes = [], []
        #: For each variable: "same", "setting", "total" or "per process".
        self.roles = {}
        for number in range(size):
            self.add(f"v{number}", self.random.choice(list(self.top)))

    def numbered(self, text):
        return re.sub(r"\bN\b", lambda _: str(self.random.randrange(10_000)), text)

    def add(self, name, holder):
        path = name if holder == "script" else f"{holder}.{name}"
        role = self.roles[path] = self.random.choice(["same", "setting", "setting", "total", "per process"])
        make, change = self.random.choice(KINDS[2:] if role == "total" else KINDS)
        make = self.random.choice(["os.getpid()", "[os.getpid()]"]) if role == "per process" else make
        self.top[holder].append(self.numbered(f"{name} = {make}"))
        if role == "total":
            self.worker_changes.append(self.in_place(name, path, change, ways=3))
        if role in ("setting", "total"):
            is_rebound = change is None or (role == "setting" and self.random.random() < 0.3)
            self.changes.append(self.rebinding(name, path, holder) if is_rebound else self.in_place(name, path, change))

    def rebinding(self, name, path, holder):
        ways = [f"{name} = N", f"globals()[{name!r}] = N", f"def f():\n    global {name}\n    {name} = N\nf()"]
        if holder != "script":
            ways = [way.format(path=path, holder=holder, name=name) for way in REBINDING]
            ways.append(f"owner_{name} = {holder}\nowner_{name}.{name} = N")
        return self.numbered(self.random.choice(ways))

    def in_place(self, name, path, change, ways=5):
        self.top["script"].append(self.numbered(f"def change_{name}(value): {change.format('value')}"))
        choices = [
            change.format(path),
            f"alias_{name} = {path}\n{change.format(f'alias_{name}')}",
            f"change_{name}({path})",
            f"thread = threading.Thread(target=change_{name}, args=({path},))\nthread.start()\nthread.join()",
            f"@lambda function: change_{name}({path})\ndef decorated(): pass",
        ]
        return self.numbered(self.random.choice(choices[:ways]))

    def run(self, folder, how, *, ferry):
        def block(lines):
            return textwrap.indent("\n".join([*lines, "pass"]), "    ")

        def module(globals_, cls, members):
            return HEADER + "\n".join(self.top[globals_]) + f"\nclass {cls}:\n{block(self.top[members])}\n"

        (folder / "config.py").write_text(module("config", "Net", "config.Net"))
        paths = ", ".join(f"{path!r}: repr({path})" for path in self.roles)
        parts = {"changes": block(self.changes).lstrip(), "worker_changes": block(self.worker_changes).lstrip()}
        source = "import config\n" + module("script", "Local", "Local") + RUN.format(paths=paths, **parts)
        return list(map(ast.literal_eval, output_of(run_script(folder, source, how, ferry=ferry)).splitlines()))


def test_a_rank_sees_what_the_caller_sees(tmp_path):
    rank, caller = Program(0, 400).run(tmp_path, "launch", ferry=False)
    assert rank == caller


@pytest.mark.parametrize("seed", range(4))
def test_a_drop_in_worker_sees_what_it_does_under_spawn_and_the_settings(tmp_path, seed):
    program = Program(seed, 100)
    stock, *_ = program.run(tmp_path, "spawn", ferry=False)
    *workers, parent = program.run(tmp_path, "spawn", ferry=True)
    roles = program.roles.items()
    assert any(stock[path] != parent[path] for path, role in roles if role == "setting")
    for worker in workers:
        expected = {
            path: (parent if role == "setting" else stock)[path] for path, role in roles if role != "per process"
        }
        assert {path: worker[path] for path in expected} == expected
        assert not [path for path, role in roles if role == "per process" and worker[path] == parent[path]]
