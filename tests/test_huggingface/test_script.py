"""A whole script, in an interpreter of its own."""

import pytest

from tests.cluster.support import ROOT
from tests.support import output_of, run_script

TOP_LEVEL = """
    import pathlib, torchferry

    torchferry.install()  # before accelerate is imported

    import accelerate
    from tests.test_huggingface import parts

    trainer = parts.trainer("ranks", model=parts.t5)  # each rank builds its own, as it runs these lines again

    def run():
        trainer.train()
        return parts.weights(trainer.model)

    if __name__ == "__main__":
        [_, weights] = torchferry.launch(run, nprocs=2, device="cpu")
        parts.assert_same(weights, parts.alone(pathlib.Path(), model=parts.t5).model)
        accelerate.notebook_launcher(lambda: print("ranks:", accelerate.Accelerator().num_processes), num_processes=2)
"""


@pytest.mark.slow
def test_a_trainer_at_the_top_level(tmp_path):
    variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    assert output_of(run_script(tmp_path, TOP_LEVEL, ferry=False, env=variables)).count("ranks: 2") == 2


WITHOUT = """
    import sys, torchferry

    def loaded():
        return [name for name in sys.modules if name.startswith("torchferry.huggingface")]

    print(torchferry.launch(loaded, nprocs=1, device="cpu"), loaded())
"""


@pytest.mark.slow
def test_a_program_without_these_libraries_loads_nothing_for_them(tmp_path):
    assert output_of(run_script(tmp_path, WITHOUT, ferry=False)).strip() == "[[]] []"
