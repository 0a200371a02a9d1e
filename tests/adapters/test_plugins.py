import pytest

from tests.support import output_of, run_script

pytestmark = pytest.mark.usefixtures("fork_and_template")

LIBRARY = """
class World:
    def __init__(self, size):
        self.size, self.steps = size, (step for step in range(size))

class Maze(World):
    pass

class Robot:
    pass

class Camera:
    pass
"""

ADAPTERS = """
def reduce_world(world):
    return type(world), (world.size,)

def reduce_camera(camera):
    return 1 / 0
"""

SCRIPT = """
import sys, warnings
import pytest
import torchferry
from simulator import Camera, Maze, Robot, World

def loaded():
    return sorted(name for name in sys.modules if name.endswith("_ferry"))

def step(world):
    return next(world.steps), loaded(), world

if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        print(torchferry.loads(torchferry.dumps([1])), loaded())
    print(["is named 'label'" in str(warning.message) for warning in caught])
    print(torchferry.launch(loaded, device="cpu"), loaded())
    [(first, in_rank, back)] = torchferry.launch(step, Maze(3), device="cpu")
    print(first, in_rank, type(back).__name__, list(back.steps), loaded())
    for problem in torchferry.explain([Robot(), World(1), Camera()]).problems:
        print(problem.path, problem.code, problem.reason)
    torchferry.register(Robot, lambda robot: (str, ("mine",)))
    print(torchferry.loads(torchferry.dumps(Robot())))
"""


def install(folder, name, entry_points):
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("\n".join(["[torchferry.adapters]", *entry_points]))


@pytest.mark.usefixtures("without_forks")
def test_plugins_load_when_needed_and_fail_alone(tmp_path):
    (tmp_path / "simulator.py").write_text(LIBRARY)
    (tmp_path / "simulator_ferry.py").write_text(ADAPTERS)
    (tmp_path / "robot_ferry.py").write_text("raise ImportError('no robots here')")
    world, camera = "simulator.World = simulator_ferry:reduce_world", "simulator.Camera = simulator_ferry:reduce_camera"
    install(tmp_path, "simulator", [world, camera])
    install(tmp_path, "robots", ["simulator.Robot = robot_ferry:reduce_robot", "label = robot_ferry"])
    assert output_of(run_script(tmp_path, SCRIPT, ferry=False)).splitlines() == [
        "[1] []",
        "[True]",
        "[[]] []",
        "0 [] Maze [0, 1, 2] ['simulator_ferry']",
        "obj[0] unsupported Its adapter, robot_ferry:reduce_robot from robots, failed with ImportError: no robots here",
        "obj[2] unsupported Its adapter, simulator_ferry:reduce_camera from simulator, "
        "failed with ZeroDivisionError: division by zero",
        "mine",
    ]
