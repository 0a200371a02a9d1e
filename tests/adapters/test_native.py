"""ctypes, pyrender, OpenCV and ONNX Runtime."""

import ctypes
import ctypes.util
import gc
import os
import shutil
import types

import cv2
import numpy as np
import pytest
import torch

import torchferry
from tests import native
from tests.support import cross, cross_twice, output_of, run_script
from torchferry._adapters.third_party import onnx_sessions
from torchferry._compat import raw_memory

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime

pytestmark = pytest.mark.usefixtures("fork_and_template")

Each = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)
IMAGE = cv2.blur(np.random.default_rng(0).integers(0, 255, (96, 96), "uint8"), (3, 3))


class Series(ctypes.Structure):
    _fields_ = [
        ("count", ctypes.c_int),
        ("values", ctypes.POINTER(ctypes.c_double)),
        ("name", ctypes.c_char_p),
        ("each", Each),
    ]


def codes(obj):
    return [problem.code for problem in torchferry.explain(obj).problems]


def copy_of(obj):
    return torchferry.loads(torchferry.dumps(obj))


def model(operator):
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 8]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node(operator, ["x"], ["y"])], "model", [x], [y])
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])


def session_of(source, options=None):
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def infer(session):
    return session.run(None, {"x": np.full((1, 8), -2, "float32")})[0][0, 0]


def test_used_native_objects_cross_twice_and_come_back(start):
    library = ctypes.CDLL(native.library_path())
    library.series_sum.argtypes, library.series_sum.restype = [ctypes.POINTER(Series)], ctypes.c_double
    values = (ctypes.c_double * 3)(1, 2, 3)
    held = types.SimpleNamespace(
        total=library.series_sum,
        library=library,
        values=values,
        series=Series(3, values, b"name", Each(lambda x: x * 10)),
        clahe=cv2.createCLAHE(3.0, (2, 2)),
        session=session_of(model("Neg").SerializeToString()),
    )

    def probe(held):
        held.values[0] = 5
        total = held.total(ctypes.byref(held.series))
        return total, held.total is held.library.series_sum, held.clahe.apply(IMAGE).sum(), infer(held.session)

    expected = probe(held)
    values[0] = 0
    assert expected[:2] == (100, True)
    assert cross_twice(held, probe) == expected
    if start == "template":
        assert probe(cross(held, lambda held: held)) == expected
    assert values[0] == 0


def test_functions_keep_their_signatures_and_checks():
    libc = ctypes.CDLL(ctypes.util.find_library("c"), use_errno=True)
    libc.close.errcheck = lambda result, function, arguments: (result, ctypes.get_errno())
    library = ctypes.CDLL(native.library_path())
    library.apply.argtypes, library.apply.restype = [Each, ctypes.c_double], ctypes.c_double
    named = Each(("twice", library), ((1, "x", 4.0),))
    length = ctypes.cast(libc.strlen, ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_char_p))

    def probe(parts):
        close, apply, named, callback, length, null, api = parts
        own = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(abs)
        return (
            close(-1),
            apply(own, -1),
            apply(callback, 1),
            named(),
            length(b"ab"),
            bool(null),
            api is ctypes.pythonapi,
        )

    parts = libc.close, library.apply, named, Each(lambda x: x + 7), length, Each(), ctypes.pythonapi
    assert cross_twice(parts, probe) == probe(parts) == ((-1, 9), 1, 8, 8, 2, False, True)


def test_a_library_is_found_after_a_chdir_and_refused_once_replaced(tmp_path, monkeypatch, without_forks):
    monkeypatch.chdir(tmp_path)
    shutil.copy(native.library_path(), "libmoved.so")
    library = ctypes.CDLL("./libmoved.so")
    library.twice.restype = ctypes.c_double
    monkeypatch.chdir(tmp_path.parent)
    assert cross(library, lambda library: library.twice(ctypes.c_double(2))) == 4
    os.replace(shutil.copy(native.library_path(), tmp_path / "new"), tmp_path / "libmoved.so")
    assert codes(library) == ["file-changed"]


def test_pointers_and_views_follow_their_memory():
    array, tensor, buffer = np.arange(4.0), torch.arange(4.0), bytearray(8)
    grid = ((ctypes.c_int * 2) * 2)()
    held = types.SimpleNamespace(
        into_array=array[1:].ctypes.data_as(ctypes.POINTER(ctypes.c_double)),
        into_tensor=ctypes.c_void_p(tensor.data_ptr() + 8),
        into_grid=ctypes.cast(ctypes.byref(grid, 12), ctypes.POINTER(ctypes.c_int)),
        over_buffer=ctypes.c_uint8.from_buffer(buffer, 3),
        row=grid[1],
        array=array,
        tensor=tensor,
        buffer=buffer,
        grid=grid,
    )

    def probe(held):
        held.array[1], held.tensor[2], held.buffer[3], held.grid[1][1] = 11, 12, 13, 14
        in_tensor = ctypes.c_float.from_address(held.into_tensor.value).value
        return held.into_array[0], in_tensor, held.over_buffer.value, held.into_grid[0], held.row[1]

    assert cross_twice(held, probe) == (11, 12, 13, 14, 14)
    assert (array[1], tensor[2], buffer[3], grid[1][1]) == (1, 2, 0, 0)


