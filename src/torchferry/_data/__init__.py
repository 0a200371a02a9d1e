"""Loaders and batches on N ranks.

    shard -> Share     stands in for the loader: same class, same attributes        share.py
             Passes    epochs, resuming, and the steps of each pass                 passes.py
             Layout    decides where the loader is split                            layout.py
             Mirror    the private copy that is really iterated                     mirror.py
             Dealer    takes the sampler's place in that copy                       dealing.py

`interleave`, `is_share` and `track_indices` are for the framework integrations.
"""

from torchferry._data.gathering import gather, interleave
from torchferry._data.moving import to_device
from torchferry._data.share import is_share, shard, track_indices

__all__ = ["gather", "interleave", "is_share", "shard", "to_device", "track_indices"]
