"""Random programs observe the same under `parallel` as on one device. `tests/devices` runs them on an accelerator."""

import pytest
import torch

from tests.parallel import programs


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 5000), marks=pytest.mark.soak)], ids=["quick", "long"]
)
@pytest.mark.timeout(900)
def test_random_programs_observe_what_they_do_on_one_device(seeds):
    assert sum(programs.check(seed, torch.device("cpu"), "cpu") for seed in seeds) > 3 * len(seeds)


def test_the_comparison_notices_other_draws(monkeypatch):
    parallel = programs.torchferry.parallel
    monkeypatch.setattr(
        programs.torchferry, "parallel", lambda model, **options: parallel(model, exact_random=False, **options)
    )
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(50):
            programs.check(seed, torch.device("cpu"), "cpu")
