"""In a real Jupyter kernel. The tests share one, as the cells of a notebook do."""

import json
import os
import pathlib
import re
import textwrap
import time

import pytest
from jupyter_client.manager import KernelManager

from tests.support import is_gone, until

TUTORIAL = pathlib.Path(__file__).parents[1] / "examples" / "tutorial.ipynb"


class Notebook:
    def __init__(self, manager, folder):
        self.manager, self.folder, self.client = manager, folder, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, source, watch=lambda text: None, typed=()):
        """What the cell shows. `watch` sees it grow, and `typed` has the answers to its prompts."""
        request, shown = self.client.execute(textwrap.dedent(source), allow_stdin=True), ""
        for line in typed:
            shown += self.client.get_stdin_msg(timeout=60)["content"]["prompt"]
            self.client.input(line)
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if content.get("execution_state") == "idle":
                return re.sub(r"\x1b\[[\d;]*m", "", shown)
            shown += content.get("text") or content.get("data", {}).get("text/plain") or ""
            shown += "[png]" * ("image/png" in content.get("data", ())) + "[cleared]" * ("wait" in content)
            shown += "\n".join(content.get("traceback", ()))
            watch(shown)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(cwd=folder)
    notebook = Notebook(manager, folder)
    notebook.run("import functools, torchferry; launch = functools.partial(torchferry.launch, nprocs=2, device='cpu')")
    # An import may set a variable that outdates the template. After a launch, it lasts as long as the kernel.
    notebook.run("import lightning, psutil; launch(int)")
    yield notebook
    notebook.client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_the_cells_have_warmed_the_template_with_their_framework(notebook):
    until(lambda: "ferry-spare" in notebook.run("[each.name() for each in psutil.Process().children(True)]"), 60)
    source = "import sys; launch(lambda: [name in sys.modules for name in ('lightning', 'IPython')])[0]"
    assert notebook.run(source) == "[True, True]"  # a fork of the kernel
    notebook.run("import os; os.environ['TORCHFERRY_FORK'] = '0'")
    assert notebook.run(source) == "[True, False]"
    notebook.run("del os.environ['TORCHFERRY_FORK']")


def test_the_tutorial(notebook):
    cells = [cell for cell in json.loads(TUTORIAL.read_text())["cells"] if cell["cell_type"] == "code"]
    shown = "\n".join(notebook.run("".join(cell["source"])) for cell in cells)
    assert not re.search("Traceback|FerryWarning|WriteBackWarning", shown), shown
    assert re.search(r"one process: (\S+), two processes: \1\s.*split: model, 20 calls", shown, re.DOTALL)
    assert shown.count("rank 0 took 16 steps") == 1 and shown.count("rank 1 took 8 steps") == 2
    before, after = map(float, re.search(r"fell from (\S+) to (\S+)", shown).groups())
    assert after < before / 2
    assert re.search(r"model\.noise +generator", shown)


def test_a_class_that_is_edited_between_launches(notebook):
    notebook.run("class Greeter:\n    def greet(self): return 'hello'\nold = Greeter()")
    assert notebook.run("launch(lambda one: one.greet(), old)") == "['hello', 'hello']"
    notebook.run("class Greeter:\n    def greet(self): return 'bonjour'")
    shown = notebook.run(
        "launch(lambda one: (one.greet(), Greeter().greet()), old)[0], type(launch(Greeter)[1]) is Greeter"
    )
    assert shown == "(('hello', 'bonjour'), True)"


def test_a_native_object_is_inherited_from_the_kernel(notebook):
    shown = notebook.run("""
        import os, unittest.mock
        from lxml import etree
        scene = etree.fromstring("<scene width='3'/>")
        def look():
            print("rank", torchferry.rank())
            return scene.get("width"), os.getppid()
        with unittest.mock.patch.dict(os.environ, TORCHFERRY_FORK="1"):
            print(launch(look) == [("3", os.getpid())] * 2)
    """)
    assert sorted(shown.splitlines()) == ["True", "rank 0", "rank 1"]


def test_what_a_cell_has_set_in_a_library_arrives(notebook):
    notebook.run("import numpy, PIL.Image\nPIL.Image.MAX_IMAGE_PIXELS = 5\nbefore = numpy.seterr(over='raise')")
    assert notebook.run("launch(lambda: (PIL.Image.MAX_IMAGE_PIXELS, numpy.geterr()['over']))[1]") == "(5, 'raise')"
    notebook.run("numpy.seterr(**before)")


