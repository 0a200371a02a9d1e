"""The strategy in new interpreters: under torchrun, and on the portable start."""

import textwrap

import pytest
import torch
from torch.testing import assert_close

from tests.cluster.support import ROOT, torchrun
from tests.lightning.parts import Line, rows, trainer

ON_A_CLUSTER = """
    import sys, torch, torchferry.lightning
    torchferry.install()
    assert "lightning" not in sys.modules
    import lightning as L
    from torch.testing import assert_close
    from torch.utils.data import DataLoader
    from tests.lightning.parts import Line, rows, trainer

    class Odd(DataLoader):
        def __init__(self, size):
            super().__init__(rows().dataset, batch_size=size)

    alone = Line()
    for _ in range(2):
        optimizer = alone.configure_optimizers()
        for batch in Odd(4):
            optimizer.zero_grad()
            (alone(batch) - 1).square().mean().backward()
            optimizer.step()

    class Looking(L.Callback):
        def on_train_start(self, trainer, model):
            with torch.device("meta"):
                assert torchferry.device() == model.device
            assert torch.get_num_threads() == torchferry._workers.threads.threads_for(2)

    fitter, model = trainer(callbacks=[Looking()]), Line()
    fitter.fit(model, Odd(2))
    fitter.fit_loop.max_epochs = 2
    fitter.fit(model, Odd(2))
    fitter.save_checkpoint("whole.ckpt")
    assert_close(Line.load_from_checkpoint("whole.ckpt").state_dict(), alone.state_dict())
    assert_close(fitter.predict(model, Odd(3)), [alone(batch) for batch in Odd(3)])
    assert torchferry.launch(torchferry.rank) == [0, 1]

    assert isinstance(trainer(strategy="ddp_spawn").strategy, torchferry.lightning.FerryStrategy)

    try:
        trainer(3)
    except ValueError as error:
        assert "Pass devices=2" in str(error)
    else:
        raise AssertionError("three devices were accepted")

    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ferry")
    fabric.launch()
    [[first, _]] = [list(fabric.setup_dataloaders(Odd(2)))]
    assert_close(fabric.all_gather(first).flatten(0, 1), rows().dataset[:4])
    print(f"rank {torchferry.rank()} is done", flush=True)
"""


@pytest.mark.slow
def test_under_torchrun_the_ranks_work_in_place(tmp_path):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(ON_A_CLUSTER))
    [(code, output)] = torchrun(script, nodes=1, ranks=2, env={"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"})
    assert code == 0 and output.count(" is done") == 2, output


@pytest.mark.slow
def test_on_the_portable_start(monkeypatch):
    monkeypatch.setenv("TORCHFERRY_START", "fresh")
    model = Line()
    model.forward = lambda batch: model.line(batch).tanh()
    alone = Line()
    alone.forward = lambda batch: alone.line(batch).tanh()
    trainer().fit(model, rows())
    trainer(1).fit(alone, rows(1))
    assert_close(model(torch.ones(3)), alone(torch.ones(3)))
