"""The private parts of the libraries that have adapters are as torchferry expects."""

import contextlib
import copy
import io
import os

import pytest
import torch

from tests.adapters.test_logging import OFFLINE
from tests.support import cross, output_of, run_script
from torchferry._compat import third_party_objects as private

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def test_a_wrapper_gets_a_new_reducer_with_its_hooks():
    def rejoin(_):
        def hook(calls, bucket):
            calls.append(bucket.index())
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done

        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        wrapper.register_comm_hook(calls := [], hook)
        assert wrapper._has_rebuilt_buckets is False
        del wrapper.reducer, wrapper.logger
        wrapper.module = copy.deepcopy(wrapper.module)
        private.join_default_group(wrapper)
        wrapper(torch.ones(1)).backward()
        return calls

    assert cross(None, rejoin) == [0]


def test_the_mapping_of_a_memmap(tmp_path):
    array = pytest.importorskip("numpy").memmap(tmp_path / "data", mode="w+", shape=4)
    assert getattr(array, private.MEMMAP_MAPPING) is array.base


def test_the_internals_of_a_dataset():
    h5py = pytest.importorskip("h5py")
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("data", data=[1])
        assert dataset[0] == 1 and all(hasattr(dataset, name) for name in private.H5PY_INTERNALS)


def test_the_model_and_the_internals_of_a_session(tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    source = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    (path := tmp_path / "model.onnx").write_bytes(model := onnx.parser.parse_model(source).SerializeToString())
    assert private.onnx_model(onnxruntime.InferenceSession(str(path))) == (str(path), None)
    assert private.onnx_model(session := onnxruntime.InferenceSession(model)) == (None, model)
    assert vars(session).keys() - private.onnx_internals(type(session)) == {"_enable_fallback"}


def test_a_renderer_makes_its_context_at_the_first_frame(tmp_path):
    source = """
        import numpy as np, pyrender, trimesh
        from torchferry._compat import third_party_objects as private

        scene, mesh = pyrender.Scene(), pyrender.Mesh.from_trimesh(trimesh.creation.box())
        [primitive] = mesh.primitives
        primitive.material.baseColorTexture = np.zeros((2, 2, 3), "uint8")
        primitive.texcoord_0 = np.zeros((len(primitive.positions), 2))
        scene.add(mesh), scene.add(pyrender.PerspectiveCamera(yfov=1.0))
        parts = primitive, primitive.material.baseColorTexture
        assert not any(map(private.unbound_attributes, parts))

        renderer = pyrender.OffscreenRenderer(4, 4)
        assert all(hasattr(renderer, name) for name in private.RENDERER_INTERNALS)
        renderer.delete()
        assert private.is_deleted_renderer(renderer)
        private.NoContextYet(renderer)
        print(renderer.render(scene)[1].shape)
        for part in parts:
            assert (unbound := private.unbound_attributes(part)) and unbound.keys() <= vars(part).keys()
            vars(part).update(unbound)
            assert not private.unbound_attributes(part)
    """
    assert output_of(run_script(tmp_path, source, ferry=False, env={"PYOPENGL_PLATFORM": "egl"})) == "(4, 4)\n"


def test_the_core_and_the_exceptions_of_loguru():
    logger, error = pytest.importorskip("loguru").logger, KeyError()
    handler = logger.add(lambda message: None)
    try:
        assert handler in private.loguru_core().handlers
    finally:
        logger.remove(handler)
    record = private.loguru_exception(error, None)
    assert (record.type, record.value, record.traceback) == (KeyError, error, None)


def test_the_stream_of_a_bar(monkeypatch):
    tqdm = pytest.importorskip("tqdm").tqdm
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    with tqdm(file=(stream := io.StringIO())) as bar:
        assert private.stream_of_bar(bar) is stream


def test_an_event_reaches_the_file_of_a_closed_writer(tmp_path):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")
    with tensorboard.SummaryWriter(tmp_path) as writer:
        writer.close()
        private.add_event(writer, tensorboard.writer.Event(file_version="marked").SerializeToString())
    assert any(b"marked" in path.read_bytes() for path in tmp_path.iterdir())


def test_the_runs_of_mlflow_and_wandb(tmp_path):
    source = """
        import os, mlflow, wandb
        from torchferry._compat import third_party_objects as private

        mlflow.set_tracking_uri(f"file://{os.getcwd()}/runs")
        with mlflow.start_run() as active, wandb.init() as run:
            private.attach_wandb_run(run)
            print(private.mlflow_run_stack() == [active], getattr(run, private.WANDB_ID) == run.id)
            print(set(run.__getstate__()) == set(private.WANDB_STATE))
    """
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CONFIG_", "CACHE_", "DATA_")}
    assert output_of(run_script(tmp_path, source, ferry=False, env=OFFLINE | folders)).split() == ["True"] * 3


def test_a_trial_suggests_and_records_the_agreed_value():
    import optuna

    trial, drawn = optuna.create_study().ask(), []
    with contextlib.ExitStack() as undo:
        private.intercept_suggestions(trial, lambda name, draw: drawn.append(name) or 2.0, undo)
        assert trial.suggest_categorical("optimizer", ["sgd", "adam", "lion"]) == "lion"
    assert trial.suggest_int("layers", 7, 7) == 7
    assert (trial.params, drawn) == ({"optimizer": "lion", "layers": 7}, ["optimizer"])


def test_openblas_stops_its_threads_and_still_computes():
    import numpy
    import threadpoolctl

    [pool, *_] = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
    square = numpy.ones((600, 600))
    with threadpoolctl.threadpool_limits(2, "blas"):
        square @ square
        running = len(os.listdir("/proc/self/task"))
        private.stop_openblas_threads(pool.dynlib)
        assert len(os.listdir("/proc/self/task")) < running
        assert (square @ square)[0, 0] == 600
