"""torch's flags, which `_compat.flags` skips in silence where it does not find them."""

import sys

import torch
import torch._dynamo.config
import torch._inductor.config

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


def test_a_nested_setting_is_captured_under_its_whole_name_and_for_its_own_module_alone():
    with torch._inductor.config.patch({"triton.cudagraphs": True}), torch._dynamo.config.patch(verbose=True):
        captured = flags.capture()
    assert captured["torch._inductor.config"]["triton.cudagraphs"] is True
    assert "verbose" not in captured["torch._inductor.config"]


def test_the_modules_that_seeding_goes_through_exist():
    assert set(flags.SEEDING_STACK) <= sys.modules.keys()
