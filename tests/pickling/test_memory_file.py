import os
import random

import pytest

from torchferry._pickling import memory_file


def written(pieces):
    with open(memory_file.anonymous_file(), "rb") as file:
        memory_file.write(file.fileno(), pieces)
        file.seek(0)
        return file.read()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("can_map", [True, False])
def test_pieces_of_any_size_land_at_their_offsets(monkeypatch, seed, can_map):
    monkeypatch.setattr(memory_file, "_BATCH", 20_000)
    if not can_map:
        monkeypatch.setattr(memory_file, "_MADV_POPULATE_WRITE", -1)  # as unknown as the real one is to an old kernel
    chance, pieces, whole = random.Random(seed), [], bytearray()
    for _ in range(300):
        whole += bytes(chance.randrange(64))
        piece = os.urandom(chance.choice([1, 100, 4096, 20_000, 70_001]))
        pieces.append((len(whole), chance.choice([bytes, memoryview])(piece)))
        whole += piece
    assert written(pieces) == whole
