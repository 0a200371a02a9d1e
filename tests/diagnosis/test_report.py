import html.parser
import inspect
import io
import json
import multiprocessing
import pickle
import threading

import numpy as np
import pytest
import rich.console
import torch
from torch import nn

import torchferry
from tests.diagnosis.things import Holder, running
from tests.native import Engine
from tests.support import output_of, run_script


def coloured(report):
    console = rich.console.Console(file=io.StringIO(), force_terminal=True, color_system="standard", width=300)
    console.print(report)
    return console.file.getvalue()


@pytest.mark.usefixtures("without_forks")
def test_the_whole_message(monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    model = nn.Linear(1, 1)
    model.preview = Holder(engine=Engine())
    with pytest.raises(torchferry.CrossingError) as caught:
        torchferry.launch(lambda model: None, model)
    assert str(caught.value) == inspect.cleandoc(f"""
        1 object cannot be sent to the workers

          model.preview.engine.handle    ctypes pointer    [native-handle]
            It is a pointer to memory that Python does not own, which means nothing in another process. It belongs to `Engine` (tests/native.py:{inspect.getsourcelines(Engine)[1]}).
            fix: put @torchferry.rebuildable on `Engine`, so that each worker builds its own
            or:  model.preview.engine = torchferry.proxy(model.preview.engine)
        """)  # noqa: E501
    assert isinstance(caught.value, pickle.PicklingError)
    assert caught.value.report.problems == torchferry.explain(model, name="model").problems


def test_what_crosses_is_ok():
    report = torchferry.explain([nn.Linear(1, 1), lambda: 1])
    assert (report.ok, report.problems, report.notes) == (True, [], [])
    assert str(report) == "Everything can be sent to the workers"


def test_a_thousand_of_one_shape_are_one_entry():
    rows = lambda count: [Holder(stream=running()) for _ in range(count)]
    report = torchferry.explain(Holder(train=rows(1000), test=rows(50), few=rows(2)), name="job")
    assert [(problem.path, problem.count) for problem in report.problems] == [
        ("job.train[0].stream", 1000),
        ("job.test[0].stream", 50),
        ("job.few[0].stream", 1),
        ("job.few[1].stream", 1),
    ]
    assert report.headline == "1,052 objects cannot be sent to the workers"
    assert "and 999 more like it" in str(report)


def test_the_links_of_a_chain_are_one_shape():
    job = None
    for _ in range(200):
        job = Holder(next=job, stream=running())
    assert sorted(problem.count for problem in torchferry.explain(job).problems) == [1, 199]


def test_notes_say_what_changes(tmp_path):
    (tmp_path / "rows").write_text("a\n")
    model = nn.Linear(1, 1)
    with open(tmp_path / "rows") as model.rows:
        model.lock, model.cached = threading.Lock(), model(torch.ones(1))
        model.engine = torchferry.rebuildable(type("Rebuilt", (Engine,), {}))()
        report = torchferry.explain(model, name="model")
    assert report.ok
    assert {note.path: note.code for note in report.notes} == {
        "model.rows": "reopened",
        "model.lock": "renewed",
        "model.cached": "detached",
        "model.engine": "rebuilt",
    }


def test_the_parts_of_a_queue_are_one_object():
    job = Holder(queue=multiprocessing.get_context("spawn").Queue())
    assert {note.path for note in torchferry.explain(job, name="job").notes} == {"job.queue"}
    with pytest.raises(torchferry.CrossingError) as caught:
        torchferry.dumps(job)
    assert [problem.path for problem in caught.value.report.problems] == ["obj.queue"]


def flattened(sizes):
    return {size.path: size for size in sizes} | {
        path: part for size in sizes for path, part in flattened(size.parts).items()
    }


def test_a_dataset_captured_by_accident_shows_in_the_sizes():
    dataset = Holder(images=np.zeros(4_000_000, np.uint8), names=["x" * 1000 + str(n) for n in range(1000)])
    model = nn.Sequential(nn.Linear(500, 500))
    model.scale = lambda: len(dataset.names)
    optimizer = torch.optim.SGD(model.parameters())
    report = torchferry.explain(Holder(optimizer=optimizer, model=model), name="job")
    sizes = {path: size.bytes for path, size in flattened(report.sizes).items()}
    captured = "job.model.scale.__closure__[0].cell_contents"
    assert sizes["job"] == pytest.approx(6e6, rel=0.02)
    assert sizes["job.model[0].weight"] == pytest.approx(1e6, rel=0.02)
    assert sizes[f"{captured}.images"] == pytest.approx(4e6, rel=0.02)
    assert sizes[f"{captured}.names"] == pytest.approx(1e6, rel=0.02)
    assert "job.optimizer" not in sizes
    assert "SimpleNamespace `dataset`" in str(report)


def test_what_is_held_twice_is_counted_once():
    blob, tensor = bytes(10**6), torch.zeros(250_000)
    [size] = torchferry.explain([blob, blob, tensor, tensor[1:]]).sizes
    assert size.bytes == pytest.approx(2e6, rel=0.02)


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_and_keys_stay_text_in_every_rendering():
    key = "<script>alert(1)</script>[bold red]x[/nothing]:smile:"
    odd = type("<img src=x>[/b]\x1b[2J", (), {})()
    odd.bulk, odd.lock = bytes(10**5), threading.Lock()
    report = torchferry.explain({key: [running(), odd]}, name="<b>[i]")
    path = f"<b>[i][{key!r}][0]"
    assert path in str(report)
    assert path in coloured(report)
    assert "\x1b[1;31m" in coloured(report)
    page = Tags(report._repr_html_())
    assert path in page.text
    assert not page.tags & {"script", "img", "b"}
    assert json.loads(report.to_json())["problems"][0]["path"] == path
    assert "\x1b[2J" not in str(report) + coloured(report) + report._repr_html_() + report.to_json()


class Leaky:
    def __init__(self):
        self.settings = {"token": "hunter2-secret", "pin": 918273, "key": b"raw\x00secret"}

    def __repr__(self):
        return str(self.settings)

    def __hash__(self):
        return 0


class Refuses(Leaky):
    def __getstate__(self):
        raise RuntimeError(f"will not leave {self!r}")


def test_values_are_never_printed():
    job = {Leaky(): running(), "refuses": Refuses(), "password": "hunter2-secret" * 10**4}
    with pytest.raises(torchferry.CrossingError) as caught:
        torchferry.dumps(job)
    report = caught.value.report
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    for rendering in (str(caught.value), repr(report), coloured(report), report._repr_html_(), report.to_json()):
        assert "RuntimeError: will not leave" in rendering
        assert not [secret for secret in ("hunter2", "918273", "secret") if secret in rendering]


def test_json_has_the_whole_record():
    record = json.loads(torchferry.explain([running(), threading.Lock(), bytes(10**5)]).to_json())
    assert record["ok"] is False
    assert set(record["problems"][0]) == {"path", "code", "kind", "reason", "fix", "alternative", "where", "count"}
    assert "obj[1]" in [note["path"] for note in record["notes"]]
    assert record["sizes"][0]["parts"][0] == {"path": "obj[2]", "kind": "bytes", "bytes": 10**5, "parts": []}


@pytest.mark.parametrize("module", [pickle, torchferry])
def test_the_error_itself_crosses(module):
    error = torchferry.CrossingError(torchferry.explain(running()))
    copy = module.loads(module.dumps(error))
    assert (type(copy), copy.report, str(copy)) == (torchferry.CrossingError, error.report, str(error))


def test_the_error_can_be_made_from_text_as_a_loader_does():
    error = torchferry.CrossingError("Caught in a worker")
    assert (str(error), error.report.ok) == ("Caught in a worker", False)


def test_a_payload_that_crosses_imports_none_of_this(tmp_path):
    source = """
        import sys, torchferry
        torchferry.loads(torchferry.dumps([lambda: 1]))
        print(*sorted(name for name in sys.modules if "_diagnosis." in name or name in ("rich", "html", "pickletools")))
    """
    assert output_of(run_script(tmp_path, source, ferry=False)).split() == ["torchferry._diagnosis.report"]
