"""One `fabric.launch(function)`, with the loaders that the function sets up."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torchferry import _context
from torchferry._checks import report
from torchferry._compat import lightning
from torchferry._data import to_device
from torchferry._devices import accelerator
from torchferry._sending import checked
from torchferry._util import objects
from torchferry._writeback.links import Scope
from torchferry.lightning import _loaders


@dataclasses.dataclass
class FabricCall:
    package: lightning.Package
    strategy: Any
    #: Fabric passes `partial(fabric._wrap_with_setup, the user's function)`.
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def roots(self) -> dict[str, object]:
        return checked.argument_roots(self.function.args[0], self.args, self.kwargs)

    def scope(self) -> Scope | None:
        """Returns what is written back. In place of `ddp_spawn` that is nothing, since only its result comes back."""
        ours = Scope(skipped_modules=lightning.FABRIC_MODULES, is_default=True)
        return None if self.strategy.replaces_ddp_spawn else ours

    def end_after_failure(self) -> None:
        """Fabric leaves nothing on the user's objects that would have to go."""

    def advice(self) -> report.Advice | None:
        """Returns the advice for lost changes.

        A program written for `ddp_spawn` expects none back, so gets no warning.
        """
        return None if self.strategy.replaces_ddp_spawn else report.FOR_FUNCTION

    def send(self, run_in_ranks: Callable[[], list[Any]]) -> Any:
        if lightning.is_bare_launch(self.package, self.function.args[0]):
            raise TypeError(
                "FerryStrategy sends a function to the ranks, so `.launch()` needs to be called with one, "
                "as in `fabric.launch(train)`. Under torchrun or srun it needs none."
            )
        return run_in_ranks()[0]

    def run_in_place(self) -> Any:
        if not self.strategy.shards_model:
            lightning.intercept_fabric_loaders(self.function.func.__self__, _set_up_loader)
        return self.function(*self.args, **self.kwargs)

    def run_in_rank(self) -> Any:
        result = self.run_in_place()
        if self.strategy.shards_model:
            # The result may hold a sharded tensor, of which every rank has a part.
            return result
        return self.package["utilities:move_data_to_device"](result, "cpu") if _context.rank() == 0 else None


def _set_up_loader(fabric: Any, stock: Any, loader: Any, use_distributed_sampler: bool, move_to_device: bool) -> Any:
    like_spawn = fabric.strategy.replaces_ddp_spawn

    def rebuild(shuffle: bool) -> Any:
        return lightning.with_distributed_sampler(fabric, loader, {} if like_spawn else {"shuffle": shuffle})

    share = _loaders.split(loader, rebuild, like_spawn=like_spawn) if use_distributed_sampler else loader
    wrapper = stock(share, use_distributed_sampler=False, move_to_device=False)
    if move_to_device:
        wrapper.__class__, wrapper._ferry_device = _moving_class(type(wrapper)), fabric.device
    return wrapper


@objects.cached_by_class
def _moving_class(wrapper: Any) -> Any:
    class FabricDataLoader(wrapper):  # type: ignore[misc]
        """Moves batches with `to_device`. Its base is given no device, and so moves nothing."""

        @property
        def device(self) -> Any:
            return self._ferry_device

        def __iter__(self) -> Iterator[Any]:
            for batch in super().__iter__():
                yield to_device(batch, self.device, non_blocking=accelerator.takes_async_copies(self.device))

    return FabricDataLoader
