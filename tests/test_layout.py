"""Rules for the source that `lint-imports` cannot check."""

import ast
import collections
import graphlib
import pathlib
import re

import pytest

import torchferry

ROOT = pathlib.Path(torchferry.__file__).parent
#: Documented, in spite of the underscore.
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_exit", "_getframe", "_current_frames"}
PUBLIC |= {"_fields_", "_type_", "_length_", "_restype_", "_argtypes_", "_flags_"}


def parse(root):
    found = {}
    for path in sorted(root.rglob("*.py")):
        parts = (root.name, *path.relative_to(root).with_suffix("").parts)
        found[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return found


def at_run_time(node):
    """Like `ast.walk`, without what only a type checker runs."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from at_run_time(child)


def import_circle(modules):
    """Imports inside functions count too."""
    graph = collections.defaultdict(set)
    for name, tree in modules.items():
        for node in at_run_time(tree):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {each if each in modules else node.module for each in inner}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC and "ferry" not in name


def foreign_private_names(modules):
    """Outside `_compat`: the private attributes that the package does not define, and private imports."""
    outside = {name: tree for name, tree in modules.items() if "._compat" not in name}
    nodes = [(name, node) for name, tree in outside.items() for node in ast.walk(tree)]
    own = {node.name for _, node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    for _, node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                own.add(node.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                own.add(node.attr)
    found = []
    for name, node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            found.append(f"{name}: {node.attr}")
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] != name.partition(".")[0]:
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
            found += (f"{name}: {path}" for path in paths if any(map(is_private, path.split("."))))
    return found


def repeated_class_names(modules):
    names = [node.name for tree in modules.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    return [name for name, count in collections.Counter(name.lstrip("_") for name in names).items() if count > 1]


def missing_named_modules(modules):
    """A module that is imported or recognized by a string would go unnoticed if it were moved."""
    texts = (node.value for tree in modules.values() for node in ast.walk(tree) if isinstance(node, ast.Constant))
    named = {
        text for text in texts if isinstance(text, str) and re.fullmatch(r"torchferry(\.[a-z_]+)*\._\w+[.\w]*", text)
    }
    return [name for name in sorted(named) if re.sub(r"\.(_?[A-Z].*)?$", "", name) not in modules]


def multiplied_by_a_condition(modules):
    """`[x] * flag` hides an `if`."""
    return [
        f"{name}:{node.lineno}"
        for name, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and _is_condition(node.right)
    ]


def _is_condition(node):
    is_flag = bool(re.search(r"(^|\.)_?(is|has)_\w+(\(.*\))?$|^(bool|isinstance|any|all)\(", ast.unparse(node)))
    return is_flag or isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), (ast.Not, ast.And))


RULES = [import_circle, foreign_private_names, missing_named_modules, multiplied_by_a_condition, repeated_class_names]


@pytest.fixture(scope="module")
def source():
    return parse(ROOT)


@pytest.mark.parametrize("rule", RULES)
def test_the_source_keeps_the_rule(rule, source):
    assert rule(source) == []


@pytest.mark.parametrize("rule", RULES)
def test_the_rule_can_be_broken(rule, tmp_path):
    (package := tmp_path / "bad").mkdir()
    (package / "a.py").write_text("from bad import b\nclass Twice: ...\nb.model._modules")
    (package / "b.py").write_text("class Twice: ...\ndef later():\n    import bad.a\n['torchferry._gone'] * is_set")
    assert rule(parse(package))


def test_each_file_of_private_names_has_its_tests():
    files = {path.name for path in (ROOT / "_compat").glob("[!_]*.py")}
    assert {f"test_{name}" for name in files} <= {path.name for path in pathlib.Path(__file__).parent.glob("compat/*")}
