"""What the methods of a module or a callback do with its attributes, as far as their bytecode tells.

Watching the values is not enough to merge them. A number that has gone from 3 to 5 may be a total, which is summed over
the ranks, or the latest loss, which is not. Only the code shows whether it was added to.
"""

import types
from collections.abc import Callable
from typing import NamedTuple

from torchferry._compat import bytecode, lightning
from torchferry._graph import code_refs
from torchferry._util import objects

_OF_RANK = ("global_rank", "local_rank", "node_rank", "world_size")
_BATCH_COUNTS = {"num_training_batches", "num_val_batches", "num_test_batches"}
_LOADERS = {"train_dataloader", "val_dataloaders", "test_dataloaders"}


class Usage(NamedTuple):
    """The names of attributes, by what happens to them."""

    #: The attributes that the steps add to, or to whose items they add.
    totals: frozenset[str]
    #: The attributes that the steps read. Any other that they change is only overwritten.
    read_in_steps: frozenset[str]
    #: The attributes that the hooks at the end of an epoch use.
    used_at_end: frozenset[str]
    #: The attributes that `on_train_epoch_end` uses. A counter that no hook resets is left out, since the next steps go
    #: on from it.
    used_after_training: frozenset[str]
    #: Whether the hooks at an epoch's end expect one rank's part, as they do if they divide by its number of batches.
    expects_one_rank: bool


@objects.cached_by_class
def usage_of(cls: type) -> Usage | None:
    """Reads the user's methods of a class. Returns None if it has none, as for a class of Lightning's own."""
    own = [base for base in reversed(cls.__mro__) if lightning.Package.named_in(objects.module_of(base)) is None]
    members = {name: each for base in own if objects.package_of(base) != "torch" for name, each in vars(base).items()}
    methods = {name: each.__code__ for name, each in members.items() if type(each) is types.FunctionType}
    if not methods:
        return None

    def reached(is_start: Callable[[str], bool]) -> list[types.CodeType]:
        """Returns the code of the methods whose names pass `is_start`, and of all other methods that those name."""
        names = list(filter(is_start, methods))
        for name in names:
            names += sorted((code_refs.words(methods[name]) & methods.keys()) - {*names})
        return [methods[name] for name in names]

    def union(read: Callable[[types.CodeType], frozenset[str]], codes: list[types.CodeType]) -> frozenset[str]:
        return frozenset().union(*map(read, codes))

    steps = reached(lambda name: name.endswith(("_step", "_batch_start", "_batch_end")))
    at_end = reached(lambda name: name.endswith("_end") and "batch" not in name)
    between_epochs = reached(lambda name: name.endswith(("_epoch_start", "_epoch_end")))
    totals = union(bytecode.attributes_added_to, steps)
    counters = union(bytecode.attributes_written, steps) & totals - union(bytecode.attributes_written, between_epochs)
    return Usage(
        totals,
        union(bytecode.attributes_read, steps),
        union(code_refs.words, at_end),
        union(code_refs.words, reached("on_train_epoch_end".__eq__)) - counters,
        any(map(_expects_one_rank, at_end)),
    )


def _expects_one_rank(code: types.CodeType) -> bool:
    """A hook may name a file after the rank, count that rank's batches, or have Lightning add up the ranks' values."""
    words = code_refs.words(code) | {word for each in code.co_consts if type(each) is tuple for word in each}
    measures_loader = {"len", "trainer"} <= words and "dataset" not in words and bool(words & _LOADERS)
    counts_batches = measures_loader or bool(words & _BATCH_COUNTS)
    return counts_batches or {"sync_dist", "reduce_fx"} <= words or bytecode.uses_besides_zero(code, _OF_RANK)
