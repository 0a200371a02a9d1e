"""Values that stay in the ranks between calls, for `Ranks.keep`.

Sending a large model with every call is slow, and a DDP wrapper or a sharded model cannot be rebuilt from a copy. So
each rank keeps the value under a number (`kept`), and the caller gets a `Handle` (`handles`). A handle is pickled as a
look-up of that number, so it arrives as the rank's own value wherever it is in a call.
"""
