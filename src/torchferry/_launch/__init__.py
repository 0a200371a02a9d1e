"""Runs one task in N ranks. docs/architecture.md follows a launch from the call to the result.

launch      seeds and devices around the user's function
task        what every rank does, whoever has started it
supervisor  listens to the ranks until all have returned or one has failed
failures    tells the first cause from its consequences
local/      ranks that this process starts
external/   ranks that torchrun or `srun` has started
"""
