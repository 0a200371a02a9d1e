"""Makes the ranks' random numbers differ during a pass, for dropout and augmentation, and agree again after it.

Seeding each rank once with its own seed does not work, since a later `random_split` would then differ by rank.

Each generator's next number is its *token*, which is the same in ranks that agree. The generator is seeded from the
token and the rank for the pass, and from the token alone afterwards.
"""

import random
import types
from collections.abc import Iterable
from typing import Any

import torch

from torchferry import _context
from torchferry._devices import rng
from torchferry._graph import code_refs, edges, ownership, search
from torchferry._util import objects, walk

#: A longer container is searched at the speed of C, and only once. See `GeneratorFinder`.
_LONG = 256


class _OpenPasses(_context.CallState):
    def __init__(self) -> None:
        #: The passes that have begun since the global generators last agreed, and have not ended.
        self.passes: set[PassSeeding] = set()
        self.tokens: list[int] = []
        #: The generators' state before those passes. It is None if a checkpoint from the middle of a pass was loaded.
        self.before: rng.GlobalState | None = None
        self.has_counted = False
        #: The datasets' generators that differ by rank at present, by id.
        self.generators: dict[int, Any] = {}


def dataset_generators() -> list[Any]:
    return list(_context.process.state(_OpenPasses).generators.values())


class GeneratorFinder:
    """Finds the generators of datasets, transforms and collate functions, also in the user's closures and globals.

    A generator that was missed would give every rank the same augmentation, so no container is too long to look into.
    But reading a dataset's millions of rows before each pass would take longer than many passes do. So what was found
    in a long container is remembered for as long as the container keeps its length.
    """

    def __init__(self) -> None:
        #: Each long container and the generators in it, by its id and length. Holding it keeps its id from reuse.
        self._searched: dict[tuple[int, int], tuple[object, list[Any]]] = {}

    def find(self, roots: Iterable[object]) -> list[Any]:
        """The order is the same in all ranks, since `Isolated` seeds each generator by its position."""
        earlier, self._searched = self._searched, {}

        def parts(obj: Any) -> list[Any]:
            cls = type(obj)
            if cls is types.FunctionType and ownership.is_user_code(obj):
                return [*code_refs.code_inside(obj), *map(obj.__globals__.get, code_refs.global_names(obj.__code__))]
            if issubclass(cls, type):
                return [*obj.__bases__, *vars(obj).values()] if ownership.is_user_code(obj) else []
            if issubclass(cls, (types.ModuleType, types.FunctionType, torch.Tensor)) or rng.is_generator(obj):
                return []
            if (base := objects.container_of(cls)) is None:
                return [*code_refs.code_inside(obj), *objects.attributes(obj).values()]
            if base.__len__(obj) <= _LONG:
                return walk.children(obj)
            key = id(obj), base.__len__(obj)
            self._searched[key] = earlier.get(key) or (obj, _search_for_generators(obj))
            return self._searched[key][1]

        numpy = rng.numpy_random()
        global_ones = {id(torch.default_generator), id(random.random.__self__), numpy and id(numpy.rand.__self__)}  # type: ignore[attr-defined]
        found = filter(rng.is_generator, walk.Walk({"": list(roots)}, parts))
        return [each for each in found if id(each) not in global_ones and not isinstance(each, random.SystemRandom)]


def _search_for_generators(container: object) -> list[Any]:
    def rule(cls: type) -> search.Parts | None:
        return search.nothing if issubclass(cls, torch.Tensor) else edges.with_code(cls)

    return search.find(container, rng.makes_generators, rule)


def _mark(rank: int) -> int:
    """Returns the upper half of torch's seed during a pass, by which a state is known to differ by rank.

    The seed is part of the generator's state, so a state that is loaded from a checkpoint has the mark too.
    """
    return rng.derive("pass", rank) >> 32


def _global_tokens(state: rng.GlobalState) -> list[int]:
    numpy = rng.numpy_random()
    draws = rng.peek(torch.default_generator), random.random(), numpy and numpy.random()
    state.restore(seed_device=False)
    return list(map(rng.derive, draws))


class PassSeeding:
    """Seeds the generators by rank for one pass, until `end` is called.

    `salt` is the same in all ranks. `saved` has the tokens of the pass that this one resumes, if any.
    """

    def __init__(self, rank: int, salt: object, generators: list[Any], saved: list[int] | None) -> None:
        self._open = open_passes = _context.process.state(_OpenPasses)
        self._rank, is_marked = rank, torch.initial_seed() >> 32 == _mark(rank)
        if not (is_marked and open_passes.passes):  # the user may have seeded again, with an old iterator still alive
            state = rng.GlobalState.capture()
            own = [rng.derive(salt, each) for each in range(3)] if is_marked else _global_tokens(state)
            open_passes.passes, open_passes.has_counted = set(), False
            open_passes.tokens, open_passes.before = saved or own, None if is_marked else state
            if not is_marked:
                rng.seed_each(*(rng.derive(each, salt, rank) for each in open_passes.tokens), mark=_mark(rank))
        open_passes.passes.add(self)
        #: A resumed pass needs these to leave the global generators as an unbroken pass does.
        self.tokens = open_passes.tokens
        new = [each for each in generators if id(each) not in open_passes.generators]
        self._generators = [(each, rng.state_of(each), rng.derive(rng.peek(each))) for each in new]
        for generator, _, token in self._generators:
            open_passes.generators[id(generator)] = generator
            rng.reseed(generator, rng.derive(token, salt, rank))

    def end(self, *, counts: bool) -> None:
        """A pass that does not count, such as one rank's look at a batch, leaves the generators as it found them."""
        open_passes, generators, self._generators = self._open, self._generators, []
        for generator, state, token in generators:
            del open_passes.generators[id(generator)]
            rng.reseed(generator, token) if counts else rng.set_state(generator, state)
        if self not in open_passes.passes:
            return
        open_passes.passes.remove(self)
        open_passes.has_counted |= counts
        if not open_passes.passes and torch.initial_seed() >> 32 == _mark(self._rank):
            if open_passes.has_counted or open_passes.before is None:
                rng.seed_each(*open_passes.tokens)
            else:
                open_passes.before.restore()
