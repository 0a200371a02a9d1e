"""Runs one call in N processes, the ranks, and makes the outcome look like that of a call in one process.

Starting N processes is the easy part. The hard part is that any of them may raise, die or hang while the others wait
for it in a collective. Joining the processes one by one would then hang, or report a peer's "connection closed" in
place of the cause. So a supervisor listens to all ranks at once. At the first failure it has the others stopped at a
whole optimizer step, and the caller gets the exception that began it, and the weights that were trained so far.

Either this process starts the ranks (`local`), or torchrun or `srun` has started them (`external`). Both kinds share
the modules below. Start with `protocol`, which has a picture of a call.

    launch, ranks       the public `launch` and `Ranks`; a launch is the only call on a `Ranks`
    access              lets one thread at a time use a `Ranks`
    task, calls         what a rank does for one call
    protocol            every message between a rank and its supervisor
    supervisor          listens until all ranks have returned or one has failed
    failures, stacks    tell the first cause from its consequences, and show where each rank was
    stopper, rescue     end a call at a whole step, and write that step back
    devices             chooses each rank's device
    groups, regrouping  join and abort the process group, and make it again after a failure
    integrations        has accelerate and transformers see the launch
    debugging, display  bring a rank's `input`, `breakpoint` and figures to the caller
    table               the `repr` of a `Ranks`
    keep/, map/         `Ranks.keep` and `Ranks.map`
"""