def test_what_a_pointer_alone_holds_stays_alive():
    class Node(ctypes.Structure):
        pass

    Node._fields_ = [("value", ctypes.c_int), ("next", ctypes.POINTER(Node))]
    first, second = Node(1), Node(2)
    first.next, second.next = ctypes.pointer(second), ctypes.pointer(first)
    words = (ctypes.c_char_p * 3)(b"one", b"two")

    def probe(parts):
        node, words, wide, boxed, null = parts
        gc.collect()
        ring = ctypes.addressof(node.next[0].next[0]) == ctypes.addressof(node)
        return node.next[0].value, ring, list(words), wide.value, boxed.value, null.value

    parts = first, words, ctypes.c_wchar_p("één"), ctypes.py_object([1]), ctypes.c_void_p()
    assert cross_twice(parts, probe) == (2, True, [b"one", b"two", None], "één", [1], None)


def test_declared_types_keep_their_layout():
    class Header(ctypes.BigEndianStructure):
        _fields_ = [("size", ctypes.c_int), ("pair", ctypes.c_short * 2), ("flags", ctypes.c_uint, 3)]

    def probe(parts):
        header, pointers, checked, move = parts
        fields = header.size, list(header.pair), header.flags
        return fields, ctypes.c_double.from_address(pointers.table[1]).value, checked._dtype_, move is ctypes.memmove

    rows = [np.zeros(1), np.ones(1)]
    pointers = types.SimpleNamespace(rows=rows, table=(ctypes.c_void_p * 2)(*(row.ctypes.data for row in rows)))
    parts = Header(1, (2, 3), 5), pointers, np.ctypeslib.ndpointer("float32"), ctypes.memmove
    assert cross(parts, probe) == ((1, [2, 3], 5), 1, "float32", True)


def test_an_address_is_never_copied():
    engine = native.Engine()
    address = ctypes.cast(engine.handle, ctypes.c_void_p).value
    inside = Series(values=ctypes.cast(address, ctypes.POINTER(ctypes.c_double)))
    for pointer in (engine.handle, ctypes.c_void_p(address), ctypes.c_char_p(address), inside, Each(address)):
        assert codes(pointer) == ["native-handle"]


def test_memory_is_read_only_where_it_is_mapped():
    value = ctypes.c_uint8(7)
    assert raw_memory.read(ctypes.addressof(value), 1) == b"\7"
    assert raw_memory.read(8, 1) is raw_memory.read(-1, 1) is raw_memory.read(1 << 70, 1) is None


@pytest.mark.needs("opengl")
def test_a_renderer_draws_a_used_scene_everywhere_and_the_parents_survives(tmp_path):
    source = """
        import gc, os, numpy as np, pyrender, torch, torchferry, trimesh

        def draw(parts):
            return int((parts[0].render(parts[1])[1] > 0).sum())

        def in_rank(parts):
            loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: draw(parts),
                                                 multiprocessing_context=torchferry.get_context())
            return draw(parts), *loader, parts

        scene, pose = pyrender.Scene(), np.eye(4)
        pose[2, 3] = 3
        mesh = pyrender.Mesh.from_trimesh(trimesh.creation.box())
        mesh.primitives[0].material.baseColorTexture = np.zeros((2, 2, 3), "uint8")
        mesh.primitives[0].texcoord_0 = np.zeros((len(mesh.primitives[0].positions), 2))
        scene.add(mesh)
        scene.add(pyrender.PerspectiveCamera(yfov=1.0), pose=pose)
        parts = pyrender.OffscreenRenderer(24, 16), scene
        pixels = draw(parts)
        [(rank, worker, returned)] = torchferry.launch(in_rank, parts, nprocs=1, device="cpu")
        del returned
        gc.collect()
        print(pixels > 0, rank == worker == draw(parts) == pixels)
    """
    done = run_script(tmp_path, source, ferry=False, env={"PYOPENGL_PLATFORM": "egl"})
    assert output_of(done) == "True True\n"


def points(detector):
    return [(point.pt, point.size, point.response) for point in detector.detect(IMAGE)]


def matches(matcher):
    descriptors = IMAGE[:12, :32].copy()
    return [(match.trainIdx, match.distance) for match in matcher.match(descriptors[:8], descriptors[8:])]


def blob_detector():
    options = cv2.SimpleBlobDetector_Params()
    options.minArea, options.filterByConvexity = 2, False
    return cv2.SimpleBlobDetector_create(options)


def kalman_filter():
    tracker = cv2.KalmanFilter(2, 1)
    tracker.measurementMatrix = np.ones((1, 2), "float32")
    tracker.predict()
    tracker.correct(np.array([[3]], "float32"))
    return tracker


