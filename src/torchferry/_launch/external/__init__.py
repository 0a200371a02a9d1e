"""Ranks that torchrun or `srun` has started. Each one is the caller too, so the task runs in place.

in_place     keeps the caller's objects as a local launch would
session      the variables, the device and the group of a rank, for as long as the call lasts
rendezvous   the store through which the ranks find the coordinator and make their group
coordinator  runs the supervisor in rank 0
client       reports to the coordinator from each rank
"""
