"""Starts worker processes and stays in touch with them. Ranks, loader workers and replicas are all workers.

A new interpreter takes seconds to import torch. A plain fork is instant, but hangs or crashes if the parent has other
threads or has used a GPU. So there are three ways to start, and `worker.main` makes the result the same for all:

- A fork of the parent (`forking`), if `fork_safety` finds nothing against it. It inherits the user's objects.
- A fork of the *template* (`template/`), a helper process that has imported the libraries and done nothing else.
- A new interpreter (`interpreter`), where there is no template: on macOS and Windows, or with TORCHFERRY_START=fresh.

    parent ---- requests ----> template ---- fork ----> worker ---- fork ----> loader worker
      |  <----- status -------                            |                         |
      |  <-------------- connection --------------------> |                         |
      |  ---------------- sentinel ---------------------- |                         |
      |  <-------------- fork socket: a connection of its own for each fork --------+

The status pipe gives the worker's id and, in the end, its exit code. The connection carries the start message, then
output, log records, calls to the parent and results. The sentinel's closing tells each side that the other has gone.
All are private pairs made before the worker exists, so there is nothing that a stranger could connect to.

In the parent, `start` makes the workers, `handle` waits for them and `dispatcher` reads their connections. A worker
takes on the parent's `process_state`, `output` and `logs`, and then runs its `Role`, which talks through a `link`.
"""
