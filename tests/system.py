"""What some tests need from the operating system. `python -m tests.system` installs what is missing, where it may."""

import ctypes.util
import dataclasses
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable


def _succeeds(*command, text=""):
    try:
        return subprocess.run(command, input=text, text=True, capture_output=True).returncode == 0
    except OSError:
        return False


def _has_compiler():
    return _succeeds("cc", "-E", "-x", "c", "-", text="#include <unistd.h>\n")


def _has_cpp_compiler():
    return _succeeds("g++", "-E", "-x", "c++", "-", text="#include <vector>\n")


def _has_opengl():
    return all(map(ctypes.util.find_library, ("EGL", "EGL_mesa", "GL", "GLU")))


def _has_slurm():
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    return all(shutil.which(name, path=path) for name in ("munged", "mungekey", "slurmctld", "slurmd", "srun", "ss"))


def _has_namespaces():
    return _succeeds("unshare", "--net", "--uts", "ip", "link", "add", "one", "type", "veth", "peer", "other")


@dataclasses.dataclass(frozen=True)
class Need:
    title: str
    is_met: Callable[[], bool]
    debian_packages: str


NEEDS = {
    "compiler": Need("a C compiler", _has_compiler, "gcc libc6-dev"),
    "c++": Need("a C++ compiler", _has_cpp_compiler, "g++"),
    "opengl": Need("Mesa's OpenGL", _has_opengl, "libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglu1-mesa"),
    "namespaces": Need("iproute2, and the right to make network namespaces", _has_namespaces, "iproute2"),
    "slurm": Need("Slurm", _has_slurm, "iproute2 munge slurm-client slurmctld slurmd"),
}
_INSTALL = "apt-get install --no-install-recommends"


def _advice(needs):
    titles, packages = ", ".join(need.title for need in needs), " ".join(need.debian_packages for need in needs)
    return f"{titles}. On Debian or Ubuntu, run: sudo apt-get update && sudo {_INSTALL} {packages}"


@functools.cache
def reason_to_skip(name):
    """Why a test that needs `NEEDS[name]` cannot run here, or None if it can."""
    if not NEEDS[name].is_met():
        return f"needs {_advice([NEEDS[name]])}"
    if name == "slurm" and not _succeeds("bash", "-c", """[[ $(getent ahostsv4 "$(hostname)") == 127.* ]]"""):
        return "Slurm would listen beyond loopback. Give this machine's name a loopback address in /etc/hosts."
    return None


def may_install():
    """Slurm's packages may enable system services, so on a user's own machine they are installed only on request."""
    return os.environ.get("TORCHFERRY_TESTS_INSTALL", str(int(bool(os.environ.get("CI")) or os.geteuid() == 0))) == "1"


def _install(needs):
    if not shutil.which("apt-get") or not may_install():
        return
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    if sudo and not _succeeds(*sudo, "true"):
        return
    packages = [package for need in needs for package in need.debian_packages.split()]
    print("Installing with apt-get:", *packages, file=sys.stderr)
    for command in (["apt-get", "update"], [*_INSTALL.split(), *packages]):
        # A failure is not fatal: apt-get has said why, and most tests need none of these packages.
        subprocess.run([*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *command, "-qq"], stdout=subprocess.DEVNULL)


def _missing():
    return [need for need in NEEDS.values() if not need.is_met()]


if __name__ == "__main__":
    if missing := _missing():
        _install(missing)
    if missing := _missing():
        print(f"Some tests will be skipped, because they need {_advice(missing)}", file=sys.stderr)
