"""`FerryStrategy`, for `lightning`, `pytorch_lightning` and Fabric. Importing this module registers the name "ferry".

caller                                        rank
FerryStrategy   joins a Trainer or Fabric                                      _strategy.py
Launcher        sends the call           ->   runs it                          _launcher.py, _trainer.py, _fabric.py
                                              splits the loaders               _loaders.py, _rebuilding.py
                                              follows unfrozen layers          _unfreezing.py
                                              merges what the ranks measured   _logged.py, _metrics.py
Chart           lists its objects        ->   Twins: finds them, and watches   _twins.py
                repeats the changes      <-   sends what has changed           _changes.py
"""

from torchferry.lightning import _packages, _strategy
from torchferry.lightning._strategy import FerryStrategy

__all__ = ["FerryStrategy"]

_packages.on_import(_strategy.register)