def test_a_magic_is_refused_in_a_few_lines(notebook):
    notebook.run("def timed():\n    %time x = 1")
    shown = notebook.run("print(torchferry.explain(timed, name='timed'))")
    assert "move `%time` out of the function" in shown and len(shown) < 500


def test_a_traceback_shows_the_lines_of_the_cell(notebook):
    notebook.run("def divide(by):\n    return 12345 / (by - torchferry.rank())")
    shown = notebook.run("launch(divide, 1)")
    assert "ZeroDivisionError" in shown and "12345 / (by - torchferry.rank())" in shown and "rank 1" in shown


def test_output_logs_and_progress_show_while_the_ranks_run(notebook):
    seen = notebook.folder / "seen"
    source = """
        import logging, os, sys, time, tqdm, warnings
        logging.basicConfig(level=logging.INFO, format="[%(levelname)s] %(message)s", force=True)

        def work():
            print("printed by", torchferry.rank())
            logging.getLogger("training").info("logged by %d", torchferry.rank())
            warnings.warn(f"warned by {torchferry.rank()}")
            for _ in tqdm.tqdm(range(1), desc=f"bar of {torchferry.rank()}"):
                while not os.path.exists("seen"):
                    time.sleep(0.01)

        launch(work, timeout=60)
    """
    once = [
        f"{text} {rank}" for text in ("printed by", "[INFO] logged by", "UserWarning: warned by") for rank in (0, 1)
    ]
    live = [*once, "bar of 0"]
    shown = notebook.run(source, lambda text: all(part in text for part in live) and seen.touch())
    assert "bar of 1" not in shown
    assert shown.endswith("[None, None]") and [shown.count(part) for part in once] == [1] * 6, shown


def test_an_interrupt_ends_the_ranks_and_the_next_launch_works(notebook):
    source = """
        import os, time, torch
        def stuck():
            print(f"pid={os.getpid()};")
            time.sleep(600) if torchferry.rank() else torch.distributed.barrier()
        launch(stuck)
    """
    pids = []

    def interrupt(text):
        if not pids and len(found := re.findall(r"pid=(\d+);", text)) == 2:
            pids.extend(map(int, found))
            notebook.manager.interrupt_kernel()

    assert len(re.findall(r"^KeyboardInterrupt: ?$", notebook.run(source, interrupt), re.MULTILINE)) == 1
    until(lambda: all(map(is_gone, pids)), seconds=5)
    assert notebook.run("launch(torchferry.rank)") == "[0, 1]"


def test_an_edited_file_takes_effect_when_autoreload_has_seen_it(notebook):
    module = notebook.folder / "layers.py"
    module.write_text("def depth():\n    return 1\n")
    assert notebook.run("%load_ext autoreload\nimport layers\nlaunch(layers.depth)") == "[1, 1]"
    module.write_text("def depth():\n    return 22\n")
    assert notebook.run("layers.depth(), launch(layers.depth)") == "(1, [1, 1])"
    notebook.run("%autoreload 2")
    module.write_text("def depth():\n    return 333\n")
    assert notebook.run("layers.depth(), launch(layers.depth)") == "(333, [333, 333])"
    notebook.run("%autoreload 0")


def test_a_loader_and_a_pool_use_what_the_cells_define(notebook):
    source = """
        import multiprocessing, torch
        class Squares(torch.utils.data.Dataset):
            __len__ = lambda self: 3
            __getitem__ = lambda self, index: index**2
        with torchferry.install(), multiprocessing.get_context("spawn").Pool(1) as pool:
            loader = torch.utils.data.DataLoader(Squares(), None, num_workers=1, multiprocessing_context="spawn")
            print(list(loader), pool.map(lambda index: Squares()[index], [4]))
        del pool  # its semaphores would outlast the kernel, which is killed along with their tracker
    """
    assert notebook.run(source) == "[0, 1, 4] [16]\n"


