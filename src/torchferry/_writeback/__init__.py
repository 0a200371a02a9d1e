"""Repeats on the caller's objects what a call did to rank 0's copies of them. docs/write-back.md has the rules.

caller                                       rank
Inventory.take   numbers the objects    ->   Inventory.match   finds their copies     inventory.py, links.py
                                             Snapshot          tells what changed     snapshot.py
                                             Shards            has this rank's part   sharding.py
                                             digests           of the final weights   weights.py
Receiver         applies the changes    <-   outgoing          packs both             transfer.py
report           warns of what is lost  <-   Guard             watches all the rest   report.py, guard.py, digests.py
"""
