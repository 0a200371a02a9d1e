"""Starts workers and stays in touch with them.

    parent ---- requests ----> template ---- fork ----> worker ---- fork ----> loader worker
      |  <----- status -------    (or, on the portable start, a new interpreter)    |
      |  <----------------- line -----------------------> |                         |
      |  ------------------ lifeline -------------------- |                         |
      |  <----------------- fork_socket: a line of its own for each fork ---------------+

The status pipe gives the worker's id and, in the end, its exit code. The line carries the start, then output, log
records, calls home and results. The lifeline is silent: its closing tells each side that the other has gone.
All are private pairs made before the worker exists, so there is nothing that a stranger could connect to.
"""

from torchferry._workers import channels

__all__ = ["channels"]