def test_lightning_accepts_the_strategy(notebook):
    source = """
        import lightning, torch, torchferry.lightning
        class Line(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(()))
            training_step = lambda self, batch: self.weight * batch.mean()
            configure_optimizers = lambda self: torch.optim.SGD(self.parameters(), lr=1)
        line, quiet = Line(), {"logger": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ferry", max_epochs=1, **quiet)
        trainer.fit(line, torch.utils.data.DataLoader(torch.tensor([2.0, 4.0])))
        print("came back:", line.weight.item(), trainer.global_step)
    """
    assert "came back: -2.0 1" in notebook.run(source)


def test_ranks_through_a_failure_an_interrupt_and_a_breakpoint(notebook):
    def interrupt(shown):
        if "going on" in shown and not sent:
            sent.append(notebook.manager.interrupt_kernel())

    sent = []
    notebook.run("""
        import itertools, torch
        def build():
            torch.manual_seed(0)
            model = torchferry.ddp(torch.nn.Linear(2, 1))
            return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
        def loss(model, rows):
            return model(rows).square().mean()
        def train(state, steps, hook=lambda step: None):
            model, optimizer, taken = state
            for step in range(steps):
                hook(step)
                loss(model, torch.arange(8.).view(4, 2)[torchferry.rank()::torchferry.world_size()] / 8).backward()
                optimizer.step()
                optimizer.zero_grad()
                taken.append(step)
        ranks, alone = torchferry.Ranks(2, device="cpu"), build()
        state = ranks.keep(build)
        ranks.run(train, state, 3), train(alone, 3)
    """)
    notebook.run("def loss(model, rows): return (model(rows) - 1).square().mean()")
    shown = notebook.run("ranks.run(train, state, 5, lambda step: 1 / (step - 2 * torchferry.rank() or step == 0))")
    assert "ZeroDivisionError" in shown and "Raised in rank 1" in shown
    assert "41" in notebook.run("import sys; sys.last_value.debug()", typed=["p step + 39", "q"])
    source = "ranks.run(train, state, 10**9, lambda step: step == 3 and print('going on'))"
    assert "KeyboardInterrupt" in notebook.run(source, interrupt)
    source = "ranks.run(train, state, 2, lambda step: step == torchferry.rank() == 1 and breakpoint());"
    assert re.search(r"\[rank 1\] \(Pdb\)(.|\n)*'at', 1", notebook.run(source, typed=["p 'at', step", "c"]))
    shown = notebook.run("""
        ranks.run(train, state, 2)
        model, _, taken = state.fetch(1)
        train(alone, len(taken) - 3)
        torch.testing.assert_close(model.state_dict(), alone[0].state_dict())
        print(taken[:5], taken[-4:], len(taken) >= 12)
        ranks
    """)
    assert shown.startswith("[0, 1, 2, 0, 1] [0, 1, 0, 1] True") and re.search(r"\n1 +cpu +\d+ .* MiB +tuple", shown)
    notebook.run("ranks.close()")


def test_kept_objects_follow_autoreload_and_plots_appear_in_the_cell(notebook):
    template = "class Net:\n    def answer(self): return {}\n"
    (file := notebook.folder / "kept_net.py").write_text(template.format(1))
    notebook.run("%load_ext autoreload\n%autoreload 2\nimport kept_net\nranks = torchferry.Ranks(2)")
    assert notebook.run("net = ranks.keep(kept_net.Net); ranks.run(lambda: net.answer())") == "[1, 1]"
    for number, text in enumerate([template.format(22), template.format("BIAS") + "BIAS = 333"], 1):
        file.write_text(text)
        os.utime(file, (time.time() + 2 * number,) * 2)
        notebook.run("pass")
        assert notebook.run("ranks.run(lambda: net.answer())") == str([[22] * 2, [333] * 2][number - 1])
    shown = notebook.run("""
        %autoreload 0
        def draw():
            if torchferry.rank() == 0:
                import matplotlib.pyplot as plt
                from IPython.display import clear_output
                clear_output()
                display({"a": 1})
                plt.plot([1, 2])
                plt.show()
                plt.plot([2, 1])
        ranks.run(draw), list(ranks.map(abs, [1])), ranks.close();
    """)
    assert re.fullmatch(r"\[cleared\]\{'a': 1\}(<Figure [^>]*>\[png\]){2}\rmap: .*100%.*\n", shown), shown
