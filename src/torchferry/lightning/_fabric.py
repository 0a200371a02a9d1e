"""One `fabric.launch(function)`, with the loaders that the function sets up."""

from typing import Any

from torchferry import _context
from torchferry._checks import report
from torchferry._compat import lightning
from torchferry._sending import checked
from torchferry._writeback.links import Scope
from torchferry.lightning import _loaders
from torchferry.lightning._call import LightningCall


class FabricCall(LightningCall):
    """Its `function` is `partial(fabric._wrap_with_setup, the user's function)`."""

    advice = report.FOR_FUNCTION

    def roots(self) -> dict[str, object]:
        return checked.argument_roots(self.function.args[0], self.args, self.kwargs)

    def send(self) -> Any:
        if lightning.is_bare_launch(self.package, self.function.args[0]):
            raise TypeError(
                "FerryStrategy sends a function to the ranks, so `.launch()` needs to be called with one, "
                "as in `fabric.launch(train)`. Under torchrun or srun it needs none."
            )
        # In place of `ddp_spawn` nothing is written back, since only its result comes back.
        ours = Scope(skipped_modules=lightning.FABRIC_MODULES, is_default=True)
        self.scope = None if self.strategy.replaces_ddp_spawn else ours
        return self.run_in_ranks()[0]

    def run_in_place(self) -> Any:
        if not self.strategy.shards_model:
            # Neither change is undone. After a `launch()` without a function, the rest of the script is the rank's.
            lightning.intercept_fabric_loaders(self.function.func.__self__, _set_up_loader)
            lightning.moving_module(self.package).move_data_to_device = _loaders.move_batch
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
    return stock(share, use_distributed_sampler=False, move_to_device=move_to_device)
