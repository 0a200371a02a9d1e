"""A user's program. mypy must give each error that a comment ignores, and no other.

test_typing.py checks it without torch, which is quick. scripts/lint checks it with torch.
"""

from typing import Any

from torch.utils.data import DataLoader

import torchferry
from torchferry.testing import assert_crosses


class OwnLoader(DataLoader[int]):
    def describe(self) -> str:
        return "own"


def evaluate(loader: DataLoader[int]) -> None: ...


def describe(loader: OwnLoader) -> None: ...


def train(steps: int, name: str) -> float:
    return 0.0


def names() -> None:
    torchferry.lanch(train)  # type: ignore[attr-defined]
    torchferry.rank().upper()  # type: ignore[attr-defined]
    raise torchferry.Refusal("unsupported", "It is a test.", "leave it out")


def launches() -> list[float]:
    torchferry.launch(train, 3, "name", nprocs="two")  # type: ignore[arg-type]
    torchferry.launch(train, "name", 3)  # type: ignore[arg-type]
    torchferry.launch(train, 3)  # type: ignore[arg-type]
    return torchferry.launch(train, 3, "name", nprocs=2)


def shares(loader: DataLoader[int], own: OwnLoader, batches: list[str]) -> None:
    share = torchferry.shard(loader)
    share.set_epoch(1)
    share.set_epoch("1")  # type: ignore[arg-type]
    state: dict[str, Any] = share.state_dict()
    share.load_state_dict(state)
    share.load_state_dict(3)  # type: ignore[arg-type]
    for batch in share:
        print(batch, len(share) + 1, share.dataset)
    evaluate(share)
    loader = torchferry.shard(loader)
    describe(torchferry.shard(own))
    torchferry.shard(own).describe()
    torchferry.shard(batches).set_epoch(1)
    for text in torchferry.shard(batches):
        torchferry.to_device(text).misspelt()  # type: ignore[attr-defined]
    torchferry.shard(loader, uneven="even")  # type: ignore[arg-type]


def reports() -> list[torchferry.Entry]:
    assert_crosses("text").misspelt()  # type: ignore[attr-defined]
    return torchferry.explain(train).problems
