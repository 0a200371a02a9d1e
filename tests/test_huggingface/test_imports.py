"""The hooks of `torchferry run` work whichever library a script imports first."""

import subprocess
import sys

import pytest

FIRST_LINES = [
    "from transformers import TrainingArguments",
    pytest.param("from trl import SFTConfig, SFTTrainer", marks=pytest.mark.slow),
    pytest.param("import peft, torchferry.huggingface", marks=pytest.mark.slow),
    pytest.param("from accelerate import notebook_launcher", marks=pytest.mark.slow),
    pytest.param("from pytorch_lightning.strategies import DDPStrategy; import lightning", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("line", FIRST_LINES)
def test_a_script_may_begin_with_any_import(line, tmp_path):
    command = [sys.executable, "-m", "torchferry", "run", "--nprocs=2", "--device=cpu", "-"]
    done = subprocess.run(command, input=f"{line}\nprint('imported')", cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "imported\n", done.stderr
