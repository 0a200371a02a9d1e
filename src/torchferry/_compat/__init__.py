"""The private names of Python, torch and other libraries.

torchferry needs facts that these libraries do not publish, and any release may move them. Used where they are needed,
such names would fail far from the cause, or give a wrong answer without failing.

So each private name has one small wrapper here, with its branches for versions. Each file has a test file of the same
name in `tests/compat`, which fails when a name moves. `tests/test_layout.py` keeps private names out of all other
packages.
"""
