"""Gives each rank its own batches of any loader, and brings the ranks' outputs together again.

The usual way is to call the loader's constructor again with a `DistributedSampler`. That loses a custom sampler, fails
for a subclass with other arguments, and repeats items in evaluation. So `shard` copies the loader without its
constructor, lets its own sampler make one order that is the same in all ranks, and deals out whole batches in turn.

A *share* is what `shard` returns. A *pass* is one loop over a share, and a *round* is one batch for each rank. Where
the last round does not reach every rank, a pass that trains repeats batches, which are its *padding*. An *exact* pass
yields each batch once. A *stream* is a loader whose batches cannot be chosen by index.

    shard -> Share                 stands in for the loader, with its class and attributes      share.py
             Passes                keeps the epoch, and the steps of each pass                  passes.py
             Order                 seeds each pass alike in all ranks                           order.py
             PassWatch, UnevenStep tell whether a pass trains, and refuse collectives   training.py, uneven.py
             PassSeeding           makes random numbers differ by rank during a pass    randomness.py
             LoaderLayout          decides where the loader is split                            layout.py
             LoaderCopy            is the private copy that is really iterated                  loader_copy.py
             ShardedBatchSampler   takes the sampler's place in that copy                       batch_sampler.py

`is_share` and `track_indices` are for the framework integrations.
"""

from torchferry._data.gathering import gather
from torchferry._data.moving import to_device
from torchferry._data.share import is_share, shard, track_indices

__all__ = ["gather", "is_share", "shard", "to_device", "track_indices"]
