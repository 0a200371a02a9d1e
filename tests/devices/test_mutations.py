"""Breaks the device code on purpose, one line at a time. The test that covers the line must then fail."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

import torchferry

#: For each test, or test/mechanism: a file of the package, a piece of it, and what takes its place.
MUTATIONS = {
    "each_rank_has_its_own_device_and": ("_launch/devices.py", "device(kind, index) for", "device(kind, 0) for"),
    "device_is_chosen_before": ("_launch/local/rank_main.py", "accelerator.choose(_context.device())", "pass"),
    "used_optimizer_trains_on": (
        "_writeback/placement.py",
        "optimizer.load_state_dict(optimizer.state_dict())",
        "pass",
    ),
    "ddp_moves_a_model": ("_ddp.py", "accelerator.move(module, _context.device())", "pass"),
    "many_tensors_are_private": ("_pickling/storages.py", "device).copy_(storage)", "device)"),
    "rehearsal_on_the_cpu": ("_writeback/placement.py", "any(tensor.is_meta for", "any(False for"),
    "results_reach_the_callers": (
        "_pickling/tensors.py",
        "_HOME.get() or accelerator.current(kind)",
        'torch.device("cpu")',
    ),
    "generator_is_seeded_alike": ("_devices/rng.py", "if accelerator.kind() else", "if False else"),
    "random_state_goes_through": ("_devices/rng.py", "self.state.device if holds else None", "None"),
    "autocast_for_the_device": ("_launch/calls.py", '("cpu", accelerator.kind())', '("cpu",)'),
    "used_the_device_is_not_forked": ("_workers/fork_safety.py", "accelerator.would_spoil_a_fork()", "False"),
    "too_many_ranks": ("_launch/devices.py", "if nprocs > count:", "if False:"),
    "model_visits_the_device": ("_launch/external/in_place.py", "task.set_up()", "pass"),
    "doctor_tries": ("_launch/devices.py", "accelerator.count() else", "False else"),
    "kept_state_stays": ("_launch/regrouping.py", "distributed.use_group(wrapper, replacements[id(old)])", "pass"),
    "uses_only_its_own_device": (
        "_launch/local/rank_main.py",
        "choose(_context.device())",
        "choose(accelerator.current())",
    ),
    "waits_for_a_late_peer": ("_launch/task.py", "accelerator.synchronize(_context.device())", "pass"),
    "returns_while_another_waits": ("_launch/groups.py", "collectives_entered() if is_native()", "x if False"),
    "groups_timeout_is_at_least": ("_launch/groups.py", "timeout=timeout or _USUAL_TIMEOUT", "timeout=None"),
    "open_no_device": ("_pickling/tensors.py", "return first_ranks if", "return None if"),
    "does_not_fit": ("_pickling/storages.py", "except torch.OutOfMemoryError", "except KeyError"),
    "no_backend_for_the_cpu": ("_sending/collectives.py", 'if "cpu" in dist.get_backend_config()', "if True"),
    "slurm_may_show": (
        "_launch/devices.py",
        "return _is_bound_by_slurm() or accelerator.visibility(os.environ) != given",
        "return False",
    ),
    "so_may_torchrun": ("_launch/devices.py", "visibility(os.environ) !=", "visibility(os.environ) =="),
    "visible_devices_may_change": ("_launch/devices.py", " and accelerator.count() else", " else"),
    "drop_in_gets_a_copy": ("_pickling/storages.py", "(storage.cpu(), device)", '(storage.cpu(), torch.device("cpu"))'),
    "lightning_fits_twice": ("_writeback/placement.py", 'if device.type != "meta"', "if device.x"),
    "leaves_the_other_devices": ("_devices/rng.py", "elif accelerator.is_started() or", "elif True or"),
    "accelerates_barrier": ("_launch/local/rank_main.py", "become_rank(never_undone, in_place=False)", "modules"),
    "can_raise_the_groups_timeout": ("_launch/groups.py", "distributed.extend_timeout(timeout)", "pass"),
    "layers_give_the_numbers": ("_graph/writes.py", "if not dispatch.is_unwritten(tensor) or", "if"),
    "replica_has_its_own_device": ("_parallel/program.py", 'self._kwargs["device"] = device', "pass"),
    "outlives_a_replica": ("_parallel/peers.py", "            group.abort()", "            pass"),
    "ctrl_c_ends_a_backward": ("_parallel/passes.py", "multithreading_enabled(False)", "multithreading_enabled(True)"),
    "resnet_keeps/sums without a wait": (
        "_parallel/storage.py",
        "_finish_replicating(Sum([storage], to_all=to_all))",
        "make_whole(storage)",
    ),
    "resnet_keeps/overlap": ("_parallel/gradients.py", "if self._bytes >= copies.BUCKET_BYTES:", "if False:"),
    "resnet_keeps/buckets": ("_parallel/copies.py", "nbytes >= BUCKET_BYTES // 4", "True"),
    "resnet_keeps/accumulation": ("_parallel/gradients.py", "return is_sum and", "return False and"),
    "gpt2_under_autocast/table of positions": ("_parallel/reductions.py", " or _in_the_caller(op)", ""),
    "gpt2_under_autocast/logits stay": ("_parallel/rules.py", "_softmax _log_softmax ", "_softmax "),
    "gpt2_under_autocast/tied weights": ("_parallel/reductions.py", "if precision is torch.bfloat16:", "if False:"),
    "lora_model_keeps/casts": ("_parallel/starts.py", "copies.note_cast(source, result)", "pass"),
    "lora_model_keeps/frozen weights": ("_graph/writes.py", "or not dispatch.mark_unwritten(tensor)", "or True"),
}


def test_each_piece_is_in_its_file():
    package = pathlib.Path(torchferry.__file__).parent
    assert not [test for test, (file, right, _) in MUTATIONS.items() if right not in (package / file).read_text()]


@pytest.mark.soak
@pytest.mark.parametrize("test", MUTATIONS)
def test_a_device_test_fails_when_its_code_is_broken(test, tmp_path):
    file, right, wrong = MUTATIONS[test]
    test = test.partition("/")[0]
    source = shutil.copytree(pathlib.Path(torchferry.__file__).parent, tmp_path / "torchferry") / file
    text = source.read_text()
    [covering] = (
        each for each in pathlib.Path(__file__).parent.glob("*.py") if re.search(f"def .*{test}", each.read_text())
    )
    # By thread, the time limit ends a run that the broken code has left hanging.
    options = ["--exitfirst", "--timeout=40", "--timeout-method=thread", "-k", test]
    command, environment = (
        [sys.executable, "-m", "pytest", *options, covering],
        os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    control = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert control.returncode == pytest.ExitCode.OK, control.stdout
    source.write_text(text.replace(right, wrong))
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    # An error while the tests are collected or set up would show only that the edit has broken the package.
    assert re.search(rf"^FAILED \S*{test}|\+ Timeout \+", done.stdout + done.stderr, re.MULTILINE), done.stdout
