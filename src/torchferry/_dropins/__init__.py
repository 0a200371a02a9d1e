"""Starts the workers of existing `multiprocessing` and `torch.multiprocessing` code through torchferry.

Under the `spawn` and `forkserver` start methods, a program fails on the first lambda, lock or open file that it sends.
Registering more reducers with `multiprocessing` does not mend that: pickle does not look them up for functions, and the
worker would still lack the parent's state.

So these modules keep the standard classes, and replace only how a process starts and how a message is packed.

    context    `get_context`, whose processes are torchferry's workers
    channels   the queues, pipes and managers of that context
    spawn      the replacement for `torch.multiprocessing.spawn`
    install    puts all three in the place of the standard ones, for code that cannot be edited
"""
