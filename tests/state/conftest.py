import importlib
import sys
import textwrap

import pytest


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes a module and imports it. With `as_library`, it is laid out as `pip install --target` would."""
    made = []

    def write(name, source, *, as_library=False):
        folder = tmp_path / ("target" if as_library else "project")
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        if as_library:
            (info := folder / f"{name}-1.0.dist-info").mkdir()
            (info / "RECORD").write_text(f"{name}.py,,\n")
        monkeypatch.syspath_prepend(folder)
        made.append(name)
        return importlib.import_module(name)

    yield write
    for name in made:
        del sys.modules[name]
