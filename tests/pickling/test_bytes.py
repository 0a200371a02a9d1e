import pickle
import subprocess
import sys

import pytest
import torch

import torchferry
from tests.support import output_of, run_script


def test_bytes_open_in_another_program_without_touching_its_main(tmp_path):
    source = """
        import sys, torchferry
        GAIN = 3
        class Scale:
            def __call__(self, x):
                return GAIN * x
        if __name__ == "__main__":
            open("data", "wb").write(torchferry.dumps(Scale()))
            assert "torch" not in sys.modules
    """
    output_of(run_script(tmp_path, source, ferry=False))
    reader = "import torchferry; GAIN = 0; print(torchferry.loads(open('data', 'rb').read())(2), GAIN)"
    assert subprocess.check_output([sys.executable, "-c", reader], cwd=tmp_path, text=True) == "6 0\n"


def test_a_shared_tensor_is_copied_and_the_bytes_are_not_written_to():
    tensor = torch.zeros(1 << 19).share_memory_()
    data = bytearray(torchferry.dumps([tensor, tensor.numpy()]))
    torchferry.loads(data)[0].add_(1)
    assert torchferry.loads(data)[0].sum() == tensor.sum() == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data.replace(torchferry.__version__.encode(), b"0.0.0", 1), "made by torchferry 0.0.0 on"),
        (lambda data: data[:-1], "not whole"),
        (lambda data: pickle.dumps(1), "not made by torchferry.dumps"),
        (lambda data: b"", "not made by torchferry.dumps"),
    ],
)
def test_other_bytes_are_refused(spoil, message):
    with pytest.raises(pickle.UnpicklingError, match=message):
        torchferry.loads(spoil(torchferry.dumps([1, 2, 3])))
