"""The drop-ins give the results of plain `spawn`, apart from settings that it loses."""

import random
import sys
import threading

import gymnasium
import torch
from gymnasium.vector.utils import CloudpickleWrapper

import torchferry
from tests.support import output_of, run_script


def as_under_spawn(tmp_path, source, *args):
    stock = output_of(run_script(tmp_path, source, *args, ferry=False))
    assert output_of(run_script(tmp_path, source, *args)) == stock
    return stock


def test_generators_caches_and_what_an_initializer_fills_stay_the_workers_own(tmp_path):
    source = """
        import multiprocessing as mp, os, random
        RNG, CLIENT, TABLE = random.Random(), None, {}

        def draw():
            return RNG.random()
        def client():
            global CLIENT
            CLIENT = CLIENT or os.getpid()
            return CLIENT == os.getpid()
        def fill():
            TABLE["worker"] = 1
        def look():
            return TABLE

        if __name__ == "__main__":
            RNG.seed(1), client()
            TABLE["parent"] = 1
            draws = set()
            for _ in range(2):
                with mp.get_context("spawn").Pool(1, fill) as pool:
                    draws.add(pool.apply(draw))
                    print(pool.apply(client), pool.apply(look))
            print(len(draws))
    """
    assert as_under_spawn(tmp_path, source) == "True {'worker': 1}\n" * 2 + "2\n"


def test_a_total_stays_the_workers_own_however_the_worker_gets_at_it(tmp_path):
    source = """
        import multiprocessing as mp, os
        RETURNED, HELD, BOUND = [], [], []
        push = BOUND.append

        def returned():
            return RETURNED
        class Holder:
            def __init__(self, items):
                self.items = items
            def add(self):
                self.items.append(1)
        def own_pid():
            global PID
            try:
                return PID
            except NameError:
                PID = os.getpid()
                return PID

        def own_time():
            if "NOW" not in globals():
                globals()["NOW"] = os.getpid()
            return NOW

        def work():
            returned().append(1), Holder(HELD).add(), push(1)
            return len(RETURNED), len(HELD), len(BOUND), own_pid() == own_time() == os.getpid()

        if __name__ == "__main__":
            work()
            with mp.get_context("spawn").Pool(1) as pool:
                print(pool.apply(work))
    """
    assert as_under_spawn(tmp_path, source) == "(1, 1, 1, True)\n"


def test_a_global_is_packed_for_each_worker_and_not_for_each_task(tmp_path):
    source = """
        import multiprocessing as mp

        class Table:
            packed = 0
            def __reduce__(self):
                Table.packed += 1
                return dict, ({1: "one"},)

        SETTING = None
        def look(_):
            return SETTING[1], GUARDED[1], SCALE

        if __name__ == "__main__":
            SETTING, GUARDED, SCALE = Table(), Table(), 1
            with mp.get_context("spawn").Pool(2) as pool:
                print(set(pool.imap(look, range(200))), set(pool.imap(lambda _: GUARDED[1], range(200))))
                print(Table.packed <= 9)
                SCALE = 2
                print(set(pool.imap(look, range(200))))
    """
    assert output_of(run_script(tmp_path, source)) == "{('one', 'one', 1)} {'one'}\nTrue\n{('one', 'one', 2)}\n"


def test_a_generator_that_only_the_parent_has_made_arrives(install):
    noise = install("noise", "def draw(): return RNG.random()")
    noise.RNG = random.Random(0)
    with torchferry.get_context().Pool(1) as pool:
        assert pool.apply(noise.draw) == noise.draw()


def test_a_placeholder_gives_way_to_what_the_guarded_block_made(tmp_path):
    source = """
        import multiprocessing as mp
        RESULTS = None
        def work():
            RESULTS.append(1)

        if __name__ == "__main__":
            context = mp.get_context("spawn")
            with context.Manager() as manager:
                RESULTS = manager.list()
                child = context.Process(target=work)
                child.start(), child.join()
                print(list(RESULTS))
    """
    assert output_of(run_script(tmp_path, source)) == "[1]\n"


def test_preloaded_modules_signals_and_another_executable(tmp_path):
    (tmp_path / "setup_worker.py").write_text("import os\nos.environ['BACKEND'] = 'egl'\n")
    (wrapper := tmp_path / "python").write_text(f'#!/bin/bash\nWRAPPED=1 exec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    source = """
        import multiprocessing as mp, os, signal
        from concurrent.futures import ProcessPoolExecutor

        def facts():
            blocked = signal.SIGUSR1 in signal.pthread_sigmask(signal.SIG_BLOCK, [])
            ignored = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            return ignored, blocked, os.getenv("BACKEND"), os.getenv("WRAPPED")

        def ask(method):
            with ProcessPoolExecutor(1, mp.get_context(method)) as pool:
                print(*pool.submit(facts).result())

        if __name__ == "__main__":
            os.environ["PYTHONPATH"] = os.pathsep.join([os.getcwd(), os.getenv("PYTHONPATH", "")])
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            mp.set_forkserver_preload(["setup_worker"])
            ask("forkserver")
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            ask("spawn")
            mp.set_executable(os.path.abspath("python"))
            ask("spawn")
    """
    assert as_under_spawn(tmp_path, source) == "False False egl None\nTrue True None None\nTrue True None 1\n"


def test_each_worker_has_a_gradient_of_its_own_and_the_weights_are_shared():
    def work(index, weight):
        weight.grad.add_(1)
        weight.data[index] = weight.grad[0]

    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.full((2,), 7.0)
    torchferry.spawn(work, (weight,), nprocs=2)
    assert (weight.tolist(), weight.grad.tolist()) == ([8, 8], [7, 7])


def test_a_hook_that_is_marked_unserializable_stays_behind():
    def work(index, weight, seen):
        weight.sum().backward()
        seen.copy_(weight.grad)

    weight, seen, factors = torch.ones(1, requires_grad=True), torch.zeros(1), (100 for _ in range(3))
    weight.register_hook(torch.utils.hooks.unserializable_hook(lambda grad: grad * next(factors)))
    weight.register_hook(lambda grad: grad * 2)
    torchferry.spawn(work, (weight, seen))
    assert seen.item() == 2


def test_another_librarys_cloudpickle_wrapper_is_looked_through():
    env = gymnasium.make("CartPole-v1").unwrapped
    env.lock = threading.Lock()
    with torchferry.get_context().Pool(1) as pool:
        assert pool.apply(lambda make: make().lock.locked(), (CloudpickleWrapper(lambda: env),)) is False
    env.rows = (n for n in ())
    [problem] = torchferry.explain(CloudpickleWrapper(env), name="wrapper").problems
    assert (problem.path, problem.code) == ("wrapper.fn.rows", "generator")


def test_a_generator_far_down_a_list_stays_the_workers_own(tmp_path):
    source = """
        import multiprocessing as mp, random
        STEPS = [*range(5000), random.Random()]

        def draw():
            return STEPS[-1].random()

        if __name__ == "__main__":
            STEPS[-1] = random.Random(1)
            with mp.get_context("spawn").Pool(1) as pool:
                print(pool.apply(draw) == draw())
    """
    assert as_under_spawn(tmp_path, source) == "False\n"
