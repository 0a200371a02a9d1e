"""Loaders and batches on N ranks.

    shard -> Share                 stands in for the loader, with its class and attributes      share.py
             Passes                keeps the epoch, and the steps of each pass                  passes.py
             Order                 seeds each pass alike in all ranks                           order.py
             PassWatch, UnevenStep tell whether a pass trains, and refuse collectives   training.py, uneven.py
             PassSeeding           makes random numbers differ by rank during a pass    randomness.py
             LoaderLayout          decides where the loader is split                            layout.py
             LoaderCopy            is the private copy that is really iterated                  loader_copy.py
             ShardedBatchSampler   takes the sampler's place in that copy                       batch_sampler.py

`interleave`, `is_share` and `track_indices` are for the framework integrations.
"""

from torchferry._data.gathering import gather, interleave
from torchferry._data.moving import to_device
from torchferry._data.share import is_share, shard, track_indices

__all__ = ["gather", "interleave", "is_share", "shard", "to_device", "track_indices"]
