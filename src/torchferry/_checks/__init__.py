"""Warns of the mistakes that would make a launch silently differ from a plain call. Nothing here decides a value.

A rank works on copies, so a change to an argument may be lost, and a loop that was written for one device may train N
separate models. No error shows either. Reading all of a dataset before and after each call would, but would cost more
than the launch. Since a missed warning leaves the result as it was, this package alone may sample, stop at a limit and
judge by a name.

    lost_changes   notices in each rank what a call changes; `report` warns in the caller of what has not come back
    mistakes       follows the optimizers, and notices a missing `shard`, a missing DDP and a schedule that does not fit
    files          notices ranks that write the same file
    samples        makes the short descriptions of values that the others compare
"""
