import json
import os
import pty
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow


def check(tmp_path, source, *options, args=(), **run_options):
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "torchferry", "check", *options, "script.py", *args]
    run_options = run_options or {"capture_output": True}
    return subprocess.run(command, cwd=tmp_path, text=True, timeout=170, **run_options)


def found(done, part="problems"):
    return [(entry["path"], entry["code"]) for entry in json.loads(done.stdout)[part]]


PROCESS = """
    import multiprocessing, os, pathlib, sys, tempfile

    def work(job, lock):
        pathlib.Path("started").touch()

    if __name__ == "__main__":
        print("the script's own output")
        os.write(1, b"and its native code's\\n")
        context = multiprocessing.get_context(sys.argv[1] or None)
        job = {"rows": (n for n in ()) if sys.argv[2] == "--bad" else lambda: 1}
        with tempfile.TemporaryDirectory(dir="."):
            context.Process(target=work, args=(job, context.Lock())).start()
        pathlib.Path("went-on").touch()
"""


@pytest.mark.parametrize("method", ["", "spawn", "fork"])
def test_it_reports_at_the_first_start_and_starts_nothing(tmp_path, method):
    done = check(tmp_path, PROCESS, "--json", args=(method, "--bad"))
    assert (done.returncode, found(done)) == (1, [("job['rows']", "generator")])
    assert json.loads(done.stdout)["start"] == {"where": "script.py:13", "method": method or "forkserver"}
    assert {"the script's own output", "and its native code's"} <= set(done.stderr.splitlines())
    assert os.listdir(tmp_path) == ["script.py"]


def test_it_exits_0_when_all_would_cross(tmp_path):
    done = check(tmp_path, PROCESS, args=("spawn", "--good"))
    assert done.returncode == 0
    assert "Stopped at the first process start, script.py:13.\n\nEverything can be sent to the worker" in done.stdout
    assert os.listdir(tmp_path) == ["script.py"]


def test_unsendable_turns_problems_into_notes(tmp_path):
    done = check(tmp_path, PROCESS, "--json", "--unsendable", "drop", args=("spawn", "--bad"))
    assert done.returncode == 0
    assert ("job['rows']", "dropped") in found(done, "notes")


def test_a_terminal_gets_the_coloured_tree(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        check(tmp_path, PROCESS, args=("spawn", "--bad"), stdout=terminal)
        assert b"\x1b[1mjob['rows']" in screen.read(1 << 16)


def test_a_launch(tmp_path):
    source = """
        import psutil, torch, torchferry

        STREAM = None

        def train(model):
            return rows, STREAM

        if __name__ == "__main__":
            rows, STREAM = (n for n in ()), (n for n in ())
            model = torch.nn.Linear(100, 100)
            try:
                torchferry.launch(train, model, nprocs=2, device="cpu")
            finally:
                print("children:", psutil.Process().children())
    """
    done = check(tmp_path, source, "--json")
    assert (done.returncode, found(done)) == (1, [("train.__globals__['rows']", "generator")])
    assert found(done, "notes") == [("STREAM", "left-behind")]
    assert json.loads(done.stdout)["sizes"][0]["path"] == "model"
    assert "children: []" in done.stderr


def test_a_manager_is_let_through(tmp_path):
    source = """
        import multiprocessing

        if __name__ == "__main__":
            with multiprocessing.Manager() as manager:
                multiprocessing.Pool(1, lambda state: None, ([manager.dict(), (n for n in ())],))
    """
    assert found(check(tmp_path, source, "--json")) == [("initargs[0][1]", "generator")]


def test_a_start_from_a_thread_ends_the_script(tmp_path):
    source = """
        import multiprocessing, threading, time

        if __name__ == "__main__":
            threading.Thread(target=multiprocessing.Process(target=print).start).start()
            while True:
                time.sleep(0.01)
    """
    assert check(tmp_path, source).returncode == 0


@pytest.mark.parametrize(
    "on_ctrl_c",
    ["signal.default_int_handler", "signal.SIG_IGN", "print"],
    ids=["raises", "ignored, as in a shell's background job", "handled"],
)
def test_a_waiting_main_thread_is_ended_whatever_ctrl_c_does(tmp_path, on_ctrl_c):
    source = f"""
        import multiprocessing, queue, signal, threading

        if __name__ == "__main__":
            signal.signal(signal.SIGINT, {on_ctrl_c})
            try:
                threading.Thread(target=multiprocessing.Process(target=print, args=[(n for n in ())]).start).start()
                queue.Queue().get()
            except KeyboardInterrupt:
                open("checkpoint", "w")
            finally:
                open("tidied", "w")
    """
    done = check(tmp_path, source, "--json")
    assert (done.returncode, [code for _, code in found(done)]) == (1, ["generator"])
    assert sorted(os.listdir(tmp_path)) == ["script.py", "tidied"]


def test_ranks_that_are_new_programs_are_not_started(tmp_path):
    source = """
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", "open('helper', 'w')"])
        subprocess.run([sys.executable, "-c", "open('rank', 'w')"], env=os.environ | {"LOCAL_RANK": "1"})
    """
    done = check(tmp_path, source)
    assert (done.returncode, sorted(os.listdir(tmp_path))) == (0, ["helper", "script.py"])
    assert "as new programs" in done.stdout


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("pass", 0, "ended without starting"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise SystemExit('no data')", 1, "no data"),
        ("raise SystemExit(3)", 1, "failed before it started"),
    ],
)
def test_a_script_that_starts_nothing(tmp_path, source, status, said):
    done = check(tmp_path, source)
    assert done.returncode == status
    assert said in done.stdout + done.stderr
