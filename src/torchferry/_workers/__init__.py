"""Starts workers and stays in touch with them.

    parent ---- requests ----> template ---- fork ----> worker ---- fork ----> loader worker
      |  <----- status -------    (or, on the portable start, a new interpreter)    |
      |  <-------------- connection --------------------> |                         |
      |  ---------------- sentinel ---------------------- |                         |
      |  <-------------- fork socket: a connection of its own for each fork --------+

The status pipe gives the worker's id and, in the end, its exit code. The connection carries the start message, then
output, log records, calls to the parent and results. The sentinel's closing tells each side that the other has gone.
All are private pairs made before the worker exists, so there is nothing that a stranger could connect to.
"""
