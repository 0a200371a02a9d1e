"""`run` and `install` have the template import while the program runs."""

import pytest

from tests.support import output_of, run_script


def install_libraries(folder, *names):
    """Each appends the id of the process that imports it to a file of its name."""
    (folder / "site-packages").mkdir()
    for name in names:
        record = f"import os\nwith open({str(folder / name)!r}, 'a') as file: print(os.getpid(), file=file)"
        (folder / "site-packages" / f"{name}.py").write_text(record)


def test_the_template_follows_the_imports_of_the_top_level_alone(tmp_path):
    install_libraries(tmp_path, "early", "through_helper", "in_function", "last")
    (tmp_path / "helper.py").write_text("import through_helper")
    source = """
        import importlib.util, os, sys, time, psutil
        sys.path.append("site-packages")
        import early
        importlib.util.find_spec("torch")
        assert __name__ != "__main__" or not psutil.Process().children()
        import torch, helper
        def importers(name):
            return open(name).read().split()
        def late():
            import in_function
        if __name__ == "__main__":
            late()
            import last
            [template] = psutil.Process().children()
            while len(importers("last")) < 2 or [c.name() for c in template.children()] != ["ferry-spare"] * 2:
                time.sleep(0.05)
            print(*(str(template.pid) in importers(name) for name in ("early", "through_helper", "in_function")))
            spares, pids = {child.pid for child in template.children()}, torch.zeros(2, dtype=int)
            torch.multiprocessing.spawn(lambda i: pids[i].fill_(os.getpid()), nprocs=2)
            print(set(pids.tolist()) == spares)
    """
    assert output_of(run_script(tmp_path, source)) == "True True False\nTrue\n"


@pytest.mark.parametrize("variables", [{"TORCHFERRY_WARM": "0"}, {"TORCHFERRY_START": "fresh"}, {}], ids=str)
def test_it_can_be_switched_off_and_uninstall_ends_it(tmp_path, variables):
    (tmp_path / "torch.py").write_text("raise ImportError")  # the attempt is what counts
    source = """
        import contextlib, psutil, sys, torchferry
        before = list(sys.meta_path)
        with torchferry.install(), contextlib.suppress(ImportError):
            import torch
        print(len(psutil.Process().children()), sys.meta_path == before)
    """
    assert output_of(run_script(tmp_path, source, ferry=False, env=variables)) == f"{int(not variables)} True\n"


@pytest.mark.slow
def test_a_variable_that_is_set_after_the_imports_still_reaches_them(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "library.py").write_text("import os; MODE = os.environ.get('LIBRARY_MODE')")
    source = """
        import os, sys; sys.path.append("site-packages")
        import torch, library
        def show(_):
            print(library.MODE)
        if __name__ == "__main__":
            os.environ["LIBRARY_MODE"] = "late"
            torch.multiprocessing.spawn(show)
    """
    assert output_of(run_script(tmp_path, source)) == "late\n"
