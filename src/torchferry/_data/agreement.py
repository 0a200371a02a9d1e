"""What the ranks tell each other while they iterate.

It all goes through the process group's store. A collective would hang when only some ranks iterate, could be matched
with one of the user's own, and would need a tensor on the device.
"""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch.distributed as dist

from torchferry._data.batch_sampler import ShardSpec
from torchferry._util.user_warnings import warn

#: Seconds to wait for a rank that may never come. The batches are right either way, but only if that rank comes in time
#: does a second run get the same order.
_BRIEF_WAIT = 2.0
#: Seconds after which a rank that has not begun a pass is taken not to be coming.
_ABSENT_AFTER = 10.0
_READING, _ENDED, _AWAY = "reading", "ended", "away"


def poll(ready: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 1e-4
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return True


class StoreChannel:
    """The keys in the store under which the ranks talk about one share.

    No rank knows the others' objects. So ranks match their shares by `kind`, and by how many of that kind they began
    before. That count is `number`.
    """

    def __init__(self, store: Any, kind: str, spec: ShardSpec) -> None:
        # The prefix is short, since a file store appends the whole key at each step of a stream.
        self._store = dist.PrefixStore(f"ferry/{kind}/{spec.world_size}", store)
        self._spec = spec
        self._me = f"{dist.get_rank()}/{spec.rank}"
        self._timeout = store.timeout.total_seconds()
        self._whole_passes = 0
        self.number = self._store.add(f"shares/{self._me}", 0)
        peek = f"peek/{self._me}"
        if not (self._store.check([peek]) and self._store.get(peek) == b"1" and self.peeked_alone("share")):
            self.number = self._count("shares")
        self.note_peek(False)

    def _count(self, name: str) -> int:
        """Returns 1 at this rank's first call with this name, then 2, and so on."""
        return self._store.add(f"{name}/{self._me}", 1)

    def note_peek(self, only_peeked: bool) -> None:
        """Records whether this share has yielded no more than one batch so far, as in `next(iter(share))`."""
        self._store.set(f"peek/{self._me}", str(int(only_peeked)))

    def peeked_alone(self, what: object) -> bool:
        """Whether some rank did not peek at one batch as this one did. The peek must then not use up an order.

        The ranks that peeked wait here. All of them take the first verdict, so being late cannot put one out of step.
        """
        name = f"peeks/{self.number}/{what}"
        name += f"/{self._count(name)}"
        self._store.add(name, 1)
        everyone = poll(lambda: self._store.add(name, 0) >= self._spec.world_size, _BRIEF_WAIT)
        return not self._first_value(f"{name}/verdict", int(everyone))

    def _first_value(self, name: str, mine: int) -> int:
        """Returns the number that the first rank to get here has given. It never waits."""
        return int(self._store.compare_set(name, "", str(mine)))

    def is_unanimous(self, name: str, mine: int) -> bool:
        """Returns False if another rank, in its own Nth call with this name, has already given another number.

        It never waits, so of two ranks that differ only the later one notices.
        """
        return self._first_value(f"{name}/said/{self._count(name)}", mine) == mine

    def is_repeated(self, name: str, mine: int) -> bool:
        """Whether another rank has already given this very number under this name."""
        return int(self._store.add(f"{name}/{mine}", 1)) > 1

    def seed(self, proposal: int) -> int:
        """Returns rank 0's proposal. If rank 0 does not come in time, all ranks take the first that is made."""
        if dist.get_rank() != 0:
            poll(lambda: self._store.check(["seed"]), _BRIEF_WAIT)
        return self._first_value("seed", proposal)

    def ranks_without(self, step: int) -> list[int]:
        """Returns the ranks whose pass has ended without a batch for `step`. Call it during `in_step`.

        It waits until each rank either has that batch or has ended.
        """
        prefix, known = self._steps_prefix(), dict.fromkeys(range(self._spec.world_size), (0, _AWAY))
        poll(lambda: set(self._behind(prefix, known, step).values()) <= {_ENDED}, _ABSENT_AFTER)
        return [rank for rank, state in self._behind(prefix, known, step).items() if state == _ENDED]

    def _steps_prefix(self) -> str:
        # Passes that were cut short are not counted, so one rank may look at a batch on its own.
        return f"steps/{self.number}/{self._whole_passes}"

    def _behind(self, prefix: str, known: dict[int, tuple[int, str]], step: int) -> dict[int, str]:
        """Returns the state of each rank in `known` that has had no batch for `step` so far.

        `known` holds the count and the state that each rank has posted. Those that may be out of date are read again.
        """
        for rank, (count, state) in known.items():
            # The count of a rank that is away may be from an earlier pass, so it is read afresh each time.
            if (state == _AWAY or (state == _READING and count <= step)) and self._store.check([f"{prefix}/{rank}"]):
                posted, state = self._store.get(f"{prefix}/{rank}").decode().split()
                known[rank] = int(posted), state
        return {rank: state for rank, (count, state) in known.items() if count <= step}

    def in_step(
        self, batches: Iterator[Any], padding: Iterator[Any], step: int, pads: Callable[[], bool], *, wait_for_all: bool
    ) -> Generator[Any, None, None]:
        """Yields as many batches as the other ranks do: the most that any has if it `pads`, the fewest under "drop".

        Each rank posts how many batches it has had. A rank that is not in this pass has no collective here to hang in.
        It is ignored: at once, or after a while if `wait_for_all`.
        """
        prefix, dropping = self._steps_prefix(), self._spec.uneven == "drop"
        others = {rank: (0, _AWAY) for rank in range(self._spec.world_size) if rank != self._spec.rank}

        def post(count: int, state: str) -> None:
            self._store.set(f"{prefix}/{self._spec.rank}", f"{count} {state}")

        def undecided() -> list[int]:
            behind = self._behind(prefix, others, step)
            if not dropping and len(behind) < len(others):
                return []
            return [rank for rank, state in behind.items() if state == _READING or (state == _AWAY and wait_for_all)]

        def go_on() -> bool:
            nonlocal wait_for_all
            # A rank that has had no batch has joined no collective with the others. It cannot tell a late rank from an
            # absent one, so it keeps waiting.
            if wait_for_all and (step or dropping) and not poll(lambda: not undecided(), _ABSENT_AFTER):
                absent = [rank for rank in undecided() if others[rank][1] == _AWAY]
                if absent:
                    wait_for_all = False
                    warn(
                        f"Ranks {absent} are not going through this loader, so rank {self._spec.rank} may take another "
                        "number of steps than they do. For a pass in some ranks only, use uneven='exact'."
                    )
            if not poll(lambda: not undecided(), self._timeout):
                raise TimeoutError(
                    f"Rank {self._spec.rank} waited {self._timeout:g} s to hear whether ranks {undecided()} have a "
                    f"batch for step {step}. With uneven={self._spec.uneven!r}, all ranks must go through this loader "
                    "together. For a pass in some ranks only, use uneven='exact'."
                )
            if dropping:
                return not any(count <= step and state == _ENDED for count, state in others.values())
            return any(count > step for count, _ in others.values())

        post(step, _READING)
        try:
            for batch in batches:
                post(step + 1, _READING)
                if dropping and not go_on():
                    break
                step += 1
                yield batch
        except GeneratorExit:
            if dist.is_initialized():  # an iterator may be collected after the group is gone
                post(step, _AWAY)
            raise
        post(step, _ENDED)
        if pads():
            while go_on():
                step += 1
                yield next(padding)
        self._whole_passes += 1
