"""docs/objects.md has a row for every adapted type, and for no other."""

import collections
import importlib
import pathlib
import re

import torchferry
from torchferry._pickling import registry

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "objects.md"


def rows():
    lines = [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.startswith("| ")]
    return [line[2:-2].split(" | ") for line in lines if not line.startswith("| Object |")]


def adapted_types():
    package = pathlib.Path(torchferry.__file__).parent
    for path in package.rglob("*.py"):  # some are imported only when their library is met
        if re.search(r"\badapter\(", path.read_text(encoding="utf-8")):
            importlib.import_module(".".join(("torchferry", *path.relative_to(package).with_suffix("").parts)))
    ours = {name for name, found in registry.ADAPTERS.items() if found.reduce.__module__.startswith("torchferry.")}
    plugins = {name for name in ours if registry.ADAPTERS[name].reduce.__module__.endswith("._plugins")}
    internal = {
        name for name in ours if re.fullmatch(r"torchferry\.(.*\._\w+|_writeback\..*|.*\.(RootState|Edit))", name)
    }
    return ours - plugins - internal


def test_table_is_in_step_with_the_registry():
    listed = collections.Counter(name for row in rows() for name in re.findall(r"<!-- (.*) -->$", row[2])[0].split())
    adapted = adapted_types()
    assert not adapted - listed.keys(), "add these to the comment at the end of a row"
    assert not listed.keys() - adapted, "these have no adapter"
    assert not [name for name, count in listed.items() if count > 1]


def test_each_row_says_what_arrives_and_what_differs():
    assert rows() and all(len(row) == 3 and all(cell.partition("<!--")[0].strip() for cell in row) for row in rows())
