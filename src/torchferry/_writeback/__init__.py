"""Repeats on the caller's objects what a call did to rank 0's copies of them. docs/write-back.md has the rules.

A function that trains a model on one device leaves that model trained. In a launch it trains a copy in another process,
so the caller would keep the old weights without any error.

Sending the copy back does not work, because the caller's variables, optimizers and tied weights refer to the original
objects. Loading a `state_dict` does not work either: it misses new layers, changed attributes and frozen parameters.

So both sides give the same number to an object and its copy. The rank records its copies before the call, and sends
what has changed afterwards. Wherever a change mentions a numbered copy, the caller gets its original.

    caller                                   rank
    Inventory.take  numbers the objects  ->  Inventory.match  finds their copies               inventory.py
                                             CallSnapshot     tells what the call has changed  snapshot.py
                                             Shards           holds this rank's shards         sharding.py
                                             digests          sum up the final weights         weights.py
    Receiver        applies the changes  <-  Sender           packs all three                  transfer.py

`links` decides which objects take part, and `native_state` what becomes of their state in C. `placement` moves them
between devices, and `metrics` adds up torchmetrics' states. `_checks.lost_changes` reports what has not come back.
"""
