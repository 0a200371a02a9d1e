"""Runs the Python examples of the README and of docs/.

The `python` blocks of one page run in order in one namespace, as the cells of a notebook do, in an empty folder.
An `output` block shows what the block before it prints, with `...` for any text.
A warning of torchferry's is an error, unless the block catches it.
The pages run on each way to start ranks. The portable start leaves out the blocks that insist on a fork.
A block with a title is a file for `test_docs_commands.py`.
A block that cannot run has the comment `<!-- not run: the reason -->` above it.
"""

import concurrent.futures
import contextlib
import dataclasses
import doctest
import functools
import io
import linecache
import multiprocessing
import os
import pathlib
import re
import sys
import traceback
import types
import warnings

import pytest

import torchferry
from tests.support import STARTS, empty

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(
    r"(?P<not_run><!-- not run: .+ -->\n+)?^```py(?:thon)?\n(?P<code>(?:.*\n)*?)```$"
    r"(?:\n+```output\n(?P<output>(?:.*\n)*?)```$)?",
    re.MULTILINE,
)


@dataclasses.dataclass(frozen=True)
class Example:
    line: int
    code: str
    output: str | None
    runs: bool


def examples(text):
    return [
        Example(text.count("\n", 0, found.start("code")) + 1, found["code"], found["output"], not found["not_run"])
        for found in BLOCK.finditer(text)
    ]


TEXTS = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
PAGES = [page for page, text in TEXTS.items() if any(example.runs for example in examples(text))]
NEEDS_FSDP2 = [pytest.mark.min_torch("2.8")]


def run_page(page, text, folder, start):
    """Returns what went wrong, or None. It replaces `__main__`, so it must not run in pytest's own process."""
    empty(folder)
    os.chdir(folder)
    os.environ.update(STARTS[start])
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    for example in examples(text):
        if not example.runs or (start == "fresh" and 'unsendable="fork"' in example.code):
            continue
        name, printed = f"<{page}, from line {example.line}>", io.StringIO()
        linecache.cache[name] = len(example.code), None, example.code.splitlines(keepends=True), name
        try:
            with contextlib.redirect_stdout(printed), warnings.catch_warnings():
                warnings.simplefilter("error", torchferry.FerryWarning)
                exec(compile(example.code, name, "exec"), vars(main))
        except (Exception, SystemExit):
            return traceback.format_exc()
        if example.output and not doctest.OutputChecker().check_output(
            example.output, printed.getvalue(), doctest.ELLIPSIS
        ):
            return f"{name} should print:\n{example.output}\nIt printed:\n{printed.getvalue()}"
    return None


#: A page for each way in which an example can be wrong, and what the failure must say.
WRONG = {
    "```python\nx = 1\n```\n\n```python\nassert x == 2\n```\n": "AssertionError",
    "```python\nprint(1)\n```\n\n```output\n2\n```\n": "should print",
    "```python\nimport torchferry\ntorchferry.launch(list.append, [], 1)\n```\n": "WriteBackWarning",
}


@pytest.fixture(scope="module")
def failures_on(request, tmp_path_factory):
    """Runs one start's selected pages in one process, which pays for the imports and the template once."""
    cases = [item.callspec.params for item in request.session.items if "failures_on" in item.fixturenames]

    @functools.cache
    def run(start):
        folder = tmp_path_factory.mktemp("pages")
        pages = [each["page"] for each in cases if each["start"] == start]
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return {
                page: process.submit(run_page, page, TEXTS.get(page, page), folder, start).result() for page in pages
            }

    return run


def marks_for(start, page):
    """A new interpreter takes many seconds to import a trainer, so CI leaves those pages out on the portable start."""
    code = "".join(example.code for example in examples(TEXTS[page]))
    has_trainer = re.search("import lightning|transformers|accelerate", code)
    marks = {"default": [], "fresh": [pytest.mark.soak if has_trainer else pytest.mark.slow]}.get(
        start, [pytest.mark.slow]
    )
    return marks + NEEDS_FSDP2 if "fully_shard(" in code else marks


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("start", "page"),
    [
        *(pytest.param("default", page, id=f"wrong-{message}") for page, message in WRONG.items()),
        *(pytest.param(start, page, marks=marks_for(start, page)) for start in STARTS for page in PAGES),
    ],
)
def test_the_examples_run_and_a_wrong_one_is_caught(failures_on, start, page):
    failures = failures_on(start)
    if page in WRONG:
        assert WRONG[page] in failures[page]
    elif failures[page]:
        pytest.fail(failures[page], pytrace=False)


def test_no_block_is_overlooked_and_few_are_not_run():
    found = [example for text in TEXTS.values() for example in examples(text)]
    assert len(found) == sum(text.count("```py") - text.count("```python title=") for text in TEXTS.values())
    assert sum(bool(example.output) for example in found) == sum(text.count("```output") for text in TEXTS.values())
    not_run = [compile(example.code, "<docs>", "exec") for example in found if not example.runs]
    assert len(not_run) <= len(found) / 10


def test_the_api_reference_lists_every_public_name():
    listed = set(re.findall(r"^### `(\w+)`$", TEXTS["docs/api.md"], re.MULTILINE))
    assert listed == set(torchferry.__all__) - {"__version__"}
