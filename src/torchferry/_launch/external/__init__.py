"""Ranks that torchrun or `srun` has started.

Every process runs the whole script, so each one is both the caller and a rank. No parent of ours exists to copy the
arguments, watch the ranks or kill one. Simply calling the function would give other results than a local launch: each
rank would start from its own random weights, and a failure in one rank would leave the others hanging. So the ranks
first agree on rank 0's seed and weights, and a thread in rank 0 supervises them.

    pool         `Ranks`, with `keep` and `map`
    in_place     leaves the caller's objects as a local launch would
    session      has the ranks meet, and gives each its variables, device and group for the call, with `settings`
    rendezvous   the store through which the ranks find the coordinator and make their group
    coordinator  runs the supervisor in rank 0
    client       reports to the coordinator from each rank, over the signed `connections`
    trials       has the ranks share one optuna trial
"""
