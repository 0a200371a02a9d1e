import gc

import pytest
import torch

from torchferry._compat import storage_memory


@pytest.mark.parametrize("swap", [storage_memory.swap, storage_memory.exchange_pointers])
def test_every_tensor_over_a_storage_follows_it_and_keeps_the_new_memory_alive(swap):
    assert storage_memory.can_swap() and storage_memory.is_known_layout()
    tensor, pool = torch.zeros(4, dtype=torch.uint8), torch.arange(128, dtype=torch.uint8).untyped_storage()
    view, address = tensor[2:], pool.data_ptr()
    swap(old := pool[64:68], tensor.untyped_storage())
    assert old.tolist() == [0] * 4 and tensor.data_ptr() == address + 64
    del pool, old
    gc.collect()
    filler = [torch.zeros(128, dtype=torch.uint8) for _ in range(100)]
    assert view.tolist() == [66, 67] and address not in [each.data_ptr() for each in filler]
