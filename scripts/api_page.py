"""Writes docs/api.md from the docstrings, so that it can be read in the repository. `--check` only compares."""

import inspect
import pathlib
import sys

import griffe

ROOT = pathlib.Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
SECTIONS = {
    "Sharing out a model's calls": "parallel rowwise summary Summary NotSplitWarning",
    "Launching": "launch Ranks Handle ddp rank local_rank world_size device warm RankError FerryWarning "
    "WriteBackWarning",
    "Loaders and batches": "shard to_device gather",
    "Drop-in replacements": "install uninstall spawn get_context",
    "Sending objects": "rebuildable per_process proxy register Refusal dumps loads",
    "Diagnosis": "explain CrossingError Report Entry Size",
    "Integrations": "lightning.FerryStrategy huggingface.train huggingface.evaluate huggingface.predict",
    "Testing": "testing.assert_crosses testing.DoesNotCross",
}
HEAD = """# API reference

<!-- scripts/api_page.py writes this page. Edit the docstrings, and then run that script. -->

Only the names on this page are public. `help(torchferry.launch)` shows the same text.
The examples start from these lines:

```python
import ctypes
import json
import sqlite3
import warnings

import torch

import torchferry.testing
```"""


class Source(str):
    """A default value as the source spells it."""

    __repr__ = str.__str__


def signature(name, function):
    """Returns the call without its types, many of which have private names."""
    parameters = []
    for each in (each for each in function.parameters if each.name != "self"):
        kind = getattr(inspect.Parameter, each.kind.name.upper())
        has_default = not (each.required or each.kind.name.startswith("var_"))
        default = Source(each.default) if has_default else inspect.Parameter.empty
        parameters.append(inspect.Parameter(each.name, kind, default=default))
    return f"`{name}{inspect.Signature(parameters)}`"


def table(title, rows):
    lines = (f"| `{name}` | {' '.join(text.split())} |" for name, text in rows)
    return "\n".join([f"| {title} |", "|---|---|", *lines])


def paragraphs(docstring):
    for section in docstring.parse("google", warnings=False):
        match section.kind.value:
            case "text":
                yield section.value
            case "admonition":
                yield section.value.description
            case "parameters":
                yield table("Argument | Meaning", ((each.name, each.description) for each in section.value))
            case "attributes":
                yield table("Attribute | Meaning", ((each.name, each.description) for each in section.value))
            case "raises":
                yield table("Raises | When", ((each.annotation, each.description) for each in section.value))
            case "returns":
                yield " ".join(["**Returns:**", *(each.description for each in section.value)])
            case other:
                sys.exit(f"{docstring.parent.path} has a section of {other}, which this script cannot write.")


def entry(name, found, level):
    """Yields the paragraphs for one name. A class shows its constructor only if users call it."""
    yield f"{'#' * level} `{name}`"
    takes_arguments = any(each.kind.value == "parameters" for each in found.docstring.parse("google", warnings=False))
    if found.is_function or takes_arguments:
        yield signature(name, found)
    yield from paragraphs(found.docstring)
    members = {key: each for key, each in found.members.items() if key[0] != "_" and each.has_docstring}
    if properties := [(key, each.docstring.value) for key, each in members.items() if each.is_attribute]:
        yield table("Property | Meaning", properties)
    for key, each in members.items():
        if each.is_function:
            yield from entry(f"{name}.{key}", each, level + 1)


def page():
    package, parts = griffe.load("torchferry", search_paths=[ROOT / "src"]), [HEAD]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            parts += entry(name, getattr(package[name], "final_target", package[name]), 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md differs from the docstrings. Run `python scripts/api_page.py`.")
