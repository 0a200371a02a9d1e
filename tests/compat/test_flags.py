"""torch's flags, which `_compat.flags` skips in silence where it does not find them."""

import pytest
import torch
import torch._dynamo.config

from tests.support import output_of, run_script
from torchferry._compat import flags


def test_every_flag_is_found():
    newer = ("fp32_precision", "allow_fp16_accumulation") if torch.__version__ < "2.9" else ()
    assert [
        name
        for name in (*flags._FUNCTIONS, *flags._ATTRIBUTES)
        if flags._read(name) is None and not name.endswith(newer)
    ] == []
    assert all(callable(flags._find(setter)) for setter in flags._FUNCTIONS.values())


def test_a_changed_setting_of_the_compiler_is_captured_and_applied():
    config = torch._dynamo.config
    with config.patch(verbose=True):
        captured = flags.capture()
        config.verbose = False
        flags.apply(captured)
        assert config.verbose


@pytest.mark.parametrize("start_cuda", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_a_fork_learns_whether_cuda_had_started(tmp_path, start_cuda):
    source = f"""
        import os, torch
        from torchferry._compat import flags
        if {start_cuda}:
            torch.cuda.init()
        if os.fork() == 0:
            print(flags.cuda_started_before_fork(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(run_script(tmp_path, source, ferry=False)) == f"{start_cuda}\n"
