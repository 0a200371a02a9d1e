import ctypes
import errno
import os
import random

import pytest

from torchferry._pickling import memory_file
from torchferry._util import pages


def written(pieces):
    with open(memory_file.anonymous_file(), "rb") as file:
        memory_file.write(file.fileno(), pieces)
        return memory_file.map_private(file.fileno())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("unknown", [(), ("_COLLAPSE",), ("_COLLAPSE", "_POPULATE_WRITE")])
def test_pieces_of_any_size_land_at_their_offsets(monkeypatch, seed, unknown):
    for advice in unknown:
        monkeypatch.setattr(pages, advice, -1)  # as unknown as the real one is to an old kernel
    chance, pieces, whole = random.Random(seed), [], bytearray()
    for _ in range(300):
        whole += bytes(chance.randrange(64))
        piece = os.urandom(chance.choice([1, 100, 4096, 20_000, 70_001] * 20 + [2 << 20, 4 << 20, 5_000_001]))
        pieces.append((len(whole), chance.choice([bytes, memoryview])(piece)))
        whole += piece
    assert written(pieces) == whole and len(whole) > 16 << 20


@pytest.mark.parametrize("refusal", [errno.EPERM, errno.ENOSYS])
def test_a_temporary_file_serves_where_a_sandbox_refuses_one_in_memory(monkeypatch, refusal):
    def refuse(*_):
        ctypes.set_errno(refusal)
        return -1

    monkeypatch.setattr(memory_file, "_memfd_create", refuse)
    assert written([(0, b"weights")]) == b"weights"
