"""`FerryStrategy`, for `lightning`, `pytorch_lightning` and Fabric. Importing this module registers the name "ferry".

Example:
    ```python
    import lightning
    import torchferry.lightning

    lightning.Trainer(strategy="ferry", devices=2).fit(model, loader)
    ```
"""

# Lightning's "ddp" runs the script again, and its "ddp_spawn" needs all to be picklable and brings back only the
# weights. This package keeps Lightning's DDP, and replaces the launcher and the splitting of loaders. In the caller,
# `_strategy` joins a Trainer or Fabric, and `_launcher` sends its `_call` (`_trainer`, `_fabric`). In a rank,
# `_loaders` and `_loader_rebuild` split the loaders, and `_unfreezing` follows unfrozen layers. `_metrics`,
# `_predictions` and `_collecting` merge what the ranks computed. The last follows the steps with `_growth`, and reads
# the hooks with `_hook_code`. Rank 0's changes are then written back.

import importlib.util

from torchferry._compat import import_hooks
from torchferry._compat.lightning import PACKAGES, Package
from torchferry.lightning import _strategy
from torchferry.lightning._strategy import FerryStrategy

__all__ = ["FerryStrategy"]

if not any(importlib.util.find_spec(name.partition(".")[0]) for name in PACKAGES):
    raise ModuleNotFoundError(
        "torchferry.lightning needs the extra torchferry[lightning]: pip install lightning, or pytorch-lightning",
        name="lightning",
    )
_MODULES = {f"{name}.strategies": Package(name) for name in PACKAGES}
import_hooks.watch(_MODULES, lambda name: _strategy.register(_MODULES[name]))
