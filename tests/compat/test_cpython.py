"""The private names of the interpreter that `_compat.cpython` uses. Most of them act on a whole process."""

import logging
import os
import signal
import subprocess
import sys
import textwrap
import weakref

from torchferry._compat import cpython


def run(source, *flags, cwd=None):
    program = "from torchferry._compat import cpython\n" + textwrap.dedent(source)
    done = subprocess.run([sys.executable, *flags, "-c", program], cwd=cwd, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_interpreters_flags_are_listed_without_warning_filters():
    flags = run("print(*cpython.interpreter_flags())", "-B", "-Wignore", "-Xfaulthandler")
    assert {"-B", "-X", "faulthandler"} <= set(flags)
    assert not any(flag.startswith("-W") for flag in flags)


def test_signal_handlers_and_level_names_are_those_of_the_public_functions():
    assert all(cpython.signal_handler(number) == signal.getsignal(number) for number in range(1, signal.NSIG))
    assert cpython.level_names()[logging.INFO] == logging.getLevelName(logging.INFO)


def test_a_module_runs_in_the_real_main_module(tmp_path):
    (tmp_path / "program.py").write_text("answer = __name__")
    source = "import sys; cpython.run_as_main('program', alter_argv=True); print(answer, sys.argv[0][-10:])"
    assert run(source, cwd=tmp_path) == ["__main__", "program.py"]


def test_exit_handlers_run_but_not_the_finalizers_that_were_skipped():
    source = """
        import atexit, os, weakref
        weakref.finalize(os, print, "skipped")
        cpython.skip_finalizers_at_exit()
        weakref.finalize(os, print, "finalizer", flush=True)
        atexit.register(print, "handler", flush=True)
        cpython.run_exit_handlers()
        os._exit(0)
    """
    assert run(source) == ["handler", "finalizer"]


def test_open_files_are_written_out_through_all_their_layers(tmp_path):
    source = """
        import gzip, os
        files = open("plain", "w"), gzip.open("packed", "wt")
        for file in files:
            file.write("text")
        cpython.flush_open_files()
        print(open("plain").read(), gzip.open("packed", "rt").read(), flush=True)
        os._exit(0)
    """
    assert run(source, cwd=tmp_path) == ["text", "text"]


def test_only_the_listed_modules_lie_between_a_lookup_of_a_variable_and_its_caller():
    callers = set()

    class Watched(type(os.environ)):
        def __getitem__(self, name):
            frame = sys._getframe(1)
            while frame.f_globals["__name__"] in cpython.ENVIRON_MODULES:
                frame = frame.f_back
            callers.add(frame.f_globals["__name__"])
            return super().__getitem__(name)

    plain, os.environ.__class__ = type(os.environ), Watched
    try:
        assert os.getenv("PATH") == os.environ.get("PATH")
        assert "PATH" in os.environ
    finally:
        os.environ.__class__ = plain
    assert callers == {__name__}


def test_looking_at_a_functions_modules_does_not_keep_its_other_values_alive():
    class Model:
        pass

    def function(library):
        gone = weakref.ref(model := Model())
        assert cpython.local_variables(sys._getframe())["library"] is sys
        del model
        return gone()

    assert function(sys) is None


def test_an_object_without_its_finalizer_is_freed_and_others_keep_theirs():
    finalized = []

    class Owner:
        def __del__(self):
            finalized.append(self.name)

    class Child(Owner):
        pass

    copy, other = cpython.without_finalizer(Child, ()), Child()
    copy.name, other.name, copy.part = "copy", "other", {1}
    part = weakref.ref(copy.part)
    del copy, other
    assert finalized == ["other"] and part() is None
