"""The rule for the main script. A script costs seconds if it imports torch, so most of these do without."""

import pytest

from tests.support import output_of, run_script


def test_workers_get_the_top_level_and_what_the_guard_changed(tmp_path, start):
    source = """
        import decimal, multiprocessing as mp, os, pickle
        decimal.DefaultContext.prec = 11
        PID, SETTINGS, OPTIONS, LATE = os.getpid(), None, {}, None
        ROWS = iter_rows = (n for n in range(3))

        class Config:
            depth = 1

        def scale():
            return SETTINGS["scale"] * OPTIONS["gain"] * Config.depth * LATE

        TABLE = {"scale": scale}

        def work(point):
            own = PID == os.getpid()
            print(decimal.DefaultContext.prec, TABLE["scale"](), own, next(ROWS), pickle.loads(pickle.dumps(point)).x)

        def configure():
            global LATE
            LATE = 7
            OPTIONS.update(gain=2)

        if __name__ == "__main__":
            SETTINGS = {"scale": 3}
            ROWS = (n for n in range(10, 20))
            Config.depth = 5
            configure()

            class Point:
                x = 4

            child = mp.get_context("spawn").Process(target=work, args=(Point(),))
            child.start()
            child.join()
    """
    assert output_of(run_script(tmp_path, source)) == "11 210 True 0 4\n"


def test_a_script_without_a_guard_runs_once(tmp_path, start):
    source = """
        import multiprocessing as mp
        print("top level")
        GAIN = 2
        def set_up(offset):
            global OFFSET
            OFFSET = offset
        OFFSET = None
        def work(x):
            return GAIN * x + OFFSET
        with mp.get_context("forkserver").Pool(2, set_up, (100,)) as pool:
            print(pool.map(work, [1, 2]))
            GAIN = 3
            print(pool.map(work, [1, 2]))
    """
    assert output_of(run_script(tmp_path, source)) == "top level\n[102, 104]\n[103, 106]\n"


@pytest.mark.usefixtures("without_forks")
def test_a_guarded_value_that_cannot_cross_is_refused_unless_only_the_parent_uses_it(tmp_path):
    source = """
        import multiprocessing as mp, torchferry

        class Job(mp.get_context("spawn").Process):
            def run(self):
                print("ran")
            def report(self):
                return next(rows)

        def work():
            return next(rows)

        if __name__ == "__main__":
            rows = (n for n in range(3))
            job = Job()
            job.start()
            job.join()
            try:
                mp.get_context("spawn").Process(target=work).start()
            except torchferry.CrossingError as error:
                print(["rows" in problem.path for problem in error.report.problems])
    """
    assert output_of(run_script(tmp_path, source)) == "ran\n[True]\n"


def test_a_script_that_is_edited_while_it_runs_keeps_its_code(tmp_path):
    source = """
        import multiprocessing as mp, pathlib

        def work():
            print("as started")

        if __name__ == "__main__":
            for _ in range(2):
                child = mp.get_context("spawn").Process(target=work)
                child.start()
                child.join()
                pathlib.Path(__file__).write_text("not Python at all")
    """
    assert output_of(run_script(tmp_path, source)) == "as started\n" * 2


def test_a_launch_under_plain_python_with_logging_set_up_at_the_top_level(tmp_path):
    source = """
        import logging, sys, torch, torchferry
        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
        model = torch.nn.Linear(1, 1, bias=False)

        class Result:
            def __init__(self):
                self.weight = model.weight.item()

        def work(*_):
            logging.info("once")
            return Result()

        if __name__ == "__main__":
            model.weight.data.fill_(3)
            [result] = torchferry.launch(work, nprocs=1, device="cpu")
            print(type(result) is Result, result.weight)
            torchferry.spawn(work)
            print(model.weight.is_shared())
    """
    assert output_of(run_script(tmp_path, source, ferry=False)) == "once\nTrue 3.0\nonce\nFalse\n"


def test_a_running_pool_keeps_the_globals_that_it_started_with(tmp_path):
    source = """
        import multiprocessing as mp, sys
        SCALE, OFFSETS = 1, [0]

        def scaled(number):
            return number * SCALE + OFFSETS[0]

        if __name__ == "__main__":
            SCALE, OFFSETS = 2, [10]
            with mp.get_context(sys.argv[1]).Pool(1) as pool:
                tasks = []
                for SCALE in range(3, 50):
                    OFFSETS = [SCALE]
                    tasks.append(pool.apply_async(scaled, (1,)))
                print({task.get() for task in tasks})
                with mp.get_context(sys.argv[1]).Pool(1) as later:
                    print(later.apply(scaled, (1,)), pool.apply(scaled, (1,)))
                if sys.argv[1] == "spawn":
                    assert pool.apply(lambda: SCALE) == 49
    """
    forked = output_of(run_script(tmp_path, source, "fork", ferry=False))
    assert output_of(run_script(tmp_path, source, "spawn")) == forked == "{12}\n98 12\n"