MARKERS = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_5X5_50)
MARKER = np.pad(cv2.aruco.generateImageMarker(MARKERS, 7, 70), 20, constant_values=255)
SHIFTED = np.roll(IMAGE, -2, 1)
ALGORITHMS = {
    "orb": (lambda: cv2.ORB_create(20, edgeThreshold=5, patchSize=9), points),
    "sift": (
        lambda: cv2.SIFT_create(9, 4, 0.01, 10, 1.2, cv2.CV_8U),
        lambda sift: (points(sift), sift.detectAndCompute(IMAGE, None)[1].dtype),
    ),
    "precise-sift": (lambda: cv2.SIFT_create(9, enable_precise_upscale=True), points),
    "fast": (lambda: cv2.FastFeatureDetector_create(25, False), points),
    "corners": (lambda: cv2.GFTTDetector_create(7, useHarrisDetector=True), points),
    "mser": (lambda: cv2.MSER_create(2, 5), lambda mser: (mser.getDelta(), mser.getMinArea())),
    "blobs": (blob_detector, points),
    "stereo": (lambda: cv2.StereoSGBM_create(0, 16, 5, P1=9), lambda stereo: stereo.compute(IMAGE, SHIFTED).tolist()),
    "flow": (lambda: cv2.DISOpticalFlow_create(2), lambda flow: flow.calc(IMAGE, SHIFTED, None).tolist()),
    "background": (lambda: cv2.createBackgroundSubtractorMOG2(9, 4, False), lambda mog: mog.apply(IMAGE).tolist()),
    "hamming": (lambda: cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True), matches),
    "hamming2": (lambda: cv2.BFMatcher(cv2.NORM_HAMMING2), matches),
    "l1": (lambda: cv2.BFMatcher(cv2.NORM_L1), matches),
    "l2": (cv2.BFMatcher, matches),
    "flann": (
        lambda: cv2.FlannBasedMatcher({"algorithm": 0}, {}),
        lambda flann: flann.match(*[IMAGE / np.float32(1)] * 2)[5].trainIdx,
    ),
    "kalman": (kalman_filter, lambda tracker: tracker.predict().tolist()),
    "markers": (lambda: cv2.aruco.ArucoDetector(MARKERS), lambda detector: detector.detectMarkers(MARKER)[1].tolist()),
    "keypoint": (lambda: cv2.KeyPoint(1, 2, 3, 4, 5, 6, 7), lambda point: (point.pt, point.size, point.class_id)),
    "matrix": (lambda: cv2.UMat(IMAGE), lambda matrix: matrix.get().tolist()),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_opencv_algorithm_gives_the_same_result(name):
    make, use = ALGORITHMS[name]
    original = make()
    assert use(copy_of(original)) == use(original) != []


@pytest.mark.parametrize("make", [cv2.createBackgroundSubtractorMOG2, cv2.createBackgroundSubtractorKNN])
def test_a_learnt_background_is_not_forgotten_in_silence(make):
    subtractor = make()
    assert codes(subtractor) == ([] if make is cv2.createBackgroundSubtractorMOG2 else ["native-handle"])
    subtractor.apply(IMAGE)
    assert codes(subtractor) == ["native-handle"]


def test_an_open_video_is_refused_with_a_fix_that_works(tmp_path):
    path = str(tmp_path / "clip.avi")
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 5, IMAGE.shape, False)
    assert codes(writer) == ["open-for-writing"]
    cross(torchferry.proxy(writer), lambda writer: writer.write(IMAGE))
    writer.release()
    assert codes(cv2.VideoCapture(path)) == ["native-handle"]
    assert cross(torchferry.per_process(lambda: cv2.VideoCapture(path)), lambda video: video.read()[0])


def test_a_session_keeps_its_options_and_leaves_the_parents_files_alone(tmp_path):
    onnx.save(model("Neg"), tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = session_of(tmp_path / "model.onnx", options)
    session.label = "mine"
    written = (tmp_path / "optimized.onnx").stat().st_mtime_ns

    def probe(parts):
        session, inputs = parts
        level = session.get_session_options().graph_optimization_level
        return infer(session), int(level), session.label, inputs[0].name

    assert cross_twice((session, session.get_inputs()), probe) == (2, 1, "mine", "x")
    assert (tmp_path / "optimized.onnx").stat().st_mtime_ns == written


def test_a_session_whose_model_was_written_over_is_refused(tmp_path):
    onnx.save(model("Neg"), path := tmp_path / "model.onnx")
    session = session_of(path)
    assert codes(session) == []
    onnx.save(model("Relu"), path)
    assert codes(session) == ["file-changed"]
    path.unlink()
    assert codes(session) == ["file-changed"]


def test_gpu_providers_follow_the_rank():
    cpu = ("CPUExecutionProvider", {})
    providers = [("CUDAExecutionProvider", {"device_id": "0", "user_compute_stream": "94", "use_tf32": "0"}), cpu]
    moved = ("CUDAExecutionProvider", {"device_id": "3", "use_tf32": "0"})
    assert onnx_sessions.on_device(providers, "cuda:3") == [moved, cpu]
    assert onnx_sessions.on_device(providers, "cpu") == [cpu]
