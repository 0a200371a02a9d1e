import torch

from torchferry._compat import accelerators


def test_the_kind_does_not_depend_on_the_machine_having_one():
    assert accelerators.built_for() == "cuda" or not torch.backends.cuda.is_built()
    assert accelerators.built_for() != "cpu"


def test_cuda_and_mps_have_the_names_that_are_asked_for():
    assert callable(torch.cuda._is_in_bad_fork) and not accelerators.is_in_bad_fork(torch.cuda)
    assert not accelerators.is_in_bad_fork(None)
    assert accelerators.mps_is_started() is False or torch.backends.mps.is_available()


def test_a_seed_that_is_put_off_shows():
    before = accelerators.pending_seeds(torch.cuda)
    assert before == accelerators.pending_seeds(torch.cuda) and accelerators.pending_seeds(None) is None
    torch.cuda.manual_seed_all(1)
    assert accelerators.pending_seeds(torch.cuda) != before or torch.cuda.is_initialized()


def test_which_tensors_may_share_data():
    assert accelerators.can_share_data(torch.ones(1), torch.ones(2, dtype=torch.int8))
    assert not accelerators.can_share_data(torch.ones(1), torch.ones(1).to_sparse())
